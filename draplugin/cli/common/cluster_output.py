"""How `status` shows a cluster. Its nodes, GPUs, troubles and totals each have a table."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field

from draplugin.cli.common.output import Text, listed, say, say_fitted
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
)
from draplugin.ops.text import cut, cut_middle, duration, group_by, some
from draplugin.ops.view.objects import moment

# Cloud providers' node names fit.
_WIDEST_NODE = 48


@dataclass(frozen=True)
class Tables:
    wide: bool
    now: float = field(default_factory=time.time)

    def say_nodes(self, nodes: Sequence[NodeStatus]) -> None:
        has_groups = any(node.group for node in nodes)

        def row(node: NodeStatus) -> list[object]:
            states = Counter(gpu.state for gpu in node.gpus if gpu.kind == Kind.GPU)
            troubles = [self._aged(each.message, each.since) for each in node.trouble_details]
            parts = (_yes(node.ready), node.driver, node.shim, states.total(), states[State.FREE])
            return [node.name, *([node.group] if has_groups else []), *parts, listed(troubles, "; ", cut)]

        headings = ("NODE", *(["GROUP"] if has_groups else []), "READY", "DRIVER", "SHIM", "GPUS", "FREE", "TROUBLE")
        self._say(headings, list(map(row, nodes)), "GROUP", "READY", "GPUS")

    def say_gpus(self, nodes: Sequence[NodeStatus]) -> None:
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
            return [node.name, self._age(trouble.since), holders, listed([message], "", cut)]

        rows = [row(node, trouble) for node in nodes for trouble in node.trouble_details]
        self._say(("NODE", "FOR", "HELD BY", "TROUBLE"), rows)

    def _gpu_rows(self, node: NodeStatus, has_parts: bool) -> Iterator[list[object]]:
        children = group_by(node.gpus, lambda gpu: gpu.parent)
        by_name = {gpu.name: gpu for gpu in node.gpus}
        for gpu in (each for each in node.gpus if each.kind != Kind.MONITOR):
            instances = [each for each in children[gpu.name] if each.kind != Kind.MONITOR]
            monitors = [holder for each in children[gpu.name] if each.kind == Kind.MONITOR for holder in each.holders]
            product = gpu.product if gpu.kind == Kind.GPU else f"MIG {gpu.profile or 'instance'}"
            health = self._aged(gpu.health, None if gpu.health_since == gpu.state_since else gpu.health_since)
            state = (gpu.state, self._age(gpu.state_since), *([_usage(gpu, instances)] if has_parts else []))
            more = (gpu.uuid, _yes(gpu.offered), "yes" if gpu.cordon == "" else gpu.cordon) if self.wide else ()
            reasons = self._reasons(gpu)
            if gpu.parent and not self.wide:
                reasons = [each for each in reasons if each not in self._reasons(by_name[gpu.parent])]
            texts = (self._holders([*gpu.holders, *monitors]), listed(reasons, "; ", cut))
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
        names = (marked(name, each) for each in ordered for name in each.pods or [f"claim {each.claim}"])
        return listed(list(dict.fromkeys(names)), ", ", cut)

    def _age(self, since: str | None) -> str:
        return duration(self.now - moment(since)) if since else ""

    def _aged(self, text: str, since: str | None) -> str:
        return f"{text} ({self._age(since)})" if since else text

    def _say(self, headings: Sequence[str], rows: list[list[object]], *optional: str) -> None:
        """The first column is the node."""
        if not self.wide:
            rows = [[cut_middle(str(node), _WIDEST_NODE), *rest] for node, *rest in rows]
        say_fitted(headings, rows, wide=self.wide, optional=optional)


def say_totals(totals: Sequence[ModelTotals], nodes: Sequence[NodeStatus], *, wide: bool) -> None:
    def rows(model: ModelTotals) -> Iterator[Sequence[object]]:
        total, free, *rest = astuple(model.gpus)
        as_mig = f" ({model.free_as_mig} as MIG)" if model.free_as_mig else ""
        yield model.product or "(not known)", total, f"{free}{as_mig}", *rest
        for each in model.mig:
            total, free, *rest = astuple(each.instances)
            name = f"  MIG {each.profile or 'instances'}"
            yield (f"{name}, dynamic", total, None, *rest) if each.dynamic else (name, total, free, *rest)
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
        used = sum(any(not holder.admin_access for holder in each.holders) for each in instances)
        is_static = all(each.kind == Kind.STATIC_MIG for each in instances)
        return f"{used}/{len(instances)} MIG" if is_static else f"{used} MIG"
    return _shares_used(gpu.shares) if gpu.shares else ""


def _shares_used(shares: Shares) -> str:
    if shares.memory_total:
        return f"{round((shares.memory_used or 0) / 2**30, 1):g}/{round(shares.memory_total / 2**30, 1):g}Gi"
    if shares.total:
        return f"{shares.used}/{shares.total} shares"
    return f"{shares.used} share{'s' if shares.used != 1 else ''}"


def _yes(value: bool) -> str:
    return "yes" if value else "no"
