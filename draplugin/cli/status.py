"""Show each node's GPUs with their health, cordons and holders, and whether its driver and shim are there.

It exits with 0 if all is well, with 3 if a node needs attention or there is none, and with 1 if it could not look.

  draplugin status
  draplugin status --context prod -o json
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from draplugin.cli.looking import ALL_IS_WELL, FOUND_TROUBLE, add_looking_arguments
from draplugin.cli.options import driver_name, option
from draplugin.cli.output import say, say_json, say_table
from draplugin.cluster.api import Api
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.status import GpuStatus, HolderStatus, NodeStatus, read_status


def add_arguments(parser: ArgumentParser) -> None:
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    add_looking_arguments(parser, "the driver's namespace (default: any)")


def run(arguments: Namespace) -> int:
    nodes = read_status(Api(arguments.kubeconfig, arguments.context), arguments.driver_name, arguments.namespace)
    if arguments.output == "json":
        say_json({"driver_name": arguments.driver_name, "nodes": list(map(asdict, nodes))})
    elif nodes:
        say_nodes(nodes)
    else:
        say(f"No node has a driver, a shim or a device of {arguments.driver_name}: see 'draplugin doctor'.")
    return ALL_IS_WELL if nodes and not any(node.troubles for node in nodes) else FOUND_TROUBLE


def say_nodes(nodes: list[NodeStatus]) -> None:
    say_table(
        ("NODE", "READY", "DRIVER", "SHIM", "GPUS", "TROUBLE"),
        (
            (n.name, _yes(n.ready), n.driver, n.shim, len({g.parent or g.name for g in n.gpus}), "; ".join(n.troubles))
            for n in nodes
        ),
    )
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
