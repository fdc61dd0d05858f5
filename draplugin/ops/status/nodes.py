"""Reads what `status` needs in four paged lists, and finds each node's status and what needs attention there."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from draplugin.cluster.api import Api
from draplugin.cluster.claims import results_of
from draplugin.cluster.types import JsonObject, Node, Pod, ResourceClaim
from draplugin.driver.devices import gpu_of
from draplugin.errors import Problem
from draplugin.health.model import Health
from draplugin.ops.status.gpus import NodeLimits, Standing, gpu_statuses
from draplugin.ops.status.model import GpuStatus, HealthTrouble, NodeStatus, State, Trouble
from draplugin.ops.status.shortfall import Shortfall, shortfalls
from draplugin.ops.status.since import allocated_at, component_since, earliest, not_ready_since
from draplugin.ops.text import group_by, naturally
from draplugin.ops.view.components import OURS, Component, ComponentState, driver_name_of, is_component
from draplugin.ops.view.devices import Device, Key, key_of
from draplugin.ops.view.objects import is_ready
from draplugin.ops.view.snapshot import ClusterSnapshot, Lister, collection, selector_query

_ATTRIBUTES = ("type", "uuid", "parentUUID", "productName", "profile")
_UNSCHEDULABLE = "node.kubernetes.io/unschedulable"


def read_status(api: Api, driver_name: str, namespace: str | None, selector: str | None = None) -> list[NodeStatus]:
    """`namespace` is where our own pods are. Holders come from every namespace. `selector` is for nodes' labels."""
    lister, group = Lister(api), f"apis/{api.resource_api()}"
    nodes = lister.core("nodes", None, selector_query(selector))
    claims = lister.items(collection(group, "resourceclaims"), keep=_stamp_if_allocated)
    trim = partial(_trim, {key_of(result) for claim in claims for result in results_of(claim)})
    slices = lister.items(collection(group, "resourceslices"), {"fieldSelector": f"spec.driver={driver_name}"}, trim)
    snapshot = ClusterSnapshot(nodes, slices, claims, our_pods=lister.core("pods", namespace, OURS))
    if lister.forbidden:
        hint = "; for pods, -n with the driver's namespace is enough" if "pods" in lister.forbidden else ""
        raise Problem(f"you may not list {', '.join(sorted(lister.forbidden))}: ask for that permission{hint}")
    if namespace and not _namespaces_of(snapshot.our_pods, driver_name):
        _refuse_if_elsewhere(api, driver_name, namespace)
    return [node for node in node_statuses(snapshot, driver_name) if not selector or node.name in snapshot.node]


def _refuse_if_elsewhere(api: Api, driver_name: str, namespace: str) -> None:
    """Otherwise a wrong -n would show every node's driver as Missing."""
    if found := _namespaces_of(Lister(api).core("pods", None, OURS), driver_name):
        raise Problem(
            f"-n is the driver's namespace, which is {' or '.join(found)} and not {namespace}: leave -n out, "
            f"or see what that namespace holds with 'draplugin top -n {namespace}'"
        )


def _namespaces_of(pods: list[Pod], driver_name: str) -> list[str]:
    ours = (pod for pod in pods if is_component(pod) and driver_name_of(pod) == driver_name)
    return sorted({pod["metadata"]["namespace"] for pod in ours})


def _trim(held: set[Key], found: JsonObject) -> bool:
    """Drops what `status` does not read. With dynamic MIG, that is gigabytes for 1,000 nodes.

    Of a GPU's MIG devices that could be made, one stands for all that no claim has and that have the same taints.
    """
    spec, kept = found["spec"], {}
    spec.pop("sharedCounters", None)
    for entry in spec.get("devices") or []:
        name, device = entry["name"], entry.get("basic") or entry
        is_possible_instance = device.get("consumesCounters") and gpu_of(name) != name
        is_spare = is_possible_instance and (spec["driver"], spec["pool"]["name"], name) not in held
        likeness = (gpu_of(name), str(device.get("taints"))) if is_spare else name
        if likeness not in kept:
            kept[likeness] = entry
            _trim_device(device)
    spec["devices"] = list(kept.values())
    return True


def _trim_device(device: JsonObject) -> None:
    attributes = device.get("attributes") or {}
    device["attributes"] = {name: attributes[name] for name in _ATTRIBUTES if name in attributes}
    for consumed in device.get("consumesCounters") or []:
        consumed.pop("counters", None)
    if not device.get("allowMultipleAllocations"):
        device.pop("capacity", None)


def _stamp_if_allocated(claim: ResourceClaim) -> bool:
    """Whether it is allocated. Its time is noted now, since the lister drops the managedFields that tell it."""
    if is_allocated := bool(results_of(claim)):
        cast(JsonObject, claim["status"]["allocation"])["allocationTimestamp"] = allocated_at(claim)
    return is_allocated


