"""A config's `mpsConfig`, and which devices get MPS. The chart's config-policy.yaml has the same rules."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import msgspec

from draplugin.claims.model import AllocatedDevice
from draplugin.cluster.quantity import quantity
from draplugin.driver.prepare.config_fields import fields_of, not_allowed, shown
from draplugin.errors import Problem

_WHERE = "sharing.mpsConfig."
_THREADS, _MEMORY = "defaultActiveThreadPercentage", "defaultPinnedDeviceMemoryLimit"
_PER_DEVICE, _MULTI_USER = "defaultPerDevicePinnedMemoryLimit", "multiUser"
_QUANTITY = re.compile(r"[0-9]{1,16}(\.[0-9]{1,16})?([KMGTP]i|[kMGTP]|[eE][0-9]{1,2})?")
_DEVICE = re.compile(r"[0-9]{1,3}|(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MIB = 1 << 20
_MOST_BYTES = 1 << 40


@dataclass(frozen=True)
class MpsSettings:
    """The operator's choices for a node."""

    enabled: bool = False
    # Whether each share of memory gets MPS, even if its claim asks for none.
    enforce_shares: bool = False
    # As the host has it.
    shm_dir: Path = Path()


@dataclass(frozen=True)
class MpsConfig:
    # In each of these, 0 is no limit.
    thread_percentage: int = 0
    memory_mib: int = 0
    # By UUID, or by place among the sorted UUIDs.
    memory_mib_by_device: dict[str, int] = field(default_factory=dict)
    multi_user: bool = False

    def encode(self) -> str:
        return msgspec.json.encode(self, order="sorted").decode()

    @classmethod
    def of(cls, allocated: AllocatedDevice) -> Self:
        return msgspec.json.decode(allocated.mps, type=cls)

    def memory_limits(self, uuids: Sequence[str]) -> list[int]:
        limits = dict.fromkeys(uuids, self.memory_mib)
        for key, limit in self.memory_mib_by_device.items():
            uuid = uuids[int(key)] if key.isdecimal() and int(key) < len(uuids) else key
            if uuid not in limits:
                raise Problem(
                    f"the config field {_WHERE}{_PER_DEVICE} names {key}, but the config applies to "
                    f"{', '.join(f'{index} ({uuid})' for index, uuid in enumerate(uuids))}"
                )
            limits[uuid] = limit
        return list(limits.values())


def parse_mps_config(value: object) -> MpsConfig:
    fields = fields_of(value, _WHERE, (_THREADS, _MEMORY, _PER_DEVICE, _MULTI_USER))
    if type(threads := fields.get(_THREADS, 0)) is not int or not 0 <= threads <= 100:
        raise not_allowed(_WHERE + _THREADS, threads, "a whole number from 0 to 100")
    if not isinstance(multi_user := fields.get(_MULTI_USER, False), bool):
        raise not_allowed(_WHERE + _MULTI_USER, multi_user, "true, false")
    if not isinstance(per_device := fields.get(_PER_DEVICE, {}), dict):
        raise not_allowed(_WHERE + _PER_DEVICE, per_device, "an object with a quantity for each index or UUID")
    for key in (key for key in per_device if not _DEVICE.fullmatch(key)):
        raise Problem(f"the config field {_WHERE}{_PER_DEVICE} has the key {shown(key)}; allowed: an index or a UUID")
    return MpsConfig(
        threads,
        _mib(_MEMORY, fields[_MEMORY]) if _MEMORY in fields else 0,
        {key: _mib(f"{_PER_DEVICE}.{key}", limit) for key, limit in per_device.items()},
        multi_user,
    )


def _mib(name: str, value: object) -> int:
    text = str(value) if type(value) in (str, int) else ""
    if not (_QUANTITY.fullmatch(text) and _MIB <= quantity(text) < _MOST_BYTES):
        raise not_allowed(_WHERE + name, value, "a quantity such as 10Gi, at least 1Mi and under 1Ti")
    return quantity(text) // _MIB


def _without_mps(devices: tuple[AllocatedDevice, ...]) -> list[AllocatedDevice]:
    return [replace(device, mps="") for device in devices]


def under_settings(
    allocated_devices: tuple[AllocatedDevice, ...], earlier: tuple[AllocatedDevice, ...], settings: MpsSettings
) -> tuple[AllocatedDevice, ...]:
    """A claim that was prepared `earlier` keeps what it has, whatever the settings have become."""
    if earlier and _without_mps(allocated_devices) == _without_mps(earlier):
        return earlier
    if not settings.enabled and any(each.mps for each in allocated_devices):
        raise Problem("sharing.strategy MPS is off on this node: set the chart value mps.enabled, or use TimeSlicing")
    if not (settings.enabled and settings.enforce_shares):
        return allocated_devices
    return tuple(
        replace(each, mps=each.mps or MpsConfig().encode()) if each.memory and not each.admin_access else each
        for each in allocated_devices
    )
