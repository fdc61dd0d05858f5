"""Reads what `status` needs, in four paged lists."""

from functools import partial
from typing import cast

from draplugin.cluster.api import Api
from draplugin.cluster.claims import results_of
from draplugin.cluster.types import JsonObject, Pod, ResourceClaim
from draplugin.driver.devices import gpu_of
from draplugin.errors import Problem
from draplugin.ops.status.model import NodeStatus
from draplugin.ops.status.nodes import node_statuses
from draplugin.ops.status.since import allocated_at
from draplugin.ops.uninstall.helm import driver_name_of
from draplugin.ops.view.components import is_component
from draplugin.ops.view.devices import Key, key_of
from draplugin.ops.view.snapshot import OURS, ClusterSnapshot, Lister, collection, selector_query

_ATTRIBUTES = ("type", "uuid", "parentUUID", "productName", "profile")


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
    ours = (pod for pod in pods if is_component(pod) and driver_name_of([pod]) == driver_name)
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
