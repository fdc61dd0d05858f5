"""One look at a cluster, in a few paged lists. What is concluded from it needs no further request.

The lists are read one after another, so something that changes meanwhile can be seen half done.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError, Object, Query
from draplugin.cluster.slices import is_labelled_ours
from draplugin.names import NODE_ANNOTATION, selector
from draplugin.ops.devices import Device, Key, annotation, join_devices
from draplugin.ops.kept import APP_LABEL
from draplugin.ops.objects import consumers_of, full_name, last_seen, name_of
from draplugin.ops.parts import Part, index_parts

OURS = {"labelSelector": selector(APP_LABEL)}


@dataclass(frozen=True)
class Survey:
    nodes: list[Object] = field(default_factory=list)
    slices: list[Object] = field(default_factory=list)
    claims: list[Object] = field(default_factory=list)
    templates: list[Object] = field(default_factory=list)
    classes: list[Object] = field(default_factory=list)
    our_pods: list[Object] = field(default_factory=list)
    events: list[Object] = field(default_factory=list)
    # The resources that we may not list. Nothing can be concluded from their absence.
    forbidden: frozenset[str] = frozenset()
    now: float = field(default_factory=time.time)

    def knows(self, *resources: str) -> bool:
        return self.forbidden.isdisjoint(resources)

    @cached_property
    def node(self) -> Mapping[str, Object]:
        return {name_of(found): found for found in self.nodes}

    @cached_property
    def device_class(self) -> Mapping[str, Object]:
        return {name_of(found): found for found in self.classes}

    @cached_property
    def claim(self) -> Mapping[str, Object]:
        """By namespace/name."""
        return {full_name(found): found for found in self.claims}

    @cached_property
    def template_names(self) -> set[str]:
        return set(map(full_name, self.templates))

    @cached_property
    def devices(self) -> Mapping[Key, Device]:
        return join_devices(self.slices, self.claims)

    @cached_property
    def parts(self) -> Mapping[tuple[str, str, str], Part]:
        return index_parts(self.our_pods)

    @cached_property
    def our_drivers(self) -> set[str]:
        """The driver names that draplugin serves here. NVIDIA's driver has our default name too."""
        published = {found["spec"]["driver"] for found in self.slices if is_labelled_ours(found)}
        return published | {driver for driver, _, _ in self.parts}

    def part(self, driver: str, node: str, component: str) -> Part:
        return self.parts.get((driver, node, component), Part())

    def slices_on(self, driver: str, node: str | None) -> list[Object]:
        """With None for the node, those that belong to no one node."""
        return self._slices.get((driver, node), [])

    def devices_on(self, driver: str, node: str) -> list[Device]:
        return self._devices.get((driver, node), [])

    def node_note(self, driver: str, node: str) -> Object:
        """What our driver says of the node as a whole; empty if it has no slice there, or is of an older release."""
        return next(filter(None, (annotation(each, NODE_ANNOTATION) for each in self.slices_on(driver, node))), {})

    def troubles_on(self, driver: str, node: str) -> list[str]:
        """Why discovery could not use some of the node's GPUs."""
        troubles = self.node_note(driver, node).get("troubles")
        return list(map(str, troubles)) if isinstance(troubles, list) else []

    def left_out(self, driver: str, node: str) -> list[str]:
        """A line for each GPU of the node that is not offered, for another reason than its health or a cordon."""
        idle = (f"{d.name} is not offered: {d.not_offered}" for d in self.devices_on(driver, node) if d.not_offered)
        return [*self.troubles_on(driver, node), *idle]

    def reserved_for(self, pod: Object) -> list[Object]:
        return self._reserved.get(pod["metadata"]["uid"], [])

    def events_of(self, found: Object) -> list[Object]:
        """Newest first."""
        return self._events.get(found["metadata"]["uid"], [])

    @cached_property
    def _slices(self) -> Mapping[tuple[str, str | None], list[Object]]:
        index = defaultdict(list)
        for found in self.slices:
            index[found["spec"]["driver"], found["spec"].get("nodeName")].append(found)
        return index

    @cached_property
    def _devices(self) -> Mapping[tuple[str, str], list[Device]]:
        index = defaultdict(list)
        for device in self.devices.values():
            index[device.driver, device.node or device.pool].append(device)
        return index

    @cached_property
    def _reserved(self) -> Mapping[str, list[Object]]:
        index = defaultdict(list)
        for claim in self.claims:
            for consumer in consumers_of(claim):
                index[consumer["uid"]].append(claim)
        return index

    @cached_property
    def _events(self) -> Mapping[str, list[Object]]:
        index = defaultdict(list)
        for event in sorted(self.events, key=last_seen, reverse=True):
            index[event["involvedObject"].get("uid")].append(event)
        return index


@dataclass
class Lister:
    """Lists what it may, and notes what it may not: a tenant of one namespace still deserves an answer."""

    api: Api
    forbidden: set[str] = field(default_factory=set)

    def core(self, resource: str, namespace: str | None = None, query: Query | None = None) -> list[Object]:
        return self.items(collection("api/v1", resource, namespace), query)

    def dra(self, resource: str, namespace: str | None = None) -> list[Object]:
        return self.items(collection(f"apis/{self.api.resource_api()}", resource, namespace))

    def items(self, path: str, query: Query | None = None, keep: Callable[[Object], bool] = bool) -> list[Object]:
        try:
            return [slim(found) for found in self.api.items(path, query) if keep(found)]
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            self.forbidden.add(path.rpartition("/")[2])
            return []


def collection(group: str, resource: str, namespace: str | None = None) -> str:
    return f"/{group}/namespaces/{namespace}/{resource}" if namespace else f"/{group}/{resource}"


def slim(found: Object) -> Object:
    """Without the bulk that nothing here reads, since a large cluster has to fit in a laptop."""
    found["metadata"].pop("managedFields", None)
    (found.get("status") or {}).pop("images", None)
    return found
