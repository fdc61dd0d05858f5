"""Show each node's GPUs with their health, cordons and holders, and whether its driver and shim are there.

For one node, it also shows the mode, the processes, the claims, any drain and the journal. That is read from the node's
disk, so it works with the driver down, and on the node itself with the API server down too.

It exits with 0 if all is well, with 3 if a node needs attention or there is none, and with 1 if it could not look.

  draplugin status
  draplugin status --context prod -o json
  draplugin status --node gpu-node-1 --journal 200
  sudo draplugin status --local
"""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from draplugin.cli.common.diagnostics import ALL_IS_WELL, FOUND_TROUBLE, add_diagnostic_arguments
from draplugin.cli.common.host import add_boot_id_argument, read_boot_id
from draplugin.cli.common.node_output import say_node
from draplugin.cli.common.on_node import local_paths, pass_to_node
from draplugin.cli.common.options import between, driver_name, object_name, option, path
from draplugin.cli.common.output import is_for_program, say, say_body, say_table
from draplugin.cluster.api import Api
from draplugin.cluster.kubeconfig import is_cluster_named
from draplugin.driver.snapshot import Mode
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.node.status import read_node
from draplugin.ops.status import GpuStatus, HolderStatus, NodeStatus, read_status
from draplugin.paths import DEFAULT_KUBELET_DIR


def add_arguments(parser: ArgumentParser) -> None:
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    add_diagnostic_arguments(parser, "the driver's namespace (default: any)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--node", type=object_name, help="one node in full, through its driver's or shim's pod")
    where.add_argument("--local", action="store_true", help="this node in full; the default in our pods")
    parser.add_argument(
        "--journal", type=between(0, 100_000), default=20, metavar="LINES", help="for one node (default: 20)"
    )
    option(parser, "--kubelet-dir", path, DEFAULT_KUBELET_DIR, "with --local: the kubelet's --root-dir")
    add_boot_id_argument(parser)


def run(arguments: Namespace) -> int:
    if arguments.node:
        command = ["status", "--local", f"--journal={arguments.journal}"]
        return pass_to_node(arguments, command, parts=("driver", "shim"))
    is_in_our_pod = "DRAPLUGIN_NODE_NAME" in os.environ
    if arguments.local or (is_in_our_pod and not is_cluster_named(arguments.kubeconfig, arguments.context)):
        return _this_node(arguments)
    nodes = read_status(Api(arguments.kubeconfig, arguments.context), arguments.driver_name, arguments.namespace)
    if is_for_program(arguments.output):
        say_body(arguments.output, {"driver_name": arguments.driver_name, "nodes": list(map(asdict, nodes))})
    elif nodes:
        say_nodes(nodes)
    else:
        say(f"No node has a driver, a shim or a device of {arguments.driver_name}: see 'draplugin doctor'.")
    return ALL_IS_WELL if nodes and not any(node.troubles for node in nodes) else FOUND_TROUBLE


def _this_node(arguments: Namespace) -> int:
    node = read_node(local_paths(arguments), read_boot_id(arguments), arguments.journal)
    if is_for_program(arguments.output):
        say_body(arguments.output, asdict(node) | {"has_driver": node.has_driver, "is_draining": node.is_draining})
    else:
        say_node(node)
    return ALL_IS_WELL if node.has_driver and node.mode == Mode.NORMAL and not node.is_draining else FOUND_TROUBLE


def say_nodes(nodes: list[NodeStatus]) -> None:
    has_groups = any(node.group for node in nodes)

    def row(node: NodeStatus) -> tuple[object, ...]:
        group, count = [node.group] * has_groups, len({gpu.parent or gpu.name for gpu in node.gpus})
        return node.name, *group, _yes(node.ready), node.driver, node.shim, count, "; ".join(node.troubles)

    say_table(("NODE", *["GROUP"] * has_groups, "READY", "DRIVER", "SHIM", "GPUS", "TROUBLE"), map(row, nodes))
    if rows := [(node.name, *_gpu_row(gpu)) for node in nodes for gpu in node.gpus]:
        say()
        say_table(("NODE", "GPU", "PRODUCT", "HEALTH", "OFFERED", "CORDON", "HELD BY", "REASON"), rows)


def _gpu_row(gpu: GpuStatus) -> tuple[str | None, ...]:
    cordon = "yes" if gpu.cordon == "" else gpu.cordon
    holders = ", ".join(map(_holder, gpu.holders))
    return gpu.name, gpu.product, gpu.health, _yes(gpu.offered), cordon, holders, gpu.reason


def _holder(holder: HolderStatus) -> str:
    manner = " (admin)" if holder.admin_access else " (share)" if holder.share_id else ""
    return ("+".join(holder.pods) or f"claim {holder.claim}") + manner


def _yes(value: bool) -> str:
    return "yes" if value else "no"
