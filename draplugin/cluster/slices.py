"""Makes this node's ResourceSlices say what they should, with no write when they already do."""

import hashlib
import logging
from dataclasses import dataclass
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError, Object
from draplugin.names import GPUS_ANNOTATION, OUR_LABEL

log = logging.getLogger(__name__)


def devices_of(resource_slice: Object) -> list[Object]:
    """In the shape of v1, whichever version the slice has."""
    return [{**device, **(device.get("basic") or {})} for device in resource_slice["spec"].get("devices") or []]


def is_labelled_ours(resource_slice: Object) -> bool:
    return OUR_LABEL.items() <= (resource_slice["metadata"].get("labels") or {}).items()


@dataclass
class SliceWriter:
    api: Api
    driver_name: str
    node_name: str
    # What was last sent, and what the server made of it. A server that alters it must not cause a write loop.
    _last_write: tuple[object, object] | None = None
    _drops_taints: bool = False
    note: str = ""

    @property
    def name(self) -> str:
        """Fixed, so that a repeated create cannot make a second slice."""
        digest = hashlib.sha256(f"{self.node_name}/{self.driver_name}".encode()).hexdigest()[:5]
        return f"{self.node_name[:180].rstrip('.-')}-{self.driver_name}-{digest}"

    def converge(self, node: Object, observed: list[Object], devices: list[Object] | None) -> bool:
        """`observed` are the slices that are ours to change, and None for `devices` means no slice at all.

        A tainted device is left out where the server does not keep taints. False if it is worth another go soon.
        """
        current = next((found for found in observed if found["metadata"]["name"] == self.name), None)
        if current and (devices is None or current["spec"]["pool"]["name"] != self.node_name):
            current = None  # A pool's name cannot be changed, so that one is deleted with the strays.
        try:
            for stray in observed:
                if stray is not current:
                    self.api.delete(self._path(stray["metadata"]["name"]), {"uid": stray["metadata"]["uid"]})
                    log.info("deleted ResourceSlice %s", stray["metadata"]["name"])
            return devices is None or self._publish(node, devices, current)
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
            return False

    def _publish(self, node: Object, devices: list[Object], current: Object | None) -> bool:
        wanted = self._wanted(node, devices, current)
        fallback = self._wanted(node, [device for device in devices if not device.get("taints")], current)
        if self._is_stored(wanted, current) or (self._drops_taints and self._is_stored(fallback, current)):
            return True
        if wanted != fallback:
            # With the gate off the write succeeds and the taint is gone, so the GPU would be on offer meanwhile.
            self._drops_taints = _taints(self._send(wanted, current, {"dryRun": "All"})) != _taints(wanted)
            if self._drops_taints:
                wanted = fallback
        if self._is_stored(wanted, current):
            return True
        stored = self._send(wanted, current, {})
        log.info("published %d GPUs in ResourceSlice %s", len(wanted["spec"]["devices"]), self.name)
        # Another API server, with other gates, may have answered the dry run.
        kept = _taints(stored) == _taints(wanted)
        self._last_write = (_gist(wanted), _gist(stored)) if kept else None
        return kept

    def _is_stored(self, wanted: Object, current: Object | None) -> bool:
        if current is None:
            return False
        return _gist(current) == _gist(wanted) or self._last_write == (_gist(wanted), _gist(current))

    def _send(self, wanted: Object, current: Object | None, query: dict[str, str]) -> Object:
        method, name = ("PUT", self.name) if current else ("POST", "")
        return self.api.request(method, self._path(name), wanted, query)

    def _path(self, name: str = "") -> str:
        return f"/apis/{self.api.resource_api()}/resourceslices/{name}".rstrip("/")

    def _wanted(self, node: Object, devices: list[Object], current: Object | None) -> Object:
        version = self.api.resource_api()
        before = {device["name"]: device.get("taints") or [] for device in devices_of(current)} if current else {}
        devices = [_keeping_times(device, before.get(device["name"], [])) for device in devices]
        if version.endswith("/v1beta1"):
            devices = [{"name": d["name"], "basic": {k: v for k, v in d.items() if k != "name"}} for d in devices]
        metadata: Object = current["metadata"] if current else {"name": self.name}
        owner = {"apiVersion": "v1", "kind": "Node", "name": self.node_name, "uid": node["metadata"]["uid"]}
        # A pool of one slice changes in one write, so its generation has no need to.
        generation = current["spec"]["pool"].get("generation", 0) if current else 1
        return {
            "apiVersion": version,
            "kind": "ResourceSlice",
            "metadata": metadata
            | {
                "labels": metadata.get("labels", {}) | OUR_LABEL,
                "annotations": metadata.get("annotations", {}) | {GPUS_ANNOTATION: self.note},
                "ownerReferences": [owner | {"controller": True}],
            },
            "spec": {
                "driver": self.driver_name,
                "nodeName": self.node_name,
                "pool": {"name": self.node_name, "generation": generation, "resourceSliceCount": 1},
                "devices": devices,
            },
        }


def _keeping_times(device: Object, taints_before: list[Object]) -> Object:
    """The server stamps a new taint, and tolerationSeconds count from that."""

    def stamped(taint: Object) -> Object:
        return next((old for old in taints_before if old | {"timeAdded": None} == taint | {"timeAdded": None}), taint)

    return device | {"taints": list(map(stamped, device["taints"]))} if "taints" in device else device


def _taints(resource_slice: Object) -> set[tuple[str, str]]:
    return {(d["name"], taint["key"]) for d in devices_of(resource_slice) for taint in d.get("taints") or []}


def _gist(resource_slice: Object) -> object:
    metadata = resource_slice["metadata"]
    return (
        resource_slice["spec"],
        is_labelled_ours(resource_slice),
        metadata.get("ownerReferences"),
        metadata.get("annotations"),
    )
