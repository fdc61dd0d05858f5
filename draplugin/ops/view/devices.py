"""Joins slices, our health annotation and claims into one entry for each device, of any driver."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import cast

from draplugin.cluster.claims import consumers_of, results_of
from draplugin.cluster.slices import devices_of
from draplugin.cluster.types import (
    AllocationResult,
    DeviceIdentity,
    JsonObject,
    ResourceClaim,
    ResourceSlice,
    SliceDevice,
    Taint,
)
from draplugin.driver.devices import gpu_of
from draplugin.driver.reports import GpuNote, read_note
from draplugin.health.model import Health
from draplugin.names import GPUS_ANNOTATION
from draplugin.ops.text import group_by
from draplugin.ops.view.objects import annotations_of, full_name

# Driver, pool and device.
Key = tuple[str, str, str]


@dataclass(frozen=True)
class Holder:
    claim: ResourceClaim
    result: AllocationResult

    @property
    def pods(self) -> list[str]:
        return [f"{self.claim['metadata']['namespace']}/{pod['name']}" for pod in consumers_of(self.claim)]

    @property
    def is_admin(self) -> bool:
        return bool(self.result.get("adminAccess"))

    def __str__(self) -> str:
        return ", ".join(self.pods) or f"claim {full_name(self.claim)}"


@dataclass(frozen=True)
class Device:
    driver: str
    pool: str
    name: str
    # None if it belongs to no one node, or if only a claim still tells of it.
    node: str | None = None
    # As in a v1 slice; None if it is in no slice.
    published: SliceDevice | None = None
    # From our annotation: its own, or else its GPU's.
    note: GpuNote = field(default_factory=lambda: GpuNote())
    # For a MIG device, the name of its GPU.
    parent: str | None = None
    holders: tuple[Holder, ...] = ()

    @property
    def key(self) -> Key:
        return self.driver, self.pool, self.name

    @property
    def users(self) -> list[Holder]:
        """The holders without admin access, which takes nothing from other claims."""
        return [holder for holder in self.holders if not holder.is_admin]

    @property
    def gpu(self) -> str:
        """The name of the GPU that it is, or is a part of."""
        return self.parent or self.name

    @property
    def gpu_key(self) -> Key:
        return self.driver, self.pool, self.gpu

    @property
    def health(self) -> Health:
        return next((health for health in Health if health == self.note.get("health")), Health.UNKNOWN)

    @property
    def reason(self) -> str:
        return self.note.get("reason", "")

    @property
    def not_offered(self) -> str:
        """Why a GPU, or a part of it, has no device on offer, other than for its health or a cordon."""
        return "" if self.parent else self.note.get("notOffered", "")

    @property
    def withdrawn(self) -> dict[str, str]:
        """The devices of its GPU that are in no slice, each with its MIG profile if it has one."""
        return {name: profile or "" for name, profile in self.note.get("withdrawn", {}).items()}

    @property
    def plugin_pods(self) -> list[str]:
        """Those that have this very device from a device plugin."""
        pods = (pod for pod in self.note.get("pluginPods", []) if pod["device"] == self.name)
        return [f"{pod['namespace']}/{pod['name']}" if pod["name"] else f"pod {pod['uid']}" for pod in pods]

    @property
    def note_for_instances(self) -> GpuNote:
        note = self.note.copy()
        note.pop("uuid", None)
        return note

    @property
    def cordon(self) -> str | None:
        return self.note.get("cordon")

    @property
    def taints(self) -> list[Taint]:
        """Without those that are only for information."""
        return [taint for taint in (self.published or {}).get("taints") or [] if taint.get("effect") != "None"]

    def attribute(self, name: str) -> str | None:
        attributes = (self.published or {}).get("attributes") or {}
        value = attributes.get(name) or attributes.get(f"{self.driver}/{name}") or {}
        return value.get("string")

    def __str__(self) -> str:
        return f"{self.name} on {self.node or self.pool}"


def key_of(result: DeviceIdentity) -> Key:
    return result["driver"], result["pool"], result["device"]


def current(slices: Iterable[ResourceSlice]) -> dict[tuple[str, str], list[ResourceSlice]]:
    """By driver and pool. Only a pool's highest generation counts."""
    pools = group_by(slices, lambda found: (found["spec"]["driver"], found["spec"]["pool"]["name"]))
    newest = {pool: max(map(_generation, members)) for pool, members in pools.items()}
    return {pool: [each for each in members if _generation(each) == newest[pool]] for pool, members in pools.items()}


def join_devices(slices: Iterable[ResourceSlice], claims: Iterable[ResourceClaim]) -> dict[Key, Device]:
    devices: dict[Key, Device] = {}
    for (driver, pool), members in current(slices).items():
        for found in members:
            for entry in devices_of(found):
                node = entry.get("nodeName") or found["spec"].get("nodeName")
                devices[driver, pool, entry["name"]] = Device(driver, pool, entry["name"], node, entry)
        for found in members:
            for name, note in _notes(found).items():
                withdrawn = Device(driver, pool, name, found["spec"].get("nodeName"))
                devices[driver, pool, name] = replace(devices.get((driver, pool, name), withdrawn), note=note)
    for claim in claims:
        for result in results_of(claim):
            device = devices.get(key := key_of(result)) or Device(*key)
            devices[key] = replace(device, holders=(*device.holders, Holder(claim, result)))
    by_uuid = {(d.driver, d.pool, str(d.note.get("uuid"))): d for d in devices.values() if gpu_of(d.name) == d.name}
    return {key: _with_parent(device, devices, by_uuid) for key, device in devices.items()}


def _with_parent(device: Device, by_name: dict[Key, Device], by_uuid: dict[Key, Device]) -> Device:
    if (name := gpu_of(device.name)) == device.name:
        return device
    # A device that has left the slice has no attributes, and only its name is left to go by.
    pool = (device.driver, device.pool)
    parent = by_uuid.get((*pool, device.attribute("parentUUID") or "")) or by_name.get((*pool, name))
    if parent is None:
        return replace(device, parent=name)
    inherited = parent.note_for_instances
    own = cast(GpuNote, {key: value for key, value in device.note.items() if value is not None})
    note = own | inherited if parent.health == Health.UNHEALTHY else inherited | own
    return replace(device, parent=parent.name, node=device.node or parent.node, note=note)


def _generation(found: ResourceSlice) -> int:
    return int(found["spec"]["pool"].get("generation", 0))


def annotation(found: ResourceSlice, name: str) -> JsonObject:
    """Anyone who may edit a slice can put anything there."""
    try:
        body = json.loads(annotations_of(found).get(name, "{}"))
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def _notes(found: ResourceSlice) -> dict[str, GpuNote]:
    notes = annotation(found, GPUS_ANNOTATION).items()
    return {name: read_note(note, GpuNote) for name, note in notes if isinstance(note, dict)}