def node_statuses(snapshot: ClusterSnapshot, driver_name: str) -> list[NodeStatus]:
    names = {device.node or device.pool for device in snapshot.devices.values() if device.driver == driver_name}
    names |= {node for driver, node, _ in snapshot.components if driver == driver_name}
    has_shims = any(driver == driver_name and role == "shim" for driver, _, role in snapshot.components)
    short = shortfalls(snapshot, driver_name)
    return [_node(snapshot, driver_name, name, has_shims, short.get(name)) for name in sorted(names, key=naturally)]


def only_trouble(nodes: Iterable[NodeStatus]) -> list[NodeStatus]:
    """The nodes that need attention, each with just the GPUs that do, and the held instances of those."""

    def troubled(node: NodeStatus) -> list[GpuStatus]:
        names = {trouble.gpu for trouble in node.trouble_details if trouble.gpu}
        return [gpu for gpu in node.gpus if gpu.name in names or (gpu.parent in names and gpu.holders)]

    return [replace(node, gpus=troubled(node)) for node in nodes if node.troubles]


def _node(
    snapshot: ClusterSnapshot, driver_name: str, name: str, has_shims: bool, short: Shortfall | None
) -> NodeStatus:
    node, note = snapshot.node.get(name), snapshot.node_note(driver_name, name)
    driver, shim, mps = (snapshot.component(driver_name, name, role) for role in ("driver", "shim", "mps"))
    devices, has_slices = snapshot.devices_on(driver_name, name), bool(snapshot.slices_on(driver_name, name))
    gpus = list(_gpus(devices, _limits(node, driver)))
    # An install may do without shims, and without MPS.
    expected = {"driver": driver} | ({"shim": shim} if has_shims or not driver.is_running else {})
    troubles = [
        *_node_troubles(node, expected | ({"MPS pod": mps} if mps.pod else {})),
        *_count_troubles(short, offers_none=driver.state == ComponentState.NOT_READY and not has_slices),
        *_health_troubles(devices, gpus),
        *map(Trouble, snapshot.troubles_on(driver_name, name)),
        *(Trouble(f"{d.name} is not offered: {d.not_offered}", gpu=d.name) for d in devices if d.not_offered),
        *map(Trouble, note.get("mpsTroubles", [])),
    ]
    return NodeStatus(
        name=name,
        ready=node is not None and is_ready(node),
        driver=driver.state,
        shim=shim.state,
        gpus=gpus,
        troubles=[trouble.message for trouble in troubles],
        group=note.get("nodeGroup"),
        trouble_details=troubles,
    )


def _gpus(devices: Sequence[Device], limits: NodeLimits) -> Iterator[GpuStatus]:
    by_gpu = group_by(devices, lambda device: device.gpu)
    for name in sorted(by_gpu, key=naturally):
        # With no slice left, only a claim on one of its instances may still tell of a GPU.
        gpu = next((device for device in by_gpu[name] if not device.parent), Device(*by_gpu[name][0].gpu_key))
        yield from gpu_statuses(gpu, [device for device in by_gpu[name] if device.parent], limits)


def _limits(node: Node | None, driver: Component) -> NodeLimits:
    if node is None:
        return NodeLimits(down=Standing(State.UNAVAILABLE, "no such Node"))
    if not is_ready(node):
        return NodeLimits(down=Standing(State.UNAVAILABLE, "the node is not Ready", not_ready_since(node)))
    if cast(JsonObject, node["spec"]).get("unschedulable"):
        times = (each.get("timeAdded") for each in node["spec"].get("taints") or [] if each["key"] == _UNSCHEDULABLE)
        return NodeLimits(closed=Standing(State.CORDONED, "the node is cordoned", earliest(times)))
    if driver.state != ComponentState.READY:
        return NodeLimits(closed=Standing(State.UNAVAILABLE, f"the driver is {driver.state}", component_since(driver)))
    return NodeLimits()


def _node_troubles(node: Node | None, components: dict[str, Component]) -> Iterator[Trouble]:
    if node is None:
        yield Trouble("no such Node")
    elif not is_ready(node):
        yield Trouble("the node is not Ready, so the rest may be out of date", not_ready_since(node))
    for role, component in components.items():
        if component.state != ComponentState.READY:
            yield Trouble(f"the {role} is {component.label}", component_since(component))


def _count_troubles(short: Shortfall | None, *, offers_none: bool) -> Iterator[Trouble]:
    if offers_none:
        yield Trouble("it offers no GPU")
    # A few failed GPUs speak for themselves.
    elif short and (short.unusable or short.unseen or not short.usable):
        yield Trouble(str(short))


def _health_troubles(devices: Sequence[Device], gpus: Sequence[GpuStatus]) -> Iterator[Trouble]:
    """A GPU's instances share its fault, and are named only for one of their own."""
    reported = {device.name for device in devices if device.note}
    ill = {gpu.name: gpu for gpu in gpus if gpu.name in reported and gpu.health in (Health.UNHEALTHY, Health.UNKNOWN)}
    for gpu in ill.values():
        if not (gpu.parent in ill and ill[gpu.parent].health == gpu.health):
            yield HealthTrouble(f"{gpu.name} is {gpu.health}", gpu.health_since, gpu.name)
