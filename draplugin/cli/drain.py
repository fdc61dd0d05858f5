"""The preStop hook: ask the driver or shim of this pod to leave, and return once it has.

It leaves at once if a sibling stays on the node, and otherwise after the kubelet's last release.
"""

from argparse import ArgumentParser, Namespace

from draplugin.cli.options import add_node_arguments, node_settings
from draplugin.shim.prestop import drain_this_pod


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)


def run(arguments: Namespace) -> None:
    drain_this_pod(node_settings(arguments))
