"""The preStop hook: ask the driver or shim of this pod to leave, and return once it has.

It leaves at once if a sibling stays on the node, and otherwise after the kubelet's last release.
"""

import os
from argparse import ArgumentParser, Namespace

from draplugin.cli.options import add_node_arguments, node_settings, stop_signal
from draplugin.shim.prestop import drain_this_pod
from draplugin.shim.shim import serve_until_drained


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)
    parser.add_argument("--stand-in", action="store_true", help="drain in the place of a process that has crashed")


def run(arguments: Namespace) -> None:
    if arguments.stand_in:
        stop_signal()  # It is leaving already, so SIGTERM must not end it.
        serve_until_drained(node_settings(arguments))
    else:
        drain_this_pod(node_settings(arguments), is_supervised=os.environ.get("DRAPLUGIN_SUPERVISED") == "true")
