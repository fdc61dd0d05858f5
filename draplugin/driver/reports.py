"""What the driver writes and the commands read. The two may be of different versions, so fields may only be added."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypedDict, TypeVar, cast, get_type_hints

import msgspec

from draplugin.health.model import Health
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir

# On the probe port, for those who may list our pods.
USAGE_PATH = "/usage"


class PluginPod(TypedDict):
    """A pod that has a GPU, or one of its MIG instances, from a device plugin."""

    # Both are empty if the pod has been force-deleted.
    namespace: str
    name: str
    uid: str
    device: str


class GpuNote(TypedDict, total=False):
    """An entry of GPUS_ANNOTATION, under the GPU's name. GPUs that have left the slice have one too."""

    uuid: str
    health: str
    reason: str
    # The verdict's, such as xid-48, if it has one.
    code: str
    cordon: str | None
    notOffered: str
    # Its devices that are in no slice at present, each with its MIG profile if it has one.
    withdrawn: dict[str, str | None]
    # A GPU that has left its slice has no attribute to tell it.
    product: str
    # Since when it has had this health, and its cordon.
    since: str
    cordonSince: str
    pluginPods: list[PluginPod]


class NodeNote(TypedDict, total=False):
    """NODE_ANNOTATION."""

    # Why some GPU is left out.
    troubles: list[str]
    cdiHook: str | None
    whyNoCdiHook: str
    nodeGroup: str
    mpsTroubles: list[str]
    # As NodeSnapshot.unusable.
    unusable: list[str]
    # How many GPUs are excluded or passed through, at most.
    passedOver: int


_Note = TypeVar("_Note", GpuNote, NodeNote)
_fields_of: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def read_note(decoded: Any, kind: type[_Note]) -> _Note:
    """Anyone who may edit a slice can put anything there, so a field of the wrong type is left out."""
    note, fields = {}, _fields_of(kind)
    for name in fields.keys() & decoded.keys() if isinstance(decoded, dict) else ():
        with suppress(msgspec.ValidationError):
            note[name] = msgspec.convert(decoded[name], fields[name])
    return cast(_Note, note)


@dataclass(frozen=True)
class GpuRow:
    name: str
    uuid: str
    index: int | None
    pci_bus_id: str | None
    product: str | None
    health: str
    reason: str
    cordon: str | None
    serial: str | None = None
    # The verdict's, such as xid-48.
    code: str = ""


@dataclass(frozen=True)
class Report:
    """report.json on the node, which `gpu list` and `status --local` print."""

    mode: str
    why: str
    # The serial of the latest Overrides that are in effect.
    obeyed: int
    gpus: tuple[GpuRow, ...]


def report_file(folder: SafeDir) -> ChecksummedFile:
    return ChecksummedFile(folder, "report.json", has_spare=True)


def read_report(folder: SafeDir) -> Report | None:
    try:
        return msgspec.convert(report_file(folder).read(), Report)
    except msgspec.ValidationError:
        return None


@dataclass(frozen=True)
class HolderUsage:
    # Empty for a device plugin's pod.
    claim_uid: str
    device: str
    # "exclusive", "share", "mps", "admin" or "plugin".
    access: str
    held_seconds: int
    # How long the GPU has been seen to do no work while this claim had it. None if that cannot be said.
    idle_seconds: int | None = None
    # Whether it may have been idle before that too, when nobody was watching.
    idle_is_lower_bound: bool = False
    # For a device plugin's pod.
    pod_uid: str = ""


@dataclass(frozen=True)
class DeviceUsage:
    """A GPU or a MIG instance. A figure is None if it is not available, and `note` may say why."""

    name: str
    # The GPU's, also for a MIG instance.
    uuid: str
    # For a MIG instance, the name of its GPU.
    parent: str | None = None
    # And NVML's ID for its GPU instance.
    gpu_instance: int | None = None
    product: str | None = None
    health: str = Health.UNKNOWN
    # In percent.
    utilization: int | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_watts: float | None = None
    temperature_celsius: int | None = None
    note: str = ""
    holders: tuple[HolderUsage, ...] = ()


@dataclass(frozen=True)
class NodeUsage:
    """The page at USAGE_PATH. It names no pod, claim or namespace: `top` looks those up with its user's rights."""

    devices: tuple[DeviceUsage, ...] = ()
    # Why there are no devices.
    why_none: str = ""
