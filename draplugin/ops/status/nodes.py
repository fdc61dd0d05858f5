"""Puts together each node's status, and finds what needs someone's attention there."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from draplugin.cluster.types import JsonObject, Node
from draplugin.health.model import Health
from draplugin.ops.status.gpus import NodeLimits, Standing, gpu_statuses
from draplugin.ops.status.model import GpuStatus, HealthTrouble, NodeStatus, State, Trouble
from draplugin.ops.status.since import component_since, earliest, not_ready_since
from draplugin.ops.text import naturally
from draplugin.ops.view.components import Component, ComponentState
from draplugin.ops.view.devices import Device
from draplugin.ops.view.objects import is_ready
from draplugin.ops.view.snapshot import ClusterSnapshot

_UNSCHEDULABLE = "node.kubernetes.io/unschedulable"


def node_statuses(snapshot: ClusterSnapshot, driver_name: str) -> list[NodeStatus]:
    names = {device.node or device.pool for device in snapshot.devices.values() if device.driver == driver_name}
    names |= {node for driver, node, _ in snapshot.components if driver == driver_name}
    has_shims = any(driver == driver_name and role == "shim" for driver, _, role in snapshot.components)
    return [_node(snapshot, driver_name, name, has_shims) for name in sorted(names, key=naturally)]


def only_trouble(nodes: Iterable[NodeStatus]) -> list[NodeStatus]:
    """The nodes that need attention, each with just the GPUs that do, and the held instances of those."""

    def troubled(node: NodeStatus) -> list[GpuStatus]:
        names = {trouble.gpu for trouble in node.trouble_details if trouble.gpu}
        return [gpu for gpu in node.gpus if gpu.name in names or (gpu.parent in names and gpu.holders)]

    return [replace(node, gpus=troubled(node)) for node in nodes if node.troubles]


def _node(snapshot: ClusterSnapshot, driver_name: str, name: str, has_shims: bool) -> NodeStatus:
    node, note = snapshot.node.get(name), snapshot.node_note(driver_name, name)
    driver, shim, mps = (snapshot.component(driver_name, name, role) for role in ("driver", "shim", "mps"))
    devices = snapshot.devices_on(driver_name, name)
    gpus = list(_gpus(devices, _limits(node, driver)))
    # An install may do without shims, and without MPS.
    expected = {"driver": driver} | ({"shim": shim} if has_shims or not driver.is_running else {})
    mps_troubles = note.get("mpsTroubles")
    troubles = [
        *_node_troubles(node, expected | ({"MPS pod": mps} if mps.pod else {})),
        *_health_troubles(devices, gpus),
        *map(Trouble, snapshot.troubles_on(driver_name, name)),
        *(Trouble(f"{d.name} is not offered: {d.not_offered}", gpu=d.name) for d in devices if d.not_offered),
        *(Trouble(str(each)) for each in (mps_troubles if isinstance(mps_troubles, list) else [])),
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
    gpus, children = {}, defaultdict(list)
    for device in devices:
        if device.parent:
            children[device.parent].append(device)
        else:
            gpus[device.name] = device
    # With no slice left, only a claim on one of its instances may still tell of a GPU.
    for name in children.keys() - gpus.keys():
        gpus[name] = Device(children[name][0].driver, children[name][0].pool, name)
    for name in sorted(gpus, key=naturally):
        yield from gpu_statuses(gpus[name], children[name], limits)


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


def _health_troubles(devices: Sequence[Device], gpus: Sequence[GpuStatus]) -> Iterator[Trouble]:
    """A GPU's instances share its fault, and are named only for one of their own."""
    reported = {device.name for device in devices if device.note}
    ill = {gpu.name: gpu for gpu in gpus if gpu.name in reported and gpu.health in (Health.UNHEALTHY, Health.UNKNOWN)}
    for gpu in ill.values():
        if not (gpu.parent in ill and ill[gpu.parent].health == gpu.health):
            yield HealthTrouble(f"{gpu.name} is {gpu.health}", gpu.health_since, gpu.name)
