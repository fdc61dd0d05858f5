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
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial

import msgspec

from draplugin.cli.common.diagnostics import ALL_IS_WELL, FOUND_TROUBLE, add_selector_argument
from draplugin.cli.common.host import add_boot_id_argument, read_boot_id
from draplugin.cli.common.node_output import say_node
from draplugin.cli.common.on_node import ask_node, local_paths, say_answer
from draplugin.cli.common.options import between, driver_name, node_name, option, path
from draplugin.cli.common.output import Text, cordon_cell, is_for_program, listed, say, say_body, say_fitted
from draplugin.cli.common.watch import add_look_arguments, chosen_namespace, show_or_watch
from draplugin.cluster.api import Api
from draplugin.cluster.kubeconfig import is_cluster_named
from draplugin.driver.snapshot import Mode
from draplugin.errors import Problem
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.node.status import NodeState, read_node
from draplugin.ops.status.model import (
    Counts,
    GpuStatus,
    HealthTrouble,
    HolderStatus,
    Kind,
    ModelTotals,
    NodeStatus,
    Shares,
    State,
    Trouble,
    totals_by_model,
)
from draplugin.ops.status.nodes import only_trouble, read_status
from draplugin.ops.text import counted, cut_middle, duration, group_by, some
from draplugin.ops.view.objects import moment
from draplugin.paths import DEFAULT_KUBELET_DIR

# Cloud providers' node names fit.
_WIDEST_NODE = 48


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
    troubled, tables = only_trouble(nodes), Tables(wide=arguments.output == "wide")
    if is_for_program(arguments.output):
        totals = {"totals": totals_by_model(nodes)} if nodes and not arguments.trouble else {}
        body = {"driver_name": arguments.driver_name, **totals, "nodes": troubled if arguments.trouble else nodes}
        say_body(arguments.output, msgspec.to_builtins(body))
    elif not nodes:
        which = f" with the labels {arguments.selector}" if arguments.selector else ""
        say(f"No node{which} has a driver, a shim or a device of {arguments.driver_name}: see 'draplugin doctor'.")
    elif not arguments.trouble:
        tables.say_all(nodes)
    elif troubled:
        tables.say_troubles(troubled)
    else:
        say("No node needs attention.")
    return ALL_IS_WELL if nodes and not troubled else FOUND_TROUBLE


