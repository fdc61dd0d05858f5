"""Reads the checkpoint of the kubelet's device manager: what each device plugin offers, and which pods have what.

The kubelet writes it for each list of devices and each allocation. It writes nothing when a pod or a plugin ends.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

_CHECKPOINT = "kubelet_internal_checkpoint"
# A plugin that shares a GPU adds a suffix. GKE's names a GPU by its minor.
NVIDIA_ID = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|^nvidia[0-9]+(?![^/])")


@dataclass(frozen=True)
class PodDevices:
    pod_uid: str
    resource: str
    ids: frozenset[str]


@dataclass(frozen=True)
class DeviceManagerState:
    # By resource, the IDs of its healthy devices. A resource stays until five minutes after its plugin has gone.
    registered: Mapping[str, frozenset[str]] = field(default_factory=dict)
    # It may include pods that have ended.
    allocated: tuple[PodDevices, ...] = ()


def are_nvidia_ids(ids: Iterable[str]) -> bool:
    return any(map(NVIDIA_ID.search, ids))


def read_device_manager(device_plugins: Path) -> DeviceManagerState:
    """Empty if there is no file, or none that is understood: the kubelet then knows of no allocation either.

    Raises an OSError if the file is there and we cannot read it.
    """
    try:
        with open(f"{device_plugins}/{_CHECKPOINT}", "rb", buffering=0) as file:
            return _parse(file.read())
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return DeviceManagerState()


@functools.lru_cache(maxsize=1)
def _parse(content: bytes) -> DeviceManagerState:
    data = json.loads(content)["Data"]
    registered = {name: frozenset(map(str, ids or ())) for name, ids in (data["RegisteredDevices"] or {}).items()}
    allocated = (
        PodDevices(
            str(entry["PodUID"]),
            str(entry["ResourceName"]),
            frozenset(str(device) for of_a_numa_node in entry["DeviceIDs"].values() for device in of_a_numa_node),
        )
        for entry in data["PodDeviceEntries"] or ()
    )
    return DeviceManagerState(registered, tuple(dict.fromkeys(allocated)))
