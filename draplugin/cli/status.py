"""Show each node's GPUs with their health, cordons and holders, whether its driver and shim are there, and totals.

For one node, it shows the mode, the processes, the claims, any drain and the journal. That is read from the node's
disk, so it works with the driver down, and on the node itself with the API server down too.

It exits with 0 if all is well, with 3 if a node needs attention or there is none, and with 1 if it could not look.

  draplugin status
  draplugin status --trouble -w
  draplugin status -l pool=training -o wide
  draplugin status --context prod -o json
  draplugin status --node gpu-node-1 --journal 200
  sudo draplugin status --local
"""

import os
from argparse import ArgumentParser, Namespace
from functools import partial

import msgspec

from draplugin.cli.common.cluster_output import Tables, say_totals
from draplugin.cli.common.diagnostics import ALL_IS_WELL, FOUND_TROUBLE, add_selector_argument
from draplugin.cli.common.host import add_boot_id_argument, read_boot_id
from draplugin.cli.common.node_output import say_node
from draplugin.cli.common.on_node import ask_node, local_paths, say_answer
from draplugin.cli.common.options import between, driver_name, node_name, option, path
from draplugin.cli.common.output import is_for_program, say, say_body
from draplugin.cli.common.watch import add_look_arguments, chosen_namespace, show_or_watch
from draplugin.cluster.api import Api
from draplugin.cluster.kubeconfig import is_cluster_named
from draplugin.driver.snapshot import Mode
from draplugin.errors import Problem
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.node.status import NodeState, read_node
from draplugin.ops.status.model import NodeStatus, totals_by_model
from draplugin.ops.status.nodes import only_trouble, read_status
from draplugin.paths import DEFAULT_KUBELET_DIR


def add_arguments(parser: ArgumentParser) -> None:
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    everywhere = "look for the driver in every namespace, whatever -n says"
    add_look_arguments(parser, "the driver's namespace (default: any)", everywhere)
    parser.add_argument("--trouble", action="store_true", help="only what needs attention, and since when")
    where = parser.add_mutually_exclusive_group()
    add_selector_argument(where, "nodes")
    where.add_argument("--node", type=node_name, help="one node in full, through its driver's or shim's pod")
    where.add_argument("--local", action="store_true", help="this node in full; the default in our pods")
    parser.add_argument(
        "--journal", type=between(0, 100_000), default=20, metavar="LINES", help="for one node (default: 20)"
    )
    option(parser, "--kubelet-dir", path, DEFAULT_KUBELET_DIR, "with --local: the kubelet's --root-dir")
    add_boot_id_argument(parser)


def run(arguments: Namespace) -> int:
    arguments.namespace = chosen_namespace(arguments)
    if arguments.trouble and (arguments.node or arguments.local):
        raise Problem("--trouble does not go with --node or --local: for one node, give -l kubernetes.io/hostname=NODE")
    if arguments.local or _is_local_by_default(arguments):
        paths, boot_id = local_paths(arguments), read_boot_id(arguments)
        look = partial(read_node, paths, boot_id, arguments.journal)
        return show_or_watch(arguments, look, partial(_show_this_node, arguments.output))
    api = Api(arguments.kubeconfig, arguments.context)
    if arguments.node:
        command = ["status", "--local", f"--journal={arguments.journal}"]
        ask = partial(ask_node, api, arguments, command, ("driver", "shim"))
        return show_or_watch(arguments, ask, partial(say_answer, arguments))

    def what_is_shown(nodes: list[NodeStatus]) -> object:
        return (bool(nodes), only_trouble(nodes)) if arguments.trouble else nodes

    look_at_cluster = partial(read_status, api, arguments.driver_name, arguments.namespace, arguments.selector)
    return show_or_watch(arguments, look_at_cluster, partial(_show_cluster, arguments), what_is_shown)


def _is_local_by_default(arguments: Namespace) -> bool:
    asks_for_cluster = arguments.node or arguments.selector or arguments.trouble or arguments.all_namespaces
    is_in_our_pod = "DRAPLUGIN_NODE_NAME" in os.environ
    return is_in_our_pod and not (asks_for_cluster or is_cluster_named(arguments.kubeconfig, arguments.context))


def _show_this_node(output: str, node: NodeState) -> int:
    if is_for_program(output):
        say_body(output, msgspec.to_builtins(node) | {"has_driver": node.has_driver, "is_draining": node.is_draining})
    else:
        say_node(node, wide=output == "wide")
    return ALL_IS_WELL if node.has_driver and node.mode == Mode.NORMAL and not node.is_draining else FOUND_TROUBLE


def _show_cluster(arguments: Namespace, nodes: list[NodeStatus]) -> int:
    troubled, wide = only_trouble(nodes), arguments.output == "wide"
    if is_for_program(arguments.output):
        totals = {"totals": totals_by_model(nodes)} if nodes and not arguments.trouble else {}
        body = {"driver_name": arguments.driver_name, **totals, "nodes": troubled if arguments.trouble else nodes}
        say_body(arguments.output, msgspec.to_builtins(body))
    elif not nodes:
        which = f" with the labels {arguments.selector}" if arguments.selector else ""
        say(f"No node{which} has a driver, a shim or a device of {arguments.driver_name}: see 'draplugin doctor'.")
    elif not arguments.trouble:
        say_nodes(nodes, wide=wide)
    elif troubled:
        Tables(wide).say_troubles(troubled)
    else:
        say("No node needs attention.")
    return ALL_IS_WELL if nodes and not troubled else FOUND_TROUBLE


def say_nodes(nodes: list[NodeStatus], *, wide: bool = True) -> None:
    """The totals come last, where they stay on the screen."""
    tables = Tables(wide)
    tables.say_nodes(nodes)
    if totals := totals_by_model(nodes):
        say()
        tables.say_gpus(nodes)
        say()
        say_totals(totals, nodes, wide=wide)
