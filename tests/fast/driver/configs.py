"""Opaque configs, right and wrong. The driver and the chart's admission policy are both given all of them."""

from copy import deepcopy

UUID = "GPU-12345678-1234-1234-1234-123456789abc"
_HEAD = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}
_ANYTHING = (None, True, 0, 1.5, "", "x", [], {}, {"x": 1})
_QUANTITIES = (
    *("10Gi", "1.5Gi", "1Mi", "1048576", 1048576, 1048575, "1023Ki", "1M", "2M", "2G", "1e9", "1E9", "1023Gi", "1Ti"),
    *(
        "10gi",
        "10GB",
        "10 Gi",
        "10Gi ",
        "10Gi\n",
        "-1Gi",
        "+1Gi",
        "10m",
        "2000K",
        "2000k",
        "1e99",
        "1_000_000_0",
        "\uff11Gi",
    ),
)
_NEAR_MISSES = {
    "apiVersion": ("gpu.nvidia.com/v1alpha1", "resource.nvidia.com/v1beta1 "),
    "kind": ("GpuConfig", "MigDeviceConfig", "GPUConfig", "VfioDeviceConfig", "ComputeDomainChannelConfig"),
    "strategy": ("MPS", "TimeSlicing", "mps", "Timeslicing"),
    "interval": ("Default", "Short", "Medium", "long"),
    "defaultActiveThreadPercentage": (-1, 100, 101, "50", "50%"),
    "defaultPinnedDeviceMemoryLimit": _QUANTITIES,
    "defaultPerDevicePinnedMemoryLimit": tuple({key: "1Gi"} for key in (UUID, UUID.upper(), "gpu-0", "-1", "1", "1\n")),
    "0": ("1Ki", "1GB"),
}


def mps(kind="GpuConfig", **config):
    return _HEAD | {"kind": kind, "sharing": {"strategy": "MPS", "mpsConfig": config}}


def _variations(whole, path=()):
    """With each field in turn misspelt, left out or given another value."""
    part = whole
    for key in path:
        part = part[key]
    for key, value in part.items():
        others = {name: kept for name, kept in part.items() if name != key}
        values = (*_ANYTHING, *_NEAR_MISSES.get(key, ()))
        for changed in (others, others | {f"{key}s": value}, *(part | {key: other} for other in values)):
            target = copy = deepcopy(whole)
            for step in path:
                target = target[step]
            target.clear()
            target.update(changed)
            yield copy
        if isinstance(value, dict):
            yield from _variations(whole, (*path, key))


_RIGHT = (
    _HEAD | {"sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}},
    mps(
        defaultActiveThreadPercentage=50,
        defaultPinnedDeviceMemoryLimit="10Gi",
        defaultPerDevicePinnedMemoryLimit={"0": "5Gi"},
        multiUser=True,
    ),
)
CONFIGS = [
    *_RIGHT,
    *(each for right in _RIGHT for each in _variations(right)),
    {},
    _HEAD | {"kind": "MigDeviceConfig", "sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": None}},
    _HEAD | {"sharing": {"strategy": "TimeSlicing", "mpsConfig": None}},
]
