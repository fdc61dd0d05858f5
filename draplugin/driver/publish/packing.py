"""Spreads partitioned GPUs over slices so that the scheduler fills one GPU before it starts on the next.

The scheduler takes the first device that fits. It keeps to the order within a slice, but before Kubernetes 1.36 it
visits the slices in any order. So devices that could serve the same request go into one slice, where the limits allow.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from draplugin.cluster.types import CounterSet, SliceDevice, SliceSpec
from draplugin.driver.devices import Device

# A slice's limits up to Kubernetes 1.34.
_DEVICES_BESIDE_COUNTERS = 128
_COUNTERS_BESIDE_DEVICES = 32
_CONSUMED_COUNTERS = 1024
# Its limits from 1.35.
_DEVICES = 64
_COUNTER_SETS = 8


@dataclass(frozen=True)
class PartitionedGpu:
    # Each device on offer, and how a slice describes it.
    devices: list[tuple[Device, SliceDevice]]
    counter_set: CounterSet
    has_instances: bool
    # What goes before all else in the order: whether it is Degraded, and its place among close GPUs.
    preference: tuple[bool, int] = (False, 0)


def with_counters_beside(gpus: Sequence[PartitionedGpu]) -> list[SliceSpec]:
    """Up to 1.34 a GPU's devices must be in the slice of its counters, so a slice has as many GPUs as fit."""
    groups: list[list[PartitionedGpu]] = []
    for gpu in gpus:
        if groups and _fit_in_one_slice([*groups[-1], gpu]):
            groups[-1].append(gpu)
        else:
            groups.append([gpu])
    return [
        {"sharedCounters": [gpu.counter_set for gpu in group], "devices": [each for _, each in _in_order(group)]}
        for group in groups
    ]


def with_counters_apart(gpus: Sequence[PartitionedGpu]) -> list[SliceSpec]:
    """From 1.35 counters have slices of their own, so a slice has all the devices of one or more profiles."""
    by_profile = defaultdict(list)
    for device, described in _in_order(gpus):
        by_profile[device.profile and device.profile.name].append(described)
    groups: list[list[SliceDevice]] = []
    for devices in by_profile.values():
        if groups and len(groups[-1]) + len(devices) <= _DEVICES:
            groups[-1] += devices
        else:
            groups += [devices[at : at + _DEVICES] for at in range(0, len(devices), _DEVICES)]
    sets = [gpu.counter_set for gpu in gpus]
    contents: list[SliceSpec] = [{"devices": devices} for devices in groups]
    return contents + [{"sharedCounters": sets[at : at + _COUNTER_SETS]} for at in range(0, len(sets), _COUNTER_SETS)]


def _fit_in_one_slice(gpus: Sequence[PartitionedGpu]) -> bool:
    consumed = (used for gpu in gpus for _, each in gpu.devices for used in each.get("consumesCounters", []))
    return (
        sum(len(gpu.devices) for gpu in gpus) <= _DEVICES_BESIDE_COUNTERS
        and sum(len(gpu.counter_set["counters"]) for gpu in gpus) <= _COUNTERS_BESIDE_DEVICES
        and sum(len(used["counters"]) for used in consumed) <= _CONSUMED_COUNTERS
    )


def _in_order(gpus: Sequence[PartitionedGpu]) -> list[tuple[Device, SliceDevice]]:
    """As the scheduler should try them: the smallest profile first, and on the GPUs that have instances already."""

    def rank(position: int, gpu: PartitionedGpu, device: Device) -> tuple[object, ...]:
        if (profile := device.profile) is None:
            # Whole GPUs lead, since 1.34 checks every capacity request against a slice's first device too. They are
            # taken from the other end, and so stay out of the instances' way.
            return (0, gpu.preference, -position)
        size = (profile.size, profile.compute_slices, profile.capacities["memory"], profile.name)
        # The last place first, since the 4g profile fits only at the start.
        return (1, size, gpu.preference[0], device.is_dynamic, position, -device.start)

    preferred = sorted(gpus, key=lambda gpu: not gpu.has_instances)
    ranked = [(rank(at, gpu, offer[0]), offer) for at, gpu in enumerate(preferred) for offer in gpu.devices]
    return [offer for _, offer in sorted(ranked, key=lambda pair: pair[0])]
