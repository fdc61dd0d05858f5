"""For commands that act on one node: here, or with --node, in that node's pod, by the operator's right to exec."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial

from draplugin.cli.common.options import add_cluster_arguments, driver_name, node_name, option, path
from draplugin.cli.common.output import is_for_program, say, say_aside, say_body, terminal_width
from draplugin.cluster.api import Api
from draplugin.errors import Problem
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.view.components import Component, driver_name_of, only_part
from draplugin.ops.view.objects import name_of
from draplugin.ops.view.snapshot import collection
from draplugin.paths import DEFAULT_CDI_DIR, DEFAULT_KUBELET_DIR, NodePaths


def add_where_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--node", type=node_name, help="do it on this node, through the API server")
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    option(parser, "--kubelet-dir", path, DEFAULT_KUBELET_DIR, "without --node: the kubelet's --root-dir")
    add_cluster_arguments(parser, "with --node: the driver's namespace (default: any)")


def local_paths(arguments: Namespace) -> NodePaths:
    return NodePaths(arguments.kubelet_dir, path(DEFAULT_CDI_DIR), arguments.driver_name)


def pass_to_node(arguments: Namespace, command: Sequence[str], operands: Sequence[str]) -> int:
    """Run the command in the driver's pod there, and print what it printed."""
    api = Api(arguments.kubeconfig, arguments.context)
    return say_answer(arguments, ask_node(api, arguments, command, ["driver"], operands))


def ask_node(
    api: Api, arguments: Namespace, command: Sequence[str], parts: Sequence[str], operands: Sequence[str] = ()
) -> tuple[int, str, str]:
    """The command's status, output and errors, from the first of these parts that runs on the node."""
    output = vars(arguments).get("output")
    # The node's draplugin may be older, and know only these two formats.
    flags = [f"--output={'json' if is_for_program(output) else 'table'}"] if output else []
    words = ["draplugin", *command, *flags, *(["--", *operands] if operands else [])]
    if output == "table" and (columns := terminal_width()):
        words = ["env", f"COLUMNS={columns}", *words]  # There it has no terminal to fit its tables to.
    return executor(api, arguments, parts, arguments.node)(words)


def executor(
    api: Api, arguments: Namespace, parts: Sequence[str], node: str
) -> Callable[[list[str]], tuple[int, str, str]]:
    """Runs programs in the first of these parts that runs on the node."""
    namespace, driver = arguments.namespace, arguments.driver_name
    for part in parts:
        query = only_part(part) | {"fieldSelector": f"spec.nodeName={node}"}
        pods = api.items(collection("api/v1", "pods", namespace), query)
        if running := [pod for pod in pods if driver_name_of(pod) == driver and Component(pod).is_running]:
            newest = max(running, key=lambda pod: str(pod["metadata"]["creationTimestamp"]))
            return partial(api.execute, newest["metadata"]["namespace"], name_of(newest), part)
    where = f"on node {node}" + (f" in namespace {namespace}: check -n and --node" if namespace else ": check --node")
    raise Problem(f"no {driver} {' or '.join(parts)} is running {where}, or run this on the node")


def say_answer(arguments: Namespace, answer: tuple[int, str, str]) -> int:
    status, printed, errors = answer
    if vars(arguments).get("output") == "yaml" and printed:
        say_body("yaml", _decode(printed, arguments.node))
    else:
        for line in printed.splitlines():
            say(line)
    for line in errors.splitlines():
        say_aside(line)
    return status


def _decode(printed: str, node: str) -> object:
    try:
        return json.loads(printed)
    except ValueError as error:
        raise Problem(f"the answer from node {node} is not JSON ({error}): try again") from error
