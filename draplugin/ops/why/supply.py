"""Which devices a request could have, and what stands in the way of each. It errs towards "free"."""

from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from draplugin.cluster.api import Object
from draplugin.ops.devices import Device, Holder, current
from draplugin.ops.objects import blocking, quantity
from draplugin.ops.survey import Survey
from draplugin.ops.why.answers import Code
from draplugin.ops.why.cel import Subject, matches
from draplugin.ops.why.wants import Want, expressions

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


class Supply:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        # The pods of one Job ask the same thing a thousand times.
        self._known: dict[str, dict[str | None, list[Candidate]]] = {}

    def candidates(self, want: Want) -> dict[str | None, list[Candidate]]:
        """By node; under None, those that belong to no one node."""
        if (key := repr(replace(want, count=0))) not in self._known:
            selectors = expressions(self._survey.device_class[want.device_class]["spec"]) + want.selectors
            found = self._known[key] = {}
            for device in self._survey.devices.values():
                if device.published or device.note:
                    subject = Subject(device.driver, device.published or self._guess(device), not device.published)
                    if False not in (truths := {matches(selector, subject) for selector in selectors}):
                        found.setdefault(device.node, []).append(self._candidate(device, want, None not in truths))
        return self._known[key]

    def _guess(self, withdrawn: Device) -> Object:
        """Its attributes left the slice with it. Those on which the node's other GPUs agree are likely its own."""
        others = [d.published for d in self._pools[withdrawn.driver, withdrawn.pool] if d.published and not d.parent]

        def agreed(table: str, names: tuple[str, ...]) -> Object:
            values = {name: [(other.get(table) or {}).get(name) for other in others] for name in names}
            return {name: each[0] for name, each in values.items() if each and each.count(each[0]) == len(each)}

        own = {"type": {"string": "mig" if withdrawn.parent else "gpu"}}
        if uuid := withdrawn.note.get("uuid"):
            own["uuid"] = {"string": uuid}
        capacity = {} if withdrawn.parent else agreed("capacity", ("memory",))
        return {"attributes": agreed("attributes", _OF_THE_MODEL) | own, "capacity": capacity}

    def _candidate(self, device: Device, want: Want, surely_matches: bool) -> Candidate:
        holders = () if want.admin_access else self._in_the_way(device, want)
        obstacle = Code.NO_FREE_DEVICE if holders else None
        if not device.published or blocking(device.taints, want.tolerations):
            if device.health == "Unhealthy":
                obstacle = Code.GPU_UNHEALTHY
            else:
                obstacle = Code.DEVICE_TAINTED if device.cordon is None else Code.GPU_CORDONED
        return Candidate(device, surely_matches, obstacle, holders)

    def _in_the_way(self, device: Device, want: Want) -> tuple[Holder, ...]:
        if holders := _users(device):
            shareable = (device.published or {}).get("allowMultipleAllocations")
            return () if shareable and _has_room(device, holders, want) else holders
        # A GPU and its MIG devices draw on the same counters.
        pool = (device.driver, device.pool)
        short = {key for key, amount in _draws(device).items() if amount > self._counters_left[pool].get(key, amount)}
        return tuple(h for other in self._in_use[pool] if short & _draws(other).keys() for h in _users(other))

    @cached_property
    def _pools(self) -> dict[tuple[str, str], list[Device]]:
        pools = defaultdict(list)
        for device in self._survey.devices.values():
            pools[device.driver, device.pool].append(device)
        return pools

    @cached_property
    def _in_use(self) -> dict[tuple[str, str], list[Device]]:
        return {pool: list(filter(_users, devices)) for pool, devices in self._pools.items()}

    @cached_property
    def _counters_left(self) -> dict[tuple[str, str], dict[tuple[str, str], Fraction]]:
        pools = {}
        for pool, slices in current(self._survey.slices).items():
            left = _amounts([each for found in slices for each in found["spec"].get("sharedCounters") or []], "name")
            for device in self._in_use.get(pool, []):
                left |= {key: left[key] - amount for key, amount in _draws(device).items() if key in left}
            pools[pool] = left
        return pools


def _users(device: Device) -> tuple[Holder, ...]:
    return tuple(holder for holder in device.holders if not holder.is_admin)


def _draws(device: Device) -> dict[tuple[str, str], Fraction]:
    return _amounts((device.published or {}).get("consumesCounters") or [], "counterSet")


def _amounts(counter_sets: list[Object], naming_field: str) -> dict[tuple[str, str], Fraction]:
    return {
        (each[naming_field], name): quantity(counter["value"])
        for each in counter_sets
        for name, counter in (each.get("counters") or {}).items()
    }


def _has_room(device: Device, holders: tuple[Holder, ...], want: Want) -> bool:
    for name, capacity in ((device.published or {}).get("capacity") or {}).items():
        used = sum(quantity((holder.result.get("consumedCapacity") or {}).get(name, "0")) for holder in holders)
        needed = want.capacity.get(name) or (capacity.get("requestPolicy") or {}).get("default") or capacity["value"]
        if used + quantity(needed) > quantity(capacity["value"]):
            return False
    return True
