"""Makes this node's ResourceSlices say what they should, with no write when they already do."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError, Object
from draplugin.cluster.features import Features, optional_fields
from draplugin.names import GPUS_ANNOTATION, NODE_ANNOTATION, OUR_LABEL

log = logging.getLogger(__name__)


def devices_of(resource_slice: Object) -> list[Object]:
    """In the shape of v1, whichever version the slice has."""
    return [{**device, **(device.get("basic") or {})} for device in resource_slice["spec"].get("devices") or []]


def is_labelled_ours(resource_slice: Object) -> bool:
    return OUR_LABEL.items() <= (resource_slice["metadata"].get("labels") or {}).items()


@dataclass(frozen=True)
class Offer:
    # For each slice, its devices and counters, in the shape of v1.
    contents: list[Object]
    note: str
    node_note: str = "{}"


class SliceWriter:
    def __init__(self, api: Api, driver_name: str, node_name: str) -> None:
        self._api = api
        self._driver_name = driver_name
        self._node_name = node_name
        self._features = Features(self._dry_run)
        # By name, what was last sent and what the server made of it. One that alters it must not cause a write loop.
        self._written: dict[str, tuple[object, object]] = {}

    def converge(self, node: Object, observed: list[Object], offer: Callable[[Features], Offer]) -> bool:
        """`observed` are the slices that are ours to change. False if it is worth another go soon."""
        # A pool's name cannot be changed, so a slice with another one is deleted with the strays.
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

    def take_out(self, observed: list[Object], must_go: Callable[[Object], bool]) -> None:
        """For when `converge` fails: these devices leave by the smallest change, or else with their whole slice."""
        for found in observed:
            if not (going := {device["name"] for device in devices_of(found) if must_go(device)}):
                continue
            name, rest = found["metadata"]["name"], [d for d in found["spec"]["devices"] if d["name"] not in going]
            try:
                self._api.request("PUT", self._path(name), found | {"spec": found["spec"] | {"devices": rest}})
                log.warning("took %s out of ResourceSlice %s", ", ".join(sorted(going)), name)
            except ApiError as error:
                if error.status in (None, HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND, HTTPStatus.TOO_MANY_REQUESTS):
                    continue  # The next round tries again.
                self._api.delete(self._path(name), {"uid": found["metadata"]["uid"]})
                log.warning("deleted ResourceSlice %s, which cannot be changed and has %s", name, min(going))

    def _pool(self, node: Object, offer: Offer, current: dict[str, Object]) -> list[Object]:
        notes = {GPUS_ANNOTATION: offer.note, NODE_ANNOTATION: offer.node_note}

        def at(generation: int) -> list[Object]:
            pool = {"name": self._node_name, "generation": generation, "resourceSliceCount": len(offer.contents)}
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

    def _to_write(self, wanted: list[Object], current: dict[str, Object]) -> list[Object]:
        def is_stored(each: Object) -> bool:
            name = each["metadata"]["name"]
            stored = _gist(current[name]) if name in current else None
            return stored == _gist(each) or self._written.get(name) == (_gist(each), stored)

        return [each for each in wanted if not is_stored(each)]

    def _write(self, wanted: Object, exists: bool) -> bool:
        name = wanted["metadata"]["name"]
        stored = self._api.request("PUT" if exists else "POST", self._path(name if exists else ""), wanted)
        log.info("published %d devices in ResourceSlice %s", len(devices_of(wanted)), name)
        # Another API server, with other gates, may have answered the dry run.
        if kept := optional_fields(stored["spec"]) == optional_fields(wanted["spec"]):
            self._written[name] = (_gist(wanted), _gist(stored))
        return kept

    def _dry_run(self, content: Object) -> Object:
        pool = {"name": self._node_name, "generation": 1, "resourceSliceCount": 1}
        probe = {"metadata": {"name": f"{self._name(0)}-probe"}} | self._body(pool, content)
        return dict(self._api.request("POST", self._path(), probe, {"dryRun": "All"})["spec"])

    def _name(self, index: int) -> str:
        """Fixed, so that a repeated create cannot make a second slice."""
        digest = hashlib.sha256(f"{self._node_name}/{self._driver_name}".encode()).hexdigest()[:5]
        return f"{self._node_name[:170].rstrip('.-')}-{self._driver_name}-{digest}" + (f"-{index}" if index else "")

    def _path(self, name: str = "") -> str:
        return f"/apis/{self._api.resource_api()}/resourceslices/{name}".rstrip("/")

    def _slice(
        self, node: Object, name: str, pool: Object, content: Object, notes: Object, current: dict[str, Object]
    ) -> Object:
        metadata: Object = current[name]["metadata"] if name in current else {"name": name}
        before = {d["name"]: d.get("taints") or [] for d in devices_of(current[name])} if name in current else {}
        devices = [_keeping_times(device, before.get(device["name"], [])) for device in content.get("devices", [])]
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._node_name, "uid": node["metadata"]["uid"]}
        ours = {
            "labels": metadata.get("labels", {}) | OUR_LABEL,
            "annotations": metadata.get("annotations", {}) | notes,
            "ownerReferences": [owner | {"controller": True}],
        }
        return {"metadata": metadata | ours} | self._body(pool, content | {"devices": devices})

    def _body(self, pool: Object, content: Object) -> Object:
        version, devices = self._api.resource_api(), content.get("devices", [])
        if version.endswith("/v1beta1"):
            devices = [{"name": d["name"], "basic": {k: v for k, v in d.items() if k != "name"}} for d in devices]
        spec = {"driver": self._driver_name, "nodeName": self._node_name, "pool": pool} | content | {"devices": devices}
        return {
            "apiVersion": version,
            "kind": "ResourceSlice",
            "spec": {key: value for key, value in spec.items() if value},
        }


def _keeping_times(device: Object, taints_before: list[Object]) -> Object:
    """The server stamps a new taint, and tolerationSeconds count from that."""

    def stamped(taint: Object) -> Object:
        return next((old for old in taints_before if old | {"timeAdded": None} == taint | {"timeAdded": None}), taint)

    return device | {"taints": list(map(stamped, device["taints"]))} if "taints" in device else device


def _gist(resource_slice: Object) -> object:
    metadata = resource_slice["metadata"]
    spec = {key: value for key, value in resource_slice["spec"].items() if value}
    notes = [(metadata.get("annotations") or {}).get(name) for name in (GPUS_ANNOTATION, NODE_ANNOTATION)]
    return spec, is_labelled_ours(resource_slice), metadata.get("ownerReferences"), notes
