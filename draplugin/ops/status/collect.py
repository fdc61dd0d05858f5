"""Reads what `status` needs, in four paged lists."""

from typing import cast

from draplugin.cluster.api import Api
from draplugin.cluster.claims import results_of
from draplugin.cluster.types import JsonObject, ResourceClaim
from draplugin.errors import Problem
from draplugin.ops.status.model import NodeStatus
from draplugin.ops.status.nodes import node_statuses
from draplugin.ops.status.since import allocated_at
from draplugin.ops.view.snapshot import OURS, ClusterSnapshot, Lister, collection

_ATTRIBUTES = ("uuid", "parentUUID", "productName", "profile")


def read_status(api: Api, driver_name: str, namespace: str | None, selector: str | None = None) -> list[NodeStatus]:
    """`namespace` is where our own pods are. Holders come from every namespace. `selector` is for nodes' labels."""
    lister, group = Lister(api), f"apis/{api.resource_api()}"
    of_driver = {"fieldSelector": f"spec.driver={driver_name}"}
    snapshot = ClusterSnapshot(
        nodes=lister.core("nodes", None, {"labelSelector": selector} if selector else None),
        slices=lister.items(collection(group, "resourceslices"), of_driver, keep=_trim),
        claims=lister.items(collection(group, "resourceclaims"), keep=_stamp_if_allocated),
        our_pods=lister.core("pods", namespace, OURS),
    )
    if lister.forbidden:
        hint = "; for pods, -n with the driver's namespace is enough" if "pods" in lister.forbidden else ""
        raise Problem(f"you may not list {', '.join(sorted(lister.forbidden))}: ask for that permission{hint}")
    return [node for node in node_statuses(snapshot, driver_name) if not selector or node.name in snapshot.node]


def _trim(found: JsonObject) -> bool:
    """Drops what `status` does not read. With dynamic MIG, that is over a gigabyte for 1,000 nodes."""
    found["spec"].pop("sharedCounters", None)
    for entry in found["spec"].get("devices") or []:
        device = entry.get("basic") or entry
        attributes = device.get("attributes") or {}
        device["attributes"] = {name: attributes[name] for name in _ATTRIBUTES if name in attributes}
        for consumed in device.get("consumesCounters") or []:
            consumed.pop("counters", None)
        if not device.get("allowMultipleAllocations"):
            device.pop("capacity", None)
    return True


def _stamp_if_allocated(claim: ResourceClaim) -> bool:
    """Whether it is allocated. Its time is noted now, since the lister drops the managedFields that tell it."""
    if is_allocated := bool(results_of(claim)):
        cast(JsonObject, claim["status"]["allocation"])["allocationTimestamp"] = allocated_at(claim)
    return is_allocated
