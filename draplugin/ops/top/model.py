"""What `top` shows: each node's devices with their figures and holders, and which of those are idle."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace

from draplugin.cluster.claims import consumers_of
from draplugin.cluster.types import ResourceClaim
from draplugin.driver.reports import DeviceUsage, HolderUsage, NodeUsage
from draplugin.ops.text import naturally


@dataclass(frozen=True)
class Holder:
    usage: HolderUsage
    # Both are None if the claim has been deleted, or may not be listed.
    namespace: str | None = None
    claim: str | None = None
    pods: tuple[str, ...] = ()

    def is_idle_for(self, seconds: float) -> bool | None:
        """None if that cannot be told: NVML has no figure, or nobody has watched for that long."""
        usage = self.usage
        if usage.access == "admin" or usage.held_seconds < seconds:
            return False
        if usage.idle_seconds is None:
            return None
        if usage.idle_seconds >= seconds:
            return True
        return None if usage.idle_is_lower_bound else False


@dataclass(frozen=True)
class Device:
    node: str
    usage: DeviceUsage
    holders: tuple[Holder, ...]

    def as_json(self) -> dict[str, object]:
        holders = [
            {"namespace": each.namespace, "claim": each.claim, "pods": each.pods} | asdict(each.usage)
            for each in self.holders
        ]
        return {"node": self.node} | vars(self.usage) | {"holders": holders}


@dataclass(frozen=True)
class Silence:
    """Why a node gave no figures."""

    # With nothing in it that is particular to the node, so that nodes with one reason can be listed together.
    reason: str
    may_be_firewall: bool = False


@dataclass(frozen=True)
class Top:
    devices: list[Device]
    # By node.
    unanswered: dict[str, Silence]
    nodes_asked: int
    may_list_claims: bool = True


def join(answers: Mapping[str, NodeUsage | Silence], claims: Mapping[str, ResourceClaim]) -> Top:
    """`answers` are by node, and `claims` by UID."""

    def named(usage: HolderUsage) -> Holder:
        if (claim := claims.get(usage.claim_uid)) is None:
            return Holder(usage)
        pods = tuple(pod["name"] for pod in consumers_of(claim))
        return Holder(usage, claim["metadata"]["namespace"], claim["metadata"]["name"], pods)

    top = Top([], {}, len(answers))
    for node in sorted(answers, key=naturally):
        if isinstance(answer := answers[node], Silence):
            top.unanswered[node] = answer
        else:
            top.devices.extend(Device(node, usage, tuple(map(named, usage.holders))) for usage in answer.devices)
    return top


def held_by(devices: list[Device], is_wanted: Callable[[Holder], bool]) -> list[Device]:
    """The devices that have such a holder, with only those holders."""
    narrowed = (replace(device, holders=tuple(filter(is_wanted, device.holders))) for device in devices)
    return [device for device in narrowed if device.holders]


SORT_KEYS: dict[str, Callable[[Device], float | None]] = {
    "use": lambda device: device.usage.utilization,
    "memory": lambda device: device.usage.memory_used_bytes,
    "power": lambda device: device.usage.power_watts,
    "temperature": lambda device: device.usage.temperature_celsius,
    "held": lambda device: max((each.usage.held_seconds for each in device.holders), default=None),
    "idle": lambda device: max(
        (each.usage.idle_seconds for each in device.holders if each.usage.idle_seconds is not None), default=None
    ),
}


def highest_first(devices: list[Device], key: str) -> list[Device]:
    """Those that lack the figure come last."""
    return sorted(devices, key=lambda device: 1 if (value := SORT_KEYS[key](device)) is None else -value)
