"""The fields here are the keys of `status -o json`. A time is in RFC 3339, and None if the API does not tell it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from draplugin.health.model import Health
from draplugin.ops.text import group_by, naturally
from draplugin.ops.view.components import ComponentState


class State(StrEnum):
    """Each GPU and MIG instance is in just one."""

    FREE = "Free"
    # A claim has it, a share of it or one of its MIG instances. Admin access does not count.
    USED = "Used"
    FAILED = "Failed"
    # It or its node.
    CORDONED = "Cordoned"
    # Its node or driver is down, or it is kept from the scheduler for another reason.
    UNAVAILABLE = "Unavailable"
    # It is on offer, and its health is not known.
    UNKNOWN = "Unknown"


class Kind(StrEnum):
    GPU = "gpu"
    STATIC_MIG = "static-mig"
    DYNAMIC_MIG = "dynamic-mig"
    # The second device of a GPU with dynamic MIG, for admin access.
    MONITOR = "monitor"


@dataclass(frozen=True)
class HolderStatus:
    # Empty for a pod that has the device from a device plugin.
    claim: str
    pods: list[str]
    admin_access: bool
    share_id: str | None
    since: str | None = None


@dataclass(frozen=True)
class Shares:
    """Of a device that several claims can have at once."""

    used: int
    # None if the number is not limited, or the device has left its slice.
    total: int | None
    # In bytes, for a device that is shared by memory.
    memory_used: int | None
    memory_total: int | None
    # The state of the shares that no claim has.
    rest: State


@dataclass(frozen=True)
class GpuStatus:
    name: str
    uuid: str | None
    product: str | None
    # For a MIG device, the name of its GPU.
    parent: str | None
    health: Health
    reason: str
    # The operator's reason; None if it is not cordoned.
    cordon: str | None
    # In a slice, and with no taint.
    offered: bool
    holders: list[HolderStatus]
    kind: Kind = Kind.GPU
    # Such as 1g.10gb.
    profile: str | None = None
    state: State = State.UNKNOWN
    # Why it is Cordoned or Unavailable, where `reason` and `cordon` do not say.
    state_reason: str = ""
    state_since: str | None = None
    # None while it is Healthy.
    health_since: str | None = None
    shares: Shares | None = None
    # The verdict's, such as xid-48.
    code: str = ""


@dataclass(frozen=True)
class Trouble:
    message: str
    since: str | None = None
    # The GPU or MIG instance that it is about.
    gpu: str | None = None


class HealthTrouble(Trouble):
    """One that the GPU's own `reason` explains."""


@dataclass(frozen=True)
class NodeStatus:
    name: str
    ready: bool
    driver: ComponentState
    shim: ComponentState
    gpus: list[GpuStatus]
    # What needs someone's attention. A cordon is deliberate, so it does not.
    troubles: list[str]
    # None if it is in no group, or has no slice that says so.
    group: str | None = None
    # One for each of `troubles`.
    trouble_details: list[Trouble] = field(default_factory=list)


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
    by_model = group_by((gpu for node in nodes for gpu in node.gpus), lambda gpu: gpu.product)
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
