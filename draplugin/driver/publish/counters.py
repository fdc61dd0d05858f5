"""The counters of a partitioned GPU. It and its possible instances draw on one set, so overlapping ones conflict."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from draplugin.driver.devices import Device

_MEMORY_SLICE = "memory-slice-"

Amounts = dict[str, int]


@dataclass(frozen=True)
class GpuCounters:
    totals: Amounts
    # By name, for the whole GPU and each instance that we could make.
    needs: dict[str, Amounts]

    def only(self, names: Sequence[str]) -> "GpuCounters":
        def kept(amounts: Amounts) -> Amounts:
            return {name: amounts[name] for name in names if name in amounts}

        return GpuCounters(kept(self.totals), {device: kept(amounts) for device, amounts in self.needs.items()})


def counters_of(devices: Sequence[Device]) -> GpuCounters:
    """For the devices of one GPU. What static MIG instances take is left out, and so is a device that cannot fit."""
    gpu, left = devices[0].usable.gpu, largest_capacities(devices[0])
    for profile in gpu.mig_profiles:
        count = sum(instance.profile == profile.id for instance in gpu.mig.instances)
        left = {name: max(0, rest - count * profile.capacities[name]) for name, rest in left.items()}
    totals = _amounts(left, range(max(start + each.size for each in gpu.mig_profiles for start in each.starts)))
    needs = {
        device.name: _amounts(device.profile.capacities, device.memory_slices) if device.profile else totals
        for device in devices
        if not device.static
    }
    fitting = {name: its for name, its in needs.items() if all(count <= totals[key] for key, count in its.items())}
    return GpuCounters(totals, fitting)


def largest_capacities(device: Device) -> Amounts:
    profiles = device.usable.gpu.mig_profiles
    return {name: max(profile.capacities[name] for profile in profiles) for name in profiles[0].capacities}


def essential(counters: GpuCounters, devices: Sequence[Device]) -> GpuCounters:
    """The same limits in fewer counters. Most follow from the rule that no two devices have one memory slice."""
    instances = sorted((d for d in devices if d.profile and d.name in counters.needs), key=lambda d: d.start)
    kept = [
        name
        for name, total in counters.totals.items()
        if name.startswith(_MEMORY_SLICE) or _most_in_use(counters, name, instances) > total
    ]
    for name in reversed(kept.copy()):
        if any(other != name and _runs_out_no_sooner(counters, name, other) for other in kept):
            kept.remove(name)
    return counters.only(kept)


def _most_in_use(counters: GpuCounters, name: str, instances: Sequence[Device]) -> int:
    """The most of this counter that instances can take without overlapping. They must be sorted by start."""
    by_end: dict[int, int] = {}
    for device in instances:
        before = max((taken for end, taken in by_end.items() if end <= device.start), default=0)
        end = device.memory_slices.stop
        by_end[end] = max(by_end.get(end, 0), before + counters.needs[device.name][name])
    return max(by_end.values(), default=0)


def _runs_out_no_sooner(counters: GpuCounters, name: str, other: str) -> bool:
    """Whether no device takes a larger part of this counter than of the other."""
    totals = counters.totals
    return all(its.get(name, 0) * totals[other] <= its.get(other, 0) * totals[name] for its in counters.needs.values())


def _amounts(capacities: Amounts, memory_slices: range) -> Amounts:
    named = {_kebab_case(name): count for name, count in capacities.items()}
    return named | {f"{_MEMORY_SLICE}{index}": 1 for index in memory_slices}


@cache
def _kebab_case(name: str) -> str:
    return re.sub("[A-Z]", r"-\g<0>", name).lower()
