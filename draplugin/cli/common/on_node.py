"""For commands that act on one node: here, or with --node, in that node's driver pod."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from draplugin.cli.common.options import add_cluster_arguments, driver_name, node_name, option, path
from draplugin.cli.common.output import is_for_program, say, say_body
from draplugin.cluster.api import Api
from draplugin.errors import Problem
from draplugin.logs import printable
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.node.remote import run_on_node
from draplugin.paths import DEFAULT_CDI_DIR, DEFAULT_KUBELET_DIR, NodePaths


def add_where_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--node", type=node_name, help="do it on this node, through the API server")
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    option(parser, "--kubelet-dir", path, DEFAULT_KUBELET_DIR, "without --node: the kubelet's --root-dir")
    add_cluster_arguments(parser, "with --node: the driver's namespace (default: any)")


def local_paths(arguments: Namespace) -> NodePaths:
    return NodePaths(arguments.kubelet_dir, path(DEFAULT_CDI_DIR), arguments.driver_name)


def pass_to_node(
    arguments: Namespace, command: Sequence[str], parts: Sequence[str] = ("driver",), operands: Sequence[str] = ()
) -> int:
    """Run the command there, and print what it printed."""
    api = Api(arguments.kubeconfig, arguments.context)
    return say_answer(arguments, ask_node(api, arguments, command, parts, operands))


def ask_node(
    api: Api, arguments: Namespace, command: Sequence[str], parts: Sequence[str], operands: Sequence[str] = ()
) -> tuple[int, str, str]:
    """The command's status, output and errors."""
    output = vars(arguments).get("output")
    # The node's draplugin may be older, and know only these two formats.
    flags = [f"--output={'json' if is_for_program(output) else 'table'}"] if output else []
    words = [*command, *flags, *(["--", *operands] if operands else [])]
    return run_on_node(api, arguments.node, arguments.namespace, arguments.driver_name, words, parts)


def say_answer(arguments: Namespace, answer: tuple[int, str, str]) -> int:
    status, printed, errors = answer
    if vars(arguments).get("output") == "yaml" and printed:
        say_body("yaml", _decode(printed, arguments.node))
    else:
        for line in printed.splitlines():
            say(line)
    for line in errors.splitlines():
        print(printable(line), file=sys.stderr)
    return status


def _decode(printed: str, node: str) -> object:
    try:
        return json.loads(printed)
    except ValueError as error:
        raise Problem(f"the answer from node {node} is not JSON ({error}): try again") from error
