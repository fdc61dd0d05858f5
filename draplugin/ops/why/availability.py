"""Which devices a request could have, and what keeps each from it. In doubt, a device counts as free."""

from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal

from draplugin.cluster.quantity import quantity
from draplugin.cluster.tolerations import blocking
from draplugin.cluster.types import CounterSet, JsonObject, SliceDevice
from draplugin.health.model import Health
from draplugin.ops.view.devices import Device, Holder, current
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.answers import Code
from draplugin.ops.why.cel import Subject, matches
from draplugin.ops.why.requests import DeviceRequest, expressions

# What GPUs of one model have in common.
_OF_THE_MODEL = ("productName", "brand", "architecture", "cudaComputeCapability", "driverVersion", "cudaDriverVersion")


@dataclass(frozen=True)
class Candidate:
    device: Device
    # False if a selector could not be evaluated for it.
    surely_matches: bool
    # None if it is free.
    obstacle: Code | None
    # Who has it, or the parts of the hardware that it needs.
    holders: tuple[Holder, ...]


class Availability:
    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot
        # The pods of one Job ask the same thing a thousand times.
        self._known: dict[str, dict[str | None, list[Candidate]]] = {}

    def candidates(self, request: DeviceRequest) -> dict[str | None, list[Candidate]]:
        """By node; under None, those that belong to no one node."""
        if (key := repr(replace(request, count=0))) not in self._known:
            selectors = expressions(self._snapshot.device_class[request.device_class]["spec"]) + request.selectors
            found = self._known[key] = {}
            for device in self._snapshot.devices.values():
                if device.published or device.note:
                    subject = Subject(device.driver, device.published or self._guess(device), not device.published)
                    if False not in (truths := {matches(selector, subject) for selector in selectors}):
                        found.setdefault(device.node, []).append(self._candidate(device, request, None not in truths))
        return self._known[key]

    def _guess(self, withdrawn: Device) -> SliceDevice:
        """Its attributes left the slice with it. Those on which the node's other GPUs agree are likely its own."""
        others = [d.published for d in self._pools[withdrawn.driver, withdrawn.pool] if d.published and not d.parent]

        def agreed(tables: list[dict[str, JsonObject]], names: tuple[str, ...]) -> JsonObject:
            values = {name: [table.get(name) for table in tables] for name in names}
            return {name: each[0] for name, each in values.items() if each and each.count(each[0]) == len(each)}

        own = {"type": {"string": "mig" if withdrawn.parent else "gpu"}}
        if uuid := withdrawn.note.get("uuid"):
            own["uuid"] = {"string": uuid}
        attributes = agreed([other.get("attributes") or {} for other in others], _OF_THE_MODEL)
        capacity = {} if withdrawn.parent else agreed([other.get("capacity") or {} for other in others], ("memory",))
        return {"attributes": attributes | own, "capacity": capacity}

    def _candidate(self, device: Device, request: DeviceRequest, surely_matches: bool) -> Candidate:
        holders = () if request.admin_access else self._in_the_way(device, request)
        obstacle = Code.NO_FREE_DEVICE if holders else None
        if not device.published or blocking(device.taints, request.tolerations):
            if device.health == Health.UNHEALTHY:
                obstacle = Code.GPU_UNHEALTHY
            else:
                obstacle = Code.DEVICE_TAINTED if device.cordon is None else Code.GPU_CORDONED
        return Candidate(device, surely_matches, obstacle, holders)

    def _in_the_way(self, device: Device, request: DeviceRequest) -> tuple[Holder, ...]:
        if holders := _users(device):
            shareable = (device.published or {}).get("allowMultipleAllocations")
            return () if shareable and _has_room(device, holders, request) else holders
        # A GPU and its MIG devices draw on the same counters.
        pool = (device.driver, device.pool)
        short = {key for key, amount in _draws(device).items() if amount > self._counters_left[pool].get(key, amount)}
        return tuple(h for other in self._in_use[pool] if short & _draws(other).keys() for h in _users(other))

    @cached_property
    def _pools(self) -> dict[tuple[str, str], list[Device]]:
        pools = defaultdict(list)
        for device in self._snapshot.devices.values():
            pools[device.driver, device.pool].append(device)
        return pools

    @cached_property
    def _in_use(self) -> dict[tuple[str, str], list[Device]]:
        return {pool: list(filter(_users, devices)) for pool, devices in self._pools.items()}

    @cached_property
    def _counters_left(self) -> dict[tuple[str, str], dict[tuple[str, str], Fraction]]:
        pools = {}
        for pool, slices in current(self._snapshot.slices).items():
            left = _amounts([each for found in slices for each in found["spec"].get("sharedCounters") or []], "name")
            for device in self._in_use.get(pool, []):
                left |= {key: left[key] - amount for key, amount in _draws(device).items() if key in left}
            pools[pool] = left
        return pools


def _users(device: Device) -> tuple[Holder, ...]:
    return tuple(holder for holder in device.holders if not holder.is_admin)


def _draws(device: Device) -> dict[tuple[str, str], Fraction]:
    return _amounts((device.published or {}).get("consumesCounters") or [], "counterSet")


def _amounts(
    counter_sets: list[CounterSet], naming_field: Literal["name", "counterSet"]
) -> dict[tuple[str, str], Fraction]:
    return {
        (each[naming_field], name): quantity(counter["value"])
        for each in counter_sets
        for name, counter in (each.get("counters") or {}).items()
    }


def _has_room(device: Device, holders: tuple[Holder, ...], request: DeviceRequest) -> bool:
    for name, capacity in ((device.published or {}).get("capacity") or {}).items():
        used = sum(quantity((holder.result.get("consumedCapacity") or {}).get(name, "0")) for holder in holders)
        needed = request.capacity.get(name) or (capacity.get("requestPolicy") or {}).get("default") or capacity["value"]
        if used + quantity(needed) > quantity(capacity["value"]):
            return False
    return True
