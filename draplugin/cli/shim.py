"""Run the shim: take the kubelet's calls, pass prepares on to the driver, and unprepare claims even with no driver.

draplugin shim --node-name gpu-node-1
"""

from argparse import ArgumentParser, Namespace

from draplugin.cli.common.options import add_node_arguments, node_settings, stop_signal
from draplugin.shim.main import Shim


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)


def run(arguments: Namespace) -> None:
    stop = stop_signal()
    Shim(node_settings(arguments)).run(stop)
