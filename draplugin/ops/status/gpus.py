"""Works out the state of one GPU, and of its MIG instances, from all the devices that stand for it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from draplugin.cluster.quantity import quantity
from draplugin.health.model import Health
from draplugin.ops.status.model import GpuStatus, HolderStatus, Kind, Shares, State
from draplugin.ops.status.since import allocated_at, cordon_since, earliest, health_since
from draplugin.ops.text import naturally
from draplugin.ops.view.devices import Device, Holder
from draplugin.ops.view.objects import full_name

# A profile with a suffix is left out, since +me and -me are spelled alike in a name.
_PROFILE_IN_NAME = re.compile(r"-mig-(\d+c)?(\d+g)(\d+gb)(?:-\d+)+$")


@dataclass(frozen=True)
class Standing:
    """A state, with why and since when."""

    state: State
    reason: str = ""
    since: str | None = None


@dataclass(frozen=True)
class NodeLimits:
    # Set if nothing runs on the node.
    down: Standing | None = None
    # Set if pods go on running there, and no new one can start.
    closed: Standing | None = None


def gpu_statuses(gpu: Device, children: Sequence[Device], limits: NodeLimits) -> Iterator[GpuStatus]:
    """The GPU, and then those of its MIG devices and monitor that are worth a row."""
    instances = [each for each in children if not _is_monitor(each)]
    has_dynamic_mig = len(instances) < len(children) or any(map(_takes_counters, instances))
    if not has_dynamic_mig:
        children = instances = [*children, *_withdrawn_instances(gpu, children)]
    # A GPU in MIG mode, and one that has left its slice, has no attributes of its own.
    products = (each.attribute("productName") for each in (gpu, *children))
    product = next(filter(None, products), gpu.note.get("product") or None)
    yield _status(gpu, instances, Kind.GPU, product, limits)
    kinds = ((each, _kind(each, has_dynamic_mig)) for each in children)
    shown = [(each, kind) for each, kind in kinds if _is_worth_a_row(each, kind, gpu)]
    for each, kind in sorted(shown, key=lambda pair: naturally(pair[0].name)):
        yield _status(each, (), kind, product, limits)


def _withdrawn_instances(gpu: Device, known: Sequence[Device]) -> Iterator[Device]:
    """The static instances that have left their slice with their GPU, and that no claim tells of."""
    instances = {name for name, profile in gpu.withdrawn.items() if profile}
    for name in instances - {device.name for device in (gpu, *known)}:
        yield replace(gpu, name=name, published=None, note=gpu.note_for_instances, parent=gpu.name, holders=())


def _is_worth_a_row(device: Device, kind: Kind, gpu: Device) -> bool:
    """A GPU has dozens of MIG devices that could be made. Those count once a claim has them, or they fail."""
    if kind == Kind.STATIC_MIG or device.holders or device.plugin_pods:
        return True
    return bool(gpu.note) and any(gpu.note.get(key) != device.note.get(key) for key in ("health", "cordon"))


def _kind(device: Device, has_dynamic_mig: bool) -> Kind:
    if _is_monitor(device):
        return Kind.MONITOR
    is_dynamic = _takes_counters(device) if device.published else has_dynamic_mig
    return Kind.DYNAMIC_MIG if is_dynamic else Kind.STATIC_MIG


def _status(
    device: Device, instances: Sequence[Device], kind: Kind, product: str | None, limits: NodeLimits
) -> GpuStatus:
    users = [holder for part in (device, *instances) for holder in part.users]
    idle = standing = _if_idle(device, instances, limits)
    is_used = users or any(part.plugin_pods for part in (device, *instances))
    if is_used and idle.state != State.FAILED and not limits.down:
        standing = Standing(State.USED, since=earliest(allocated_at(holder.claim) for holder in users))
    return GpuStatus(
        name=device.name,
        uuid=device.attribute("uuid") or device.note.get("uuid"),
        product=product,
        parent=device.parent,
        health=device.health,
        reason=device.reason,
        code=device.note.get("code", ""),
        cordon=device.cordon,
        offered=_is_offered(device),
        holders=[*map(_holder, device.holders), *(HolderStatus("", [pod], False, None) for pod in device.plugin_pods)],
        kind=kind,
        profile=device.attribute("profile") or device.withdrawn.get(device.name) or _profile_in(device.name),
        state=standing.state,
        state_reason=standing.reason,
        state_since=standing.since,
        health_since=_health_since(device, instances),
        # While an instance is held, no share of the whole GPU can be.
        shares=None if any(instance.users for instance in instances) else _shares(device, idle.state),
    )


def _if_idle(device: Device, instances: Sequence[Device], limits: NodeLimits) -> Standing:
    """What it would be with no holder."""
    if device.health == Health.UNHEALTHY:
        return Standing(State.FAILED, since=_health_since(device, instances))
    if instances and not device.published and all(each.health == Health.UNHEALTHY for each in instances):
        return Standing(State.FAILED, "its MIG instances have failed", earliest(map(health_since, instances)))
    if limits.down:
        return limits.down
    if device.cordon is not None:
        return Standing(State.CORDONED, since=earliest(map(cordon_since, (device, *instances))))
    if limits.closed:
        return limits.closed
    if not any(map(_is_offered, (device, *instances))):
        taints = [taint for each in (device, *instances) for taint in each.taints]
        why = f"tainted {taints[0]['key']}" if taints else "not in a slice"
        return Standing(State.UNAVAILABLE, "" if device.reason else why, earliest(t.get("timeAdded") for t in taints))
    if device.health == Health.UNKNOWN:
        return Standing(State.UNKNOWN, since=_health_since(device, instances))
    return Standing(State.FREE)


def _health_since(device: Device, instances: Sequence[Device]) -> str | None:
    """The taints of a GPU in MIG mode are on its instances. One of those may have failed before the GPU did."""
    if device.health == Health.HEALTHY:
        return None
    times = (health_since(each) for each in instances if each.health == device.health)
    return health_since(device) or max(filter(None, times), default=None)


def _shares(device: Device, rest: State) -> Shares | None:
    users, published = device.users, device.published or {}
    # A claim from before shares were turned on has the whole device.
    is_shared = (
        all(user.result.get("shareID") for user in users) if users else published.get("allowMultipleAllocations")
    )
    if not is_shared:
        return None
    capacity = {name: int(quantity(limit["value"])) for name, limit in (published.get("capacity") or {}).items()}
    consumed = [user.result.get("consumedCapacity") or {} for user in users]
    used = sum(int(quantity(share.get("shares", "1"))) for share in consumed)
    policy = (published.get("capacity") or {}).get("memory", {}).get("requestPolicy") or {}
    # In the other modes, a share takes no memory unless it asks for some.
    if not quantity(policy.get("default", "0")):
        return Shares(used, capacity.get("shares"), None, None, rest)
    memory = sum(int(quantity(share.get("memory", "0"))) for share in consumed)
    return Shares(used, None, memory, capacity["memory"], rest)


def _holder(holder: Holder) -> HolderStatus:
    claim, share_id = holder.claim, holder.result.get("shareID")
    return HolderStatus(full_name(claim), holder.pods, holder.is_admin, share_id, allocated_at(claim))


def _profile_in(name: str) -> str | None:
    """For an instance of which no slice tells."""
    found = _PROFILE_IN_NAME.search(name)
    return ".".join(filter(None, found.groups())) if found else None


def _is_offered(device: Device) -> bool:
    return device.published is not None and not device.taints


def _is_monitor(device: Device) -> bool:
    return device.name.endswith("-monitor")


def _takes_counters(device: Device) -> bool:
    return bool(device.published and device.published.get("consumesCounters"))
