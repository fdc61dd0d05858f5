"""Makes this node's ResourceSlices say what they should, with no write when they already do."""

import hashlib
import logging
from dataclasses import dataclass
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError, Object
from draplugin.names import OUR_LABEL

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

    @property
    def name(self) -> str:
        """Fixed, so that a repeated create cannot make a second slice."""
        digest = hashlib.sha256(f"{self.node_name}/{self.driver_name}".encode()).hexdigest()[:5]
        return f"{self.node_name[:180].rstrip('.-')}-{self.driver_name}-{digest}"

    def converge(self, node: Object, observed: list[Object], devices: list[Object]) -> bool:
        """`observed` are the slices that are ours to change. False if it turned out to be behind."""
        current = next((found for found in observed if found["metadata"]["name"] == self.name), None)
        if current and (not devices or current["spec"]["pool"]["name"] != self.node_name):
            current = None  # A pool's name cannot be changed, so that one is deleted with the strays.
        try:
            for stray in observed:
                if stray is not current:
                    self.api.delete(self._path(stray["metadata"]["name"]), {"uid": stray["metadata"]["uid"]})
                    log.info("deleted ResourceSlice %s", stray["metadata"]["name"])
            if devices:
                self._write(self._wanted(node, devices, current), current)
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
            return False
        return True

    def _path(self, name: str = "") -> str:
        return f"/apis/{self.api.resource_api()}/resourceslices/{name}".rstrip("/")

    def _wanted(self, node: Object, devices: list[Object], current: Object | None) -> Object:
        version = self.api.resource_api()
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
                "ownerReferences": [owner | {"controller": True}],
            },
            "spec": {
                "driver": self.driver_name,
                "nodeName": self.node_name,
                "pool": {"name": self.node_name, "generation": generation, "resourceSliceCount": 1},
                "devices": devices,
            },
        }

    def _write(self, wanted: Object, current: Object | None) -> None:
        if current is None:
            stored = self.api.request("POST", self._path(), wanted)
        elif _gist(current) == _gist(wanted) or self._last_write == (_gist(wanted), _gist(current)):
            return
        else:
            stored = self.api.request("PUT", self._path(self.name), wanted)
        self._last_write = (_gist(wanted), _gist(stored))
        log.info("published %d GPUs in ResourceSlice %s", len(wanted["spec"]["devices"]), self.name)


def _gist(resource_slice: Object) -> object:
    metadata = resource_slice["metadata"]
    return resource_slice["spec"], is_labelled_ours(resource_slice), metadata.get("ownerReferences")
