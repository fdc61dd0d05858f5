"""Writes this node's ResourceSlices, unless they are already as wanted."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.features import Features, Version, optional_fields, version
from draplugin.cluster.types import Metadata, Node, Pool, ResourceSlice, SliceDevice, SliceSpec, Taint
from draplugin.names import GPUS_ANNOTATION, NODE_ANNOTATION, OUR_LABEL

log = logging.getLogger(__name__)

# The type of the entries that driver/publish/padding.py adds. They are not devices.
PADDING = "padding"


def devices_of(resource_slice: ResourceSlice) -> list[SliceDevice]:
    """In the shape of v1, whichever version the slice has, and without our padding."""
    return [each for each in _entries(resource_slice) if not _is_padding(each)]


def has_untainted_padding(resource_slice: ResourceSlice) -> bool:
    return any(_is_padding(each) and not each.get("taints") for each in _entries(resource_slice))


def _is_padding(entry: SliceDevice) -> bool:
    return (entry.get("attributes") or {}).get("type") == {"string": PADDING}


def _entries(resource_slice: ResourceSlice) -> list[SliceDevice]:
    return [device | (device.get("basic") or {}) for device in resource_slice["spec"].get("devices") or []]


def is_labelled_ours(resource_slice: ResourceSlice) -> bool:
    return OUR_LABEL.items() <= (resource_slice["metadata"].get("labels") or {}).items()


@dataclass(frozen=True)
class DesiredPool:
    # For each slice, its devices and counters, in the shape of v1.
    contents: list[SliceSpec]
    note: str
    node_note: str = "{}"


class SliceWriter:
    def __init__(self, api: Api, driver_name: str, node_name: str) -> None:
        self._api = api
        self._driver_name = driver_name
        self._node_name = node_name
        self._features = Features(self._dry_run, self._server_version)
        # By name, what we last sent and what the server stored. If a webhook alters it, we must not write for ever.
        self._written: dict[str, tuple[object, object]] = {}

    def converge(self, node: Node, observed: list[ResourceSlice], offer: Callable[[Features], DesiredPool]) -> bool:
        """`observed` are the slices that we may change. Returns False if the caller should try again soon."""
        # A slice's pool name cannot be changed, so a slice with the wrong one is deleted below.
        current = {
            each["metadata"]["name"]: each for each in observed if each["spec"]["pool"]["name"] == self._node_name
        }
        wanted = self._pool(node, offer(self._features), current)
        if self._to_write(wanted, current):
            # A gate may have been turned off since, and a GPU whose taint is dropped would be on offer.
            self._features.forget()
            wanted = self._pool(node, offer(self._features), current)
        try:
            names = {each["metadata"]["name"] for each in wanted} & current.keys()
            for stray in (each["metadata"] for each in observed if each["metadata"]["name"] not in names):
                self._api.delete(self._path(stray["name"]), {"uid": stray["uid"]})
                log.info("deleted ResourceSlice %s", stray["name"])
            return all(
                self._write(each, each["metadata"]["name"] in current) for each in self._to_write(wanted, current)
            )
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
            return False

    def take_out(
        self, observed: list[ResourceSlice], must_go: Callable[[SliceDevice], bool], *, despite_conflict: bool = False
    ) -> None:
        """For when `converge` fails: remove just these devices from their slices, or else delete those slices."""
        for found in observed:
            if not (going := {device["name"] for device in devices_of(found) if must_go(device)}):
                continue
            name, rest = found["metadata"]["name"], [d for d in found["spec"]["devices"] if d["name"] not in going]
            try:
                self._api.request("PUT", self._path(name), found | {"spec": found["spec"] | {"devices": rest}})
                log.warning("took %s out of ResourceSlice %s", ", ".join(sorted(going)), name)
            except ApiError as error:
                is_conflict = error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
                if error.status in (None, HTTPStatus.TOO_MANY_REQUESTS) or (is_conflict and not despite_conflict):
                    continue  # The next round tries again.
                self._api.delete(self._path(name), {"uid": found["metadata"]["uid"]})
                log.warning("deleted ResourceSlice %s, which cannot be changed and has %s", name, min(going))

    def _pool(self, node: Node, offer: DesiredPool, current: dict[str, ResourceSlice]) -> list[ResourceSlice]:
        notes = {GPUS_ANNOTATION: offer.note, NODE_ANNOTATION: offer.node_note}

        def at(generation: int) -> list[ResourceSlice]:
            pool: Pool = {"name": self._node_name, "generation": generation, "resourceSliceCount": len(offer.contents)}
            return [
                self._slice(node, self._name(index), pool, content, {} if index else notes, current)
                for index, content in enumerate(offer.contents)
            ]

        generations = {name: each["spec"]["pool"].get("generation", 0) for name, each in current.items()}
        newest = max(generations.values(), default=1)
        wanted = at(newest)
        wrong = [each["metadata"]["name"] for each in self._to_write(wanted, current)]
        # Only the newest generation counts, so a change of several slices is never seen half done.
        return at(newest + 1) if len(wrong) > 1 and newest in map(generations.get, wrong) else wanted

    def _to_write(self, wanted: list[ResourceSlice], current: dict[str, ResourceSlice]) -> list[ResourceSlice]:
        def is_stored(each: ResourceSlice) -> bool:
            name = each["metadata"]["name"]
            stored = _comparable(current[name]) if name in current else None
            return stored == _comparable(each) or self._written.get(name) == (_comparable(each), stored)

        return [each for each in wanted if not is_stored(each)]

    def _write(self, wanted: ResourceSlice, exists: bool) -> bool:
        name = wanted["metadata"]["name"]
        stored = self._api.request("PUT" if exists else "POST", self._path(name if exists else ""), wanted)
        log.info("published %d devices in ResourceSlice %s", len(devices_of(wanted)), name)
        # Another API server, with other gates, may have answered the dry run.
        if kept := optional_fields(stored["spec"]) == optional_fields(wanted["spec"]):
            self._written[name] = (_comparable(wanted), _comparable(stored))
        return kept

    def _dry_run(self, content: SliceSpec) -> SliceSpec:
        pool: Pool = {"name": self._node_name, "generation": 1, "resourceSliceCount": 1}
        probe = self._body(pool, content) | {"metadata": {"name": f"{self._name(0)}-probe"}}
        stored: ResourceSlice = self._api.request("POST", self._path(), probe, {"dryRun": "All"})
        return stored["spec"]

    def _server_version(self) -> Version:
        return version((self._api.find("/version") or {}).get("gitVersion", ""))

    def _name(self, index: int) -> str:
        """Fixed, so that a repeated create cannot make a second slice."""
        digest = hashlib.sha256(f"{self._node_name}/{self._driver_name}".encode()).hexdigest()[:5]
        return f"{self._node_name[:170].rstrip('.-')}-{self._driver_name}-{digest}" + (f"-{index}" if index else "")

    def _path(self, name: str = "") -> str:
        return f"/apis/{self._api.resource_api()}/resourceslices/{name}".rstrip("/")

    def _slice(
        self,
        node: Node,
        name: str,
        pool: Pool,
        content: SliceSpec,
        notes: dict[str, str],
        current: dict[str, ResourceSlice],
    ) -> ResourceSlice:
        metadata: Metadata = current[name]["metadata"] if name in current else {"name": name}
        before = {d["name"]: d.get("taints") or [] for d in _entries(current[name])} if name in current else {}
        devices = [_keeping_times(device, before.get(device["name"], [])) for device in content.get("devices", [])]
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._node_name, "uid": node["metadata"]["uid"]}
        ours: Metadata = {
            "labels": metadata.get("labels", {}) | OUR_LABEL,
            "annotations": metadata.get("annotations", {}) | notes,
            "ownerReferences": [{**owner, "controller": True}],
        }
        return self._body(pool, content | {"devices": devices}) | {"metadata": metadata | ours}

    def _body(self, pool: Pool, content: SliceSpec) -> ResourceSlice:
        api_version = self._api.resource_api()
        spec: SliceSpec = {"driver": self._driver_name, "nodeName": self._node_name, "pool": pool}
        if counters := content.get("sharedCounters"):
            spec["sharedCounters"] = counters
        if devices := content.get("devices"):
            spec["devices"] = list(map(_as_v1beta1, devices)) if api_version.endswith("/v1beta1") else devices
        return {"apiVersion": api_version, "kind": "ResourceSlice", "spec": spec}


def _as_v1beta1(device: SliceDevice) -> SliceDevice:
    basic = device.copy()
    return {"name": basic.pop("name"), "basic": basic}


def _keeping_times(device: SliceDevice, taints_before: list[Taint]) -> SliceDevice:
    """Keeps each taint's timeAdded, which the server sets and from which tolerationSeconds count."""

    def stamped(taint: Taint) -> Taint:
        return next((old for old in taints_before if old | {"timeAdded": ""} == taint | {"timeAdded": ""}), taint)

    return device | {"taints": list(map(stamped, device["taints"]))} if "taints" in device else device


def _comparable(resource_slice: ResourceSlice) -> object:
    metadata = resource_slice["metadata"]
    spec = {key: value for key, value in resource_slice["spec"].items() if value}
    notes = [(metadata.get("annotations") or {}).get(name) for name in (GPUS_ANNOTATION, NODE_ANNOTATION)]
    return spec, is_labelled_ours(resource_slice), metadata.get("ownerReferences"), notes
