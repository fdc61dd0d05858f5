"""The command line. A command's module is imported only when it runs, which keeps the shim small."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from draplugin import __version__, logs
from draplugin.cli.common.flag_order import FlagsAmongNames, command_first
from draplugin.errors import Problem

FOR_PEOPLE = {
    "status": "show each node's GPUs, their health and their holders",
    "why": "say why a pod is Pending, not starting or Terminating, and how to fix it",
    "top": "show each GPU's use, and who holds it",
    "doctor": "check a cluster, before or after installing",
    "selftest": "run a small CUDA kernel on each free GPU, in a pod",
    "switch": "move nodes from NVIDIA's device plugin or DRA driver, or back",
    "gpu": "list, cordon, drain and reset a node's GPUs, or pause NVML",
    "brake": "show or release the brake that stops healing when too many GPUs fail",
    "bundle": "collect what a bug report needs, in one archive",
    "rescue": "free pods that are stuck behind a vanished DRA driver",
    "uninstall": "finish an uninstall: show what keeps the shim, and remove leftovers",
    "undo": "after an uninstall, undo what unprepared claims have changed on the GPUs",
    "fake": "break, mend, partition and load fake GPUs",
    "demo": "tell the story of one claim, with no root, cluster or GPU",
    "completion": "print the script that completes commands in bash or zsh",
}
FOR_PODS = {
    "serve": "run the driver: offer this node's GPUs, and prepare claims",
    "shim": "run the shim: unprepare claims, even with no driver",
    "mps": "run this node's MPS control daemons",
    "drain": "the preStop hook: let this pod's process leave once it is safe",
    "retire": "remove what an uninstall kept, once no node needs it",
}
COMMANDS = FOR_PEOPLE | FOR_PODS


def build_parser(command_name: str | None) -> argparse.ArgumentParser:
    """It knows every command's name, and the flags of this one."""
    groups = {"commands that people run": FOR_PEOPLE, "commands that the chart's pods run": FOR_PODS}
    listing = (
        "\n".join([f"{title}:", *(f"  {name:12}{summary}" for name, summary in group.items())])
        for title, group in groups.items()
    )
    parser = FlagsAmongNames(
        "draplugin",
        usage="draplugin COMMAND [FLAGS]",
        epilog="Each command has its own --help. Flags such as -n and --context may also come before the command.",
        description="\n\n".join(["A Kubernetes DRA driver for NVIDIA GPUs.", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"draplugin {__version__}")
    commands = parser.add_subparsers(prog="draplugin", required=True, metavar="COMMAND", help=argparse.SUPPRESS)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False, formatter_class=parser.formatter_class)
        if name == command_name:
            module = importlib.import_module(f"draplugin.cli.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:
        importlib.import_module("draplugin.cli.completion").complete_for_shell()
    argv = command_first(sys.argv[1:] if argv is None else argv)
    # Read when gRPC is imported: no handlers around the NVML worker's start, and no chatter.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    arguments = build_parser(argv[0] if argv else None).parse_args(argv)
    logs.configure(argv[0], as_json=vars(arguments).get("log_format") == "json")
    logs.show_from(vars(arguments).get("log_level", "info"))
    try:
        return int(arguments.run(arguments) or 0)
    except Problem as problem:
        print(f"draplugin: {logs.printable(str(problem))}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
