"""One look at a cluster, in a few paged lists. What is concluded from it needs no further request.

The lists are read one after another, so something that changes meanwhile can be seen half done.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from typing import Any

from draplugin.cluster.api import Api, ApiError, Query
from draplugin.cluster.claims import consumers_of, results_of
from draplugin.cluster.slices import is_labelled_ours
from draplugin.cluster.types import (
    AllocationResult,
    ApiObject,
    CoreEvent,
    DeviceClass,
    DeviceTaintRule,
    JsonObject,
    Node,
    Pod,
    ResourceClaim,
    ResourceSlice,
)
from draplugin.driver.reports import NodeNote, read_note
from draplugin.errors import Problem
from draplugin.names import NO_EXTENDED_RESOURCES, NODE_ANNOTATION
from draplugin.ops.text import group_by, some
from draplugin.ops.view.components import OURS, Component, index_components
from draplugin.ops.view.devices import Device, Key, annotation, join_devices, key_of
from draplugin.ops.view.objects import full_name, last_seen, name_of
from draplugin.reasons import Message


@dataclass(frozen=True)
class ClusterSnapshot:
    nodes: list[Node] = field(default_factory=list)
    slices: list[ResourceSlice] = field(default_factory=list)
    claims: list[ResourceClaim] = field(default_factory=list)
    templates: list[ApiObject] = field(default_factory=list)
    classes: list[DeviceClass] = field(default_factory=list)
    our_pods: list[Pod] = field(default_factory=list)
    events: list[CoreEvent] = field(default_factory=list)
    # The resources that we may not list. Nothing can be concluded from their absence.
    forbidden: frozenset[str] = frozenset()
    now: float = field(default_factory=time.time)
    taint_rules: list[DeviceTaintRule] = field(default_factory=list)
    # Such as (1, 34, 3); empty if it has not been asked for.
    server_version: tuple[int, ...] = ()
    # By node and by pod UID, in thousandths. It takes a list of all pods, so it is empty unless it is needed.
    requests_by_node: Mapping[str, Mapping[str, Counter[str]]] = field(default_factory=dict)
    # By driver and node, the latest reason in the log of a driver that offers nothing.
    why_no_slices: Mapping[tuple[str, str], Message] = field(default_factory=dict)
    # By the namespace/name of its claim, the node affinity of a bound PersistentVolume.
    volume_selectors: Mapping[str, JsonObject] = field(default_factory=dict)
    # Where the cluster's claims are forbidden, the namespace whose claims could be listed.
    claims_namespace: str | None = None

    def knows(self, *resources: str) -> bool:
        return self.forbidden.isdisjoint(resources)

    def check_nodes(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self.node]:
            raise Problem(f"there is no node {some(unknown)}: see 'kubectl get nodes'")

    @cached_property
    def node(self) -> Mapping[str, Node]:
        return {name_of(found): found for found in self.nodes}

    @cached_property
    def device_class(self) -> Mapping[str, DeviceClass]:
        return {name_of(found): found for found in self.classes}

    @cached_property
    def claim(self) -> Mapping[str, ResourceClaim]:
        """By namespace/name."""
        return {full_name(found): found for found in self.claims}

    @cached_property
    def template_names(self) -> set[str]:
        return set(map(full_name, self.templates))

    @cached_property
    def devices(self) -> Mapping[Key, Device]:
        return join_devices(self.slices, self.claims)

    @cached_property
    def components(self) -> Mapping[tuple[str, str, str], Component]:
        return index_components(self.our_pods)

    @cached_property
    def our_drivers(self) -> set[str]:
        """The driver names that draplugin serves here. NVIDIA's driver has our default name too."""
        published = {found["spec"]["driver"] for found in self.slices if is_labelled_ours(found)}
        return published | {driver for driver, _, _ in self.components}

    @cached_property
    def without_extended_resources(self) -> dict[str, str]:
        """By node, the reason that our driver gives for keeping its devices from pods that ask for nvidia.com/gpu."""
        reasons = ((device.node, device.attribute(NO_EXTENDED_RESOURCES)) for device in self.devices.values())
        return {node: reason for node, reason in reasons if node and reason}

    def component(self, driver: str, node: str, role: str) -> Component:
        return self.components.get((driver, node, role), Component())

    def slices_on(self, driver: str, node: str | None) -> list[ResourceSlice]:
        """With None for the node, those that belong to no one node."""
        return self._slices.get((driver, node), [])

    def has_foreign_slices(self, driver: str, node: str) -> bool:
        """Whether another vendor's plugin publishes there under this driver name."""
        return not all(map(is_labelled_ours, self.slices_on(driver, node)))

    def devices_on(self, driver: str, node: str) -> list[Device]:
        return self._devices.get((driver, node), [])

    def devices_of(self, claim: ResourceClaim) -> list[tuple[AllocationResult, Device]]:
        """Each allocation result, with its device."""
        return [(result, self.devices[key_of(result)]) for result in results_of(claim)]

    def node_note(self, driver: str, node: str) -> NodeNote:
        """What our driver says of the node as a whole; empty if it has no slice there, or is of an older version."""
        notes = (annotation(found, NODE_ANNOTATION) for found in self.slices_on(driver, node))
        return read_note(next(filter(None, notes), None), NodeNote)

    def troubles_on(self, driver: str, node: str) -> list[str]:
        """Why discovery could not use some of the node's GPUs."""
        return self.node_note(driver, node).get("troubles", [])

    def reserved_for(self, pod: Pod) -> list[ResourceClaim]:
        return self._reserved.get(pod["metadata"]["uid"], [])

    def events_of(self, found: ApiObject) -> list[CoreEvent]:
        """Newest first."""
        return self._events.get(found["metadata"]["uid"], [])

    @cached_property
    def _slices(self) -> Mapping[tuple[str, str | None], list[ResourceSlice]]:
        return group_by(self.slices, lambda found: (found["spec"]["driver"], found["spec"].get("nodeName")))

    @cached_property
    def _devices(self) -> Mapping[tuple[str, str], list[Device]]:
        return group_by(self.devices.values(), lambda device: (device.driver, device.node or device.pool))

    @cached_property
    def _reserved(self) -> Mapping[str, list[ResourceClaim]]:
        index = defaultdict(list)
        for claim in self.claims:
            for consumer in consumers_of(claim):
                index[consumer["uid"]].append(claim)
        return index

    @cached_property
    def _events(self) -> Mapping[str, list[CoreEvent]]:
        newest_first = sorted(self.events, key=last_seen, reverse=True)
        return group_by(newest_first, lambda event: event["involvedObject"].get("uid", ""))


