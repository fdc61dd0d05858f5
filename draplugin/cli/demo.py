"""Tell the story of one claim, with the real driver and fake GPUs. It needs no root, cluster or GPU."""

from argparse import ArgumentParser, Namespace

from draplugin.cli.common.output import say
from draplugin.demo.story import tell


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run(arguments: Namespace) -> None:
    tell(say)
