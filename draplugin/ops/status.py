"""What `draplugin status` shows of a cluster: each node's GPUs and their holders, and its driver and shim."""

from collections import defaultdict
from dataclasses import dataclass

from draplugin.cluster.api import Api
from draplugin.deprecation import accepts_old_names
from draplugin.errors import Problem
from draplugin.health.model import Health
from draplugin.ops.text import naturally
from draplugin.ops.view.components import ComponentState
from draplugin.ops.view.devices import Device, Holder
from draplugin.ops.view.objects import full_name, is_ready
from draplugin.ops.view.snapshot import OURS, ClusterSnapshot, Lister


@dataclass(frozen=True)
class HolderStatus:
    claim: str
    pods: list[str]
    admin_access: bool
    share_id: str | None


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


def read_status(api: Api, driver_name: str, namespace: str | None) -> list[NodeStatus]:
    """`namespace` is where our own pods are. Holders come from every namespace."""
    lister = Lister(api)
    snapshot = ClusterSnapshot(
        nodes=lister.core("nodes"),
        slices=lister.dra("resourceslices"),
        claims=lister.dra("resourceclaims"),
        our_pods=lister.core("pods", namespace, OURS),
    )
    if lister.forbidden:
        hint = "; for pods, -n with the driver's namespace is enough" if "pods" in lister.forbidden else ""
        raise Problem(f"you may not list {', '.join(sorted(lister.forbidden))}: ask for that permission{hint}")
    return node_statuses(snapshot, driver_name)


@accepts_old_names
def node_statuses(snapshot: ClusterSnapshot, driver_name: str) -> list[NodeStatus]:
    by_node = defaultdict(list)
    for device in snapshot.devices.values():
        if device.driver == driver_name and _is_worth_a_row(device, snapshot):
            by_node[device.node or device.pool].append(device)
    names = {*by_node, *(node for driver, node, _ in snapshot.components if driver == driver_name)}
    has_shims = any(driver == driver_name and role == "shim" for driver, _, role in snapshot.components)
    return [_node(snapshot, driver_name, name, by_node[name], has_shims) for name in sorted(names, key=naturally)]


def _is_worth_a_row(device: Device, snapshot: ClusterSnapshot) -> bool:
    """A GPU has dozens of MIG devices that could be made. Those count once a claim has them, or they fail."""
    if device.parent is None or device.holders:
        return True
    if device.published and not device.published.get("consumesCounters") and device.attribute("type") != "monitor":
        return True
    parent = snapshot.devices.get((device.driver, device.pool, device.parent))
    return parent is None or (parent.health, parent.cordon) != (device.health, device.cordon)


def _node(snapshot: ClusterSnapshot, driver_name: str, name: str, devices: list[Device], has_shims: bool) -> NodeStatus:
    node = snapshot.node.get(name)
    ready = node is not None and is_ready(node)
    driver, shim = (snapshot.component(driver_name, name, role) for role in ("driver", "shim"))
    devices = sorted(devices, key=lambda device: naturally(device.name))
    troubles = [] if ready else ["the node is not Ready, so the rest may be out of date" if node else "no such Node"]
    if driver.state != ComponentState.READY:
        troubles.append(f"the driver is {driver.label}")
    # An install may do without shims.
    if shim.state != ComponentState.READY and (has_shims or not driver.is_running):
        troubles.append(f"the shim is {shim.label}")
    if (mps_pod := snapshot.component(driver_name, name, "mps")).pod and mps_pod.state != ComponentState.READY:
        troubles.append(f"the MPS pod is {mps_pod.label}")
    troubles += [
        f"{d.name} is {d.health}" for d in devices if d.note and d.health in (Health.UNHEALTHY, Health.UNKNOWN)
    ]
    troubles += snapshot.left_out(driver_name, name)
    note = snapshot.node_note(driver_name, name)
    troubles += map(str, mps) if isinstance(mps := note.get("mpsTroubles"), list) else []
    return NodeStatus(name, ready, driver.state, shim.state, list(map(_gpu, devices)), troubles, note.get("nodeGroup"))


def _gpu(device: Device) -> GpuStatus:
    return GpuStatus(
        device.name,
        device.attribute("uuid") or device.note.get("uuid"),
        device.attribute("productName"),
        device.parent,
        device.health,
        device.reason,
        device.cordon,
        device.published is not None and not device.taints,
        list(map(_holder, device.holders)),
    )


def _holder(holder: Holder) -> HolderStatus:
    return HolderStatus(full_name(holder.claim), holder.pods, holder.is_admin, holder.result.get("shareID"))
