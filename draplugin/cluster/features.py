"""Finds out which optional fields of a ResourceSlice the API server keeps.

With a feature gate off, a write succeeds and the field is silently dropped. So each field is tried in a dry run, the
first time that it is needed.
"""

import logging
import math
import re
import time
from collections.abc import Callable, Mapping
from enum import StrEnum
from http import HTTPStatus
from typing import Any

from draplugin.cluster.api import ApiError
from draplugin.cluster.types import SliceSpec
from draplugin.logs import ChangeLogger

log = logging.getLogger(__name__)

_REMEMBER_SECONDS = 600
# An upgrade of the control plane can make the slices that are there harmful.
_REMEMBER_VERSION_SECONDS = 50
Version = tuple[int, ...]


class Feature(StrEnum):
    TAINTS = "DRADeviceTaints"
    COUNTERS = "DRAPartitionableDevices"
    SHARES = "DRAConsumableCapacity"
    # From 1.35 a taint can be for information only.
    TAINT_EFFECT_NONE = "the taint effect None"
    # Up to 1.34 counters must be in the slice of their devices, and from 1.35 they must not.
    COUNTERS_BESIDE_DEVICES = "counters beside devices"
    # No dry run shows these two, so they go by the server's version.
    TOLERATIONS = "an eviction controller that is told of tolerations"
    SAFE_COUNTERS = "a scheduler that counters cannot crash"


_COUNTERS: SliceSpec = {"sharedCounters": [{"name": "probe", "counters": {"probe": {"value": "1"}}}]}
_SAMPLES: dict[Feature, SliceSpec] = {
    Feature.TAINTS: {"devices": [{"name": "probe", "taints": [{"key": "probe", "effect": "NoSchedule"}]}]},
    Feature.TAINT_EFFECT_NONE: {"devices": [{"name": "probe", "taints": [{"key": "probe", "effect": "None"}]}]},
    Feature.COUNTERS: _COUNTERS,
    Feature.SHARES: {"devices": [{"name": "probe", "allowMultipleAllocations": True}]},
    Feature.COUNTERS_BESIDE_DEVICES: _COUNTERS | {"devices": [{"name": "probe"}]},
}


def optional_fields(spec: SliceSpec) -> set[tuple[str, str]]:
    """Pairs of a device's name and a field that it has. The name is empty for a field of the slice itself."""
    holders: list[Mapping[str, Any]] = [
        spec,
        *(device | (device.get("basic") or {}) for device in spec.get("devices") or []),
    ]
    fields = ("taints", "sharedCounters", "consumesCounters", "allowMultipleAllocations")
    return {(holder.get("name", ""), field) for holder in holders for field in fields if holder.get(field)}


class Features:
    def __init__(self, dry_run: Callable[[SliceSpec], SliceSpec], read_version: Callable[[], Version]) -> None:
        self._dry_run = dry_run
        self._read_version = read_version
        self._version: tuple[Version, float] = ((), -math.inf)
        self._known: dict[Feature, tuple[bool, float]] = {}
        self._refusal = ChangeLogger(log)

    def server_version(self) -> Version:
        if time.monotonic() > self._version[1]:
            self._version = (self._read_version(), time.monotonic() + _REMEMBER_VERSION_SECONDS)
        return self._version[0]

    def has(self, feature: Feature) -> bool:
        if feature == Feature.SAFE_COUNTERS:
            return not crashes_on_counters(self.server_version())
        if feature == Feature.TOLERATIONS:
            return self.server_version() >= (1, 35)  # kubernetes#134479
        if feature not in self._known or time.monotonic() > self._known[feature][1]:
            self._known[feature] = (self._try(_SAMPLES[feature]), time.monotonic() + _REMEMBER_SECONDS)
        return self._known[feature][0]

    def forget(self) -> None:
        self._known.clear()

    def _try(self, spec: SliceSpec) -> bool:
        try:
            return optional_fields(self._dry_run(spec)) == optional_fields(spec)
        except ApiError as error:
            if error.status == HTTPStatus.BAD_REQUEST:
                # The server answers this if a webhook for slices has side effects.
                self._refusal.say(f"doing without taints, shares and dynamic MIG, since a dry run fails: {error}")
            elif error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            return False


def version(text: str) -> Version:
    """(1, 34, 3) from v1.34.3-eks-1 or containerd://1.34.3; empty if there is none."""
    found = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def crashes_on_counters(scheduler: Version) -> bool:
    """Whether one claim with allocationMode All, for a device that consumes counters, keeps it down."""
    return (1, 35) <= scheduler < (1, 35, 6) or (1, 36) <= scheduler < (1, 36, 2)


COUNTERS_CRASH = "this scheduler can crash on partitioned GPUs (kubernetes#138885), which 1.35.6 and 1.36.2 have mended"
