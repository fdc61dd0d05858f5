"""Keeps the scheduler of Kubernetes 1.34 working on slices with shared devices (kubernetes#133705).

For the n-th device of a request, that scheduler checks the capacity of the slice's n-th entry, whichever device it has
picked. If that entry is a full device, it finds nothing in the slice. If the slice is shorter, it crashes, and does so
again after each restart. So such a slice starts with entries that are never full, and that no claim is meant to get.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

from draplugin.cluster.features import Feature, Version
from draplugin.cluster.quantity import quantity
from draplugin.cluster.slices import PADDING, DesiredPool
from draplugin.cluster.types import JsonObject, SliceDevice, SliceSpec

# The limit for a slice in which any device has a taint.
DEVICES_PER_SLICE = 64
# A request for more shared devices than this may be refused while one of them is full.
LEAST_PADDING = 8
# No claim may have more.
_MOST_DEVICES_PER_REQUEST = 32
_BLANK = {"string": "", "version": "0.0.0", "int": -1}


def needs_padding(kubelet: Version) -> bool:
    """A kubelet is never newer than the control plane, so from 1.35 on it shows that the scheduler is mended."""
    return () < kubelet < (1, 35)


def padded(pool: DesiredPool, has: Callable[[Feature], bool]) -> DesiredPool:
    numbers = itertools.count()

    def with_padding(content: SliceSpec) -> SliceSpec:
        devices = content.get("devices") or []
        if not any(device.get("allowMultipleAllocations") for device in devices):
            return content
        count = min(max(LEAST_PADDING, _MOST_DEVICES_PER_REQUEST - len(devices)), DEVICES_PER_SLICE - len(devices))
        entry = _entry_like(devices)
        if has(Feature.TAINTS):  # For a DeviceClass that does not test the type.
            entry["taints"] = [{"key": f"draplugin/{PADDING}", "effect": "NoSchedule"}]
        padding: list[SliceDevice] = [{"name": f"{PADDING}-{next(numbers)}", **entry} for _ in range(count)]
        return content | {"devices": padding + devices}

    return replace(pool, contents=list(map(with_padding, pool.contents)))


def _entry_like(devices: list[SliceDevice]) -> SliceDevice:
    """It has room for whatever they have, and blank attributes, since a selector fails on one that is missing."""
    common = set.intersection(*(set(device["attributes"]) for device in devices))
    attributes = {
        name: {k: _BLANK[k] for k in typed} for name, typed in devices[0]["attributes"].items() if name in common
    }
    capacity: dict[str, JsonObject] = {}
    for device in devices:
        for name, offered in (device.get("capacity") or {}).items():
            largest = capacity.get(name, offered)
            if not name.startswith("memorySlice") and quantity(offered["value"]) >= quantity(largest["value"]):
                capacity[name] = {"value": offered["value"]}
    entry: SliceDevice = {"attributes": attributes | {"type": {"string": PADDING}}}
    return entry | {"capacity": capacity} if capacity else entry