@dataclass
class Lister:
    """Lists what it may, and notes what it may not: a tenant of one namespace still deserves an answer."""

    api: Api
    forbidden: set[str] = field(default_factory=set)

    def core(self, resource: str, namespace: str | None = None, query: Query | None = None) -> list[Any]:
        return self.items(collection("api/v1", resource, namespace), query)

    def dra(self, resource: str, namespace: str | None = None) -> list[Any]:
        return self.items(collection(f"apis/{self.api.resource_api()}", resource, namespace))

    def snapshot(self, nodes: list[Node], *, has_dra: bool = True) -> ClusterSnapshot:
        """With all slices, claims and classes, and all our pods."""
        return ClusterSnapshot(
            nodes=nodes,
            slices=self.dra("resourceslices") if has_dra else [],
            claims=self.dra("resourceclaims") if has_dra else [],
            classes=self.dra("deviceclasses") if has_dra else [],
            our_pods=self.core("pods", None, OURS),
            forbidden=frozenset(self.forbidden),
        )

    def items(self, path: str, query: Query | None = None, keep: Callable[[Any], bool] = bool) -> list[Any]:
        try:
            return [slim(found) for found in self.api.items(path, query) if keep(found)]
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            self.forbidden.add(path.rpartition("/")[2])
            return []


def collection(group: str, resource: str, namespace: str | None = None) -> str:
    return f"/{group}/namespaces/{namespace}/{resource}" if namespace else f"/{group}/{resource}"


def selector_query(selector: str | None) -> Query | None:
    return {"labelSelector": selector} if selector else None


def slim(found: JsonObject) -> Any:
    """Without the bulk that nothing here reads, since a large cluster has to fit in a laptop."""
    found["metadata"].pop("managedFields", None)
    (found.get("status") or {}).pop("images", None)
    return found
