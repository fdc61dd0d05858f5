"""The fields here are the keys of `status -o json`. A time is in RFC 3339, and None if the API does not tell it."""

from dataclasses import dataclass, field
from enum import StrEnum

from draplugin.health.model import Health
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
