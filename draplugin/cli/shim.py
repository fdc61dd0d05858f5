"""Run the shim: stand in front of the driver, and release claims even when there is no driver.

draplugin shim --node-name gpu-node-1
"""

from argparse import ArgumentParser, Namespace

from draplugin.cli.options import add_node_arguments, node_settings, stop_signal
from draplugin.shim.shim import Shim


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)


def run(arguments: Namespace) -> None:
    stop = stop_signal()
    Shim(node_settings(arguments)).run(stop)
