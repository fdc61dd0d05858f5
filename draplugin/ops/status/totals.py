"""Counts GPUs, MIG instances and shares by model and state."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from draplugin.ops.status.model import GpuStatus, Kind, NodeStatus, State
from draplugin.ops.text import naturally


@dataclass(frozen=True)
class Counts:
    total: int
    free: int
    used: int
    failed: int
    cordoned: int
    unavailable: int
    unknown: int

    @classmethod
    def of(cls, states: Counter[State]) -> Self:
        return cls(states.total(), **{state.lower(): states[state] for state in State})


@dataclass(frozen=True)
class ProfileTotals:
    profile: str | None
    # If so, only the instances that exist are counted, and more may fit.
    dynamic: bool
    instances: Counts


@dataclass(frozen=True)
class ModelTotals:
    # None for the GPUs whose model is not known.
    product: str | None
    gpus: Counts
    # How many of the free GPUs can be had only as MIG instances.
    free_as_mig: int
    mig: list[ProfileTotals]
    # None unless some device has a fixed number of shares.
    shares: Counts | None


def totals_by_model(nodes: Iterable[NodeStatus]) -> list[ModelTotals]:
    by_model = defaultdict(list)
    for node in nodes:
        for gpu in node.gpus:
            by_model[gpu.product].append(gpu)
    models = sorted(by_model, key=lambda product: (product is None, naturally(product or "")))
    return [_totals(product, by_model[product]) for product in models]


def _totals(product: str | None, devices: Sequence[GpuStatus]) -> ModelTotals:
    gpus = [each for each in devices if each.kind == Kind.GPU]
    instances: dict[tuple[str | None, bool], Counter[State]] = defaultdict(Counter)
    shares: Counter[State] = Counter()
    for each in devices:
        if each.kind in (Kind.STATIC_MIG, Kind.DYNAMIC_MIG):
            instances[each.profile, each.kind == Kind.DYNAMIC_MIG][each.state] += 1
        if each.shares and each.shares.total:
            shares[each.state] += each.shares.used
            shares[each.shares.rest] += max(0, each.shares.total - each.shares.used)
    profiles = sorted(instances, key=lambda key: (naturally(key[0] or ""), key[1]))
    return ModelTotals(
        product,
        Counts.of(Counter(gpu.state for gpu in gpus)),
        sum(gpu.state == State.FREE and not gpu.offered for gpu in gpus),
        [ProfileTotals(profile, dynamic, Counts.of(instances[profile, dynamic])) for profile, dynamic in profiles],
        Counts.of(shares) if shares else None,
    )