@dataclass(frozen=True)
class Tables:
    wide: bool
    now: float = field(default_factory=time.time)

    def say_all(self, nodes: Sequence[NodeStatus]) -> None:
        """The totals come last, where they stay on the screen."""
        self._say_nodes(nodes)
        if totals := totals_by_model(nodes):
            say()
            self._say_gpus(nodes)
            say()
            _say_totals(totals, nodes, wide=self.wide)

    def _say_nodes(self, nodes: Sequence[NodeStatus]) -> None:
        has_groups = any(node.group for node in nodes)

        def row(node: NodeStatus) -> list[object]:
            states = Counter(gpu.state for gpu in node.gpus if gpu.kind == Kind.GPU)
            troubles = [self._aged(trouble.message, trouble.since) for trouble in node.trouble_details]
            parts = (_yes(node.ready), node.driver, node.shim, states.total(), states[State.FREE])
            return [node.name, *([node.group] if has_groups else []), *parts, listed(troubles, "; ")]

        headings = ("NODE", *(["GROUP"] if has_groups else []), "READY", "DRIVER", "SHIM", "GPUS", "FREE", "TROUBLE")
        self._say(headings, list(map(row, nodes)), "GROUP", "READY", "GPUS")

    def _say_gpus(self, nodes: Sequence[NodeStatus]) -> None:
        more = ("UUID", "OFFERED", "CORDON") if self.wide else ()
        has_parts = any(gpu.shares or gpu.profile for node in nodes for gpu in node.gpus)
        headings = ("NODE", "GPU", "PRODUCT", "HEALTH", "STATE", "FOR", *(["IN USE"] if has_parts else []), *more)
        rows: list[list[object]] = [[node.name, *row] for node in nodes for row in self._gpu_rows(node, has_parts)]
        self._say((*headings, "HELD BY", "REASON"), rows, "PRODUCT", "FOR", "IN USE")

    def say_troubles(self, nodes: Sequence[NodeStatus]) -> None:
        def row(node: NodeStatus, trouble: Trouble) -> list[object]:
            gpus = [gpu for gpu in node.gpus if trouble.gpu and trouble.gpu in (gpu.name, gpu.parent)]
            reason = gpus[0].reason if isinstance(trouble, HealthTrouble) else ""
            message = f"{trouble.message}: {reason}" if reason else trouble.message
            holders = self._holders([holder for gpu in gpus for holder in gpu.holders])
            return [node.name, self._age(trouble.since), holders, listed([message])]

        rows = [row(node, trouble) for node in nodes for trouble in node.trouble_details]
        self._say(("NODE", "FOR", "HELD BY", "TROUBLE"), rows)

    def _gpu_rows(self, node: NodeStatus, has_parts: bool) -> Iterator[list[object]]:
        children = group_by(node.gpus, lambda gpu: gpu.parent)
        by_name = {gpu.name: gpu for gpu in node.gpus}
        for gpu in (gpu for gpu in node.gpus if gpu.kind != Kind.MONITOR):
            instances = [part for part in children[gpu.name] if part.kind != Kind.MONITOR]
            monitors = [holder for part in children[gpu.name] if part.kind == Kind.MONITOR for holder in part.holders]
            product = gpu.product if gpu.kind == Kind.GPU else f"MIG {gpu.profile or 'instance'}"
            health = self._aged(gpu.health, None if gpu.health_since == gpu.state_since else gpu.health_since)
            state = (gpu.state, self._age(gpu.state_since), *([_usage(gpu, instances)] if has_parts else []))
            more = (gpu.uuid, _yes(gpu.offered), cordon_cell(gpu.cordon)) if self.wide else ()
            reasons = self._reasons(gpu)
            if gpu.parent and not self.wide:
                reasons = [reason for reason in reasons if reason not in self._reasons(by_name[gpu.parent])]
            texts = (self._holders([*gpu.holders, *monitors]), listed(reasons, "; "))
            yield [gpu.name, product, health, *state, *more, *texts]

    def _reasons(self, gpu: GpuStatus) -> list[str]:
        cordon = "" if gpu.cordon is None or self.wide else f"cordoned: {gpu.cordon}" if gpu.cordon else "cordoned"
        return list(filter(None, (gpu.reason, cordon, gpu.state_reason)))

    def _holders(self, holders: Sequence[HolderStatus]) -> Text:
        def marked(name: str, holder: HolderStatus) -> str:
            manner = "admin" if holder.admin_access else "share" if holder.share_id and self.wide else ""
            marks = ", ".join(filter(None, (manner, self._age(holder.since) if self.wide else "")))
            return f"{name} ({marks})" if marks else name

        # Admin access comes last, so that a shortened list names a pod that uses the GPU.
        ordered = sorted(holders, key=lambda holder: holder.admin_access)
        names = (marked(name, holder) for holder in ordered for name in holder.pods or [f"claim {holder.claim}"])
        return listed(list(dict.fromkeys(names)))

    def _age(self, since: str | None) -> str:
        return duration(self.now - moment(since)) if since else ""

    def _aged(self, text: str, since: str | None) -> str:
        return f"{text} ({self._age(since)})" if since else text

    def _say(self, headings: Sequence[str], rows: list[list[object]], *optional: str) -> None:
        """The first column is the node."""
        if not self.wide:
            rows = [[cut_middle(str(node), _WIDEST_NODE), *rest] for node, *rest in rows]
        say_fitted(headings, rows, wide=self.wide, optional=optional)


def _say_totals(totals: Sequence[ModelTotals], nodes: Sequence[NodeStatus], *, wide: bool) -> None:
    def rows(model: ModelTotals) -> Iterator[Sequence[object]]:
        total, free, *rest = astuple(model.gpus)
        as_mig = f" ({model.free_as_mig} as MIG)" if model.free_as_mig else ""
        yield model.product or "(not known)", total, f"{free}{as_mig}", *rest
        for mig in model.mig:
            total, free, *rest = astuple(mig.instances)
            name = f"  MIG {mig.profile or 'instances'}"
            yield (f"{name}, dynamic", total, None, *rest) if mig.dynamic else (name, total, free, *rest)
        if model.shares:
            yield "  shares", *astuple(model.shares)

    table = [row for model in totals for row in rows(model)]
    if len(totals) > 1:
        everything = Counter(gpu.state for node in nodes for gpu in node.gpus if gpu.kind == Kind.GPU)
        table.append(("All GPUs", *astuple(Counts.of(everything))))
    say_fitted(("MODEL", "TOTAL", *(state.upper() for state in State)), table, wide=wide)
    # A GPU with neither a device nor a note is known only from a claim.
    if silent := [node.name for node in nodes if not any(gpu.uuid or gpu.product for gpu in node.gpus)]:
        say(f"Only held GPUs are counted for nodes that publish none: {some(silent)}.")


def _usage(gpu: GpuStatus, instances: Sequence[GpuStatus]) -> str:
    if instances:
        used = sum(any(not holder.admin_access for holder in instance.holders) for instance in instances)
        is_static = all(instance.kind == Kind.STATIC_MIG for instance in instances)
        return f"{used}/{len(instances)} MIG" if is_static else f"{used} MIG"
    return _shares_used(gpu.shares) if gpu.shares else ""


def _shares_used(shares: Shares) -> str:
    if shares.memory_total:
        return f"{round((shares.memory_used or 0) / 2**30, 1):g}/{round(shares.memory_total / 2**30, 1):g}Gi"
    if shares.total:
        return f"{shares.used}/{shares.total} shares"
    return counted(shares.used, "share")


def _yes(value: bool) -> str:
    return "yes" if value else "no"
