"""What the commands for a cluster share: kubectl's flags, exit codes, suggested commands and signals."""

import shlex
import signal
from argparse import ArgumentParser, Namespace, _ActionsContainer
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from draplugin.cli.common.options import node_name, object_name, path
from draplugin.cli.common.output import add_output_argument
from draplugin.cluster.api import ApiError
from draplugin.errors import Problem

# 1 is for a command that could not do its work, and 2 for a wrong command line.
ALL_IS_WELL = 0
FOUND_TROUBLE = 3
DOES_NOT_KNOW = 4


def add_diagnostic_arguments(parser: ArgumentParser, namespace_help: str) -> None:
    parser.add_argument("--kubeconfig", type=path, help="as for kubectl")
    parser.add_argument("--context", help="as for kubectl")
    parser.add_argument("-n", "--namespace", type=object_name, help=namespace_help)
    add_output_argument(parser)


def cluster_flags(arguments: Namespace) -> list[str]:
    return [f"--{name}={value}" for name in ("kubeconfig", "context") if (value := getattr(arguments, name))]


def for_this_cluster(command: str, arguments: Namespace) -> str:
    """A suggested command gets pasted, and must not then act on whichever cluster is the default."""
    is_for_a_cluster = command.startswith(("kubectl ", "draplugin "))
    return " ".join([command, *map(shlex.quote, cluster_flags(arguments))]) if is_for_a_cluster else command


def node_names(text: str) -> list[str]:
    return list(map(node_name, text.strip(", ").split(",")))


def add_selector_argument(parser: _ActionsContainer, objects: str) -> None:
    """`objects` is what the labels are on, such as "nodes"."""
    text = f"only the {objects} with these labels, as for kubectl"
    parser.add_argument("-l", "--selector", type=str.strip, metavar="LABELS", help=text)


@contextmanager
def explaining_bad_selector(selector: str | None) -> Iterator[None]:
    """For requests that carry the selector. The API server parses it, so its rules are exactly kubectl's."""
    try:
        yield
    except ApiError as error:
        if not selector or error.status != HTTPStatus.BAD_REQUEST:
            raise
        raise Problem(
            f"-l {selector!r} is not a label selector ({error}): write it as a=b, a!=b, 'a in (b,c)', a or '!a'"
        ) from error


@contextmanager
def signals_as_ctrl_c() -> Iterator[None]:
    """For work that has to clean up after itself, however it is ended."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
