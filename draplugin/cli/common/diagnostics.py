"""What the commands that only look at a cluster share: flags, exit codes, and the commands that they suggest."""

import shlex
from argparse import ArgumentParser, Namespace

from draplugin.cli.common.options import object_name, path
from draplugin.cli.common.output import add_output_argument

# 1 is for a command that could not do its work, and 2 for a wrong command line.
ALL_IS_WELL = 0
FOUND_TROUBLE = 3
DOES_NOT_KNOW = 4


def add_diagnostic_arguments(parser: ArgumentParser, namespace_help: str) -> None:
    parser.add_argument("--kubeconfig", type=path, help="as for kubectl")
    parser.add_argument("--context", help="as for kubectl")
    parser.add_argument("-n", "--namespace", type=object_name, help=namespace_help)
    add_output_argument(parser)


def for_this_cluster(command: str, arguments: Namespace) -> str:
    """A suggested command gets pasted, and must not then act on whichever cluster is the default."""
    if not command.startswith(("kubectl ", "draplugin ")):
        return command
    flags = (f"--{name}={value}" for name in ("kubeconfig", "context") if (value := getattr(arguments, name)))
    return " ".join([command, *map(shlex.quote, flags)])
