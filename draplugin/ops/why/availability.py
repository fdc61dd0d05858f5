"""Which devices a request could have, and what keeps each from it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from draplugin.cluster.tolerations import blocking
from draplugin.health.model import Health
from draplugin.names import NO_EXTENDED_RESOURCES
from draplugin.ops.text import group_by
from draplugin.ops.view.devices import Device, Holder, Key
from draplugin.ops.view.objects import expressions
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.cel import Failure, failure, matches
from draplugin.ops.why.requests import DeviceRequest
from draplugin.ops.why.scheduler.inventory import Entry, published_entries, withdrawn_entries
from draplugin.ops.why.scheduler.usage import Amount, Booking, Budget, Usage, amount, consumed

_BY_TAINT = {"unhealthy": Code.GPU_UNHEALTHY, "cordoned": Code.GPU_CORDONED}


@dataclass(frozen=True)
class Candidate:
    entry: Entry
    # False if a selector could not be evaluated for it.
    surely_matches: bool
    # None if it is free.
    obstacle: Code | None
    # Who has it, or the parts of the hardware that it needs.
    holders: tuple[Holder, ...]
    booking: Booking

    @property
    def device(self) -> Device:
        return self.entry.device

    @property
    def is_faulty(self) -> bool:
        return self.obstacle not in (None, Code.NO_FREE_DEVICE)


@dataclass(frozen=True)
class Selection:
    """What some selectors make of the cluster's devices."""

    # With whether each surely matches.
    chosen: list[tuple[Entry, bool]]
    failed: list[tuple[Entry, Failure]]

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self.chosen]


class Availability:
    """It keeps its results, since the pods of one Job ask the same thing a thousand times."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self.snapshot = snapshot
        # By all that bears on it, why a pod is not scheduled.
        self.known_causes: dict[str, list[Cause]] = {}
        self._selections: dict[tuple[str, ...], Selection] = {}
        self._candidates: dict[str, dict[str | None, list[Candidate]]] = {}

    @cached_property
    def entries(self) -> list[Entry]:
        published = list(published_entries(self.snapshot))
        return [*published, *withdrawn_entries(self.snapshot, published)]

    @cached_property
    def usage(self) -> Usage:
        return Usage(booking for _, booking in self.holdings)

    @cached_property
    def holdings(self) -> list[tuple[Holder, Booking]]:
        """Without admin access, which takes nothing from other claims."""
        return [(holder, _held(entry, holder)) for entry in self.entries for holder in entry.device.users]

    def holdings_near(self, booking: Booking) -> list[tuple[Holder, Booking]]:
        """Those of the same device, or of one that draws on the same counters."""
        near = (n for what in _uses(booking) for n in self._holdings_by_use.get(what, ()))
        return [self.holdings[n] for n in sorted(set(near))]

    def in_class(self, name: str) -> Selection:
        return self._select(expressions(self.snapshot.device_class[name]["spec"]))

    def selected(self, request: DeviceRequest) -> Selection:
        of_class = expressions(self.snapshot.device_class[request.device_class]["spec"])
        if request.on_any_kubelet:
            of_class = tuple(each for each in of_class if NO_EXTENDED_RESOURCES not in each)
        return self._select(of_class + request.selectors)

    def candidates(self, request: DeviceRequest) -> dict[str | None, list[Candidate]]:
        """By node, free ones first; under None, those that belong to no one node."""
        key = repr(replace(request, count=None, claim=-1, constraints=(), resource=""))
        if key not in self._candidates:
            found = (self._candidate(entry, request, is_sure) for entry, is_sure in self.selected(request).chosen)
            best_first = sorted(filter(None, found), key=_preference)
            self._candidates[key] = dict(group_by(best_first, lambda candidate: candidate.device.node))
        return self._candidates[key]

    def _select(self, selectors: tuple[str, ...]) -> Selection:
        """As in the scheduler, a selector sees only the devices that those before it have chosen."""
        if not selectors:
            return Selection([(entry, True) for entry in self.entries], [])
        if selectors not in self._selections:
            before, last = self._select(selectors[:-1]), selectors[-1]
            now = self._selections[selectors] = Selection([], before.failed.copy())
            for entry, is_sure in before.chosen:
                truth = matches(last, entry.subject)
                if truth is None and is_sure and (error := failure(last, entry.subject)):
                    now.failed.append((entry, error))
                elif truth is not False:
                    now.chosen.append((entry, is_sure and bool(truth)))
        return self._selections[selectors]

    def _candidate(self, entry: Entry, request: DeviceRequest, surely_matches: bool) -> Candidate | None:
        device = entry.device
        if (booking := _wanted(entry, request)) is None:
            if not entry.subject.is_partial or "capacity" in entry.subject.entry:
                return None
            booking, surely_matches = Booking(entry.key, is_admin=request.admin_access), False
        holders = () if self.usage.admits(booking) else tuple(holder for holder, _ in self.holdings_near(booking))
        obstacle = _fault(device, request) or (Code.NO_FREE_DEVICE if holders else None)
        if not device.published and obstacle == Code.DEVICE_TAINTED and not device.reason:
            # With dynamic MIG, our driver withdraws what overlaps a shared device for as long as that is in use.
            sharers = tuple(self._sharers.get(device.gpu_key, ()))
            obstacle, holders = (Code.NO_FREE_DEVICE, sharers) if sharers else (obstacle, holders)
        return Candidate(entry, surely_matches, obstacle, holders, booking)

    @cached_property
    def _holdings_by_use(self) -> dict[Key | Budget, list[int]]:
        index: dict[Key | Budget, list[int]] = defaultdict(list)
        for n, (_, booking) in enumerate(self.holdings):
            for what in _uses(booking):
                index[what].append(n)
        return index

    @cached_property
    def _sharers(self) -> dict[Key, list[Holder]]:
        """By GPU."""
        index: dict[Key, list[Holder]] = defaultdict(list)
        for device in self.snapshot.devices.values():
            index[device.gpu_key] += [holder for holder in device.users if holder.result.get("shareID")]
        return index


def _uses(booking: Booking) -> list[Key | Budget]:
    return [booking.device, *booking.counters]


def _preference(candidate: Candidate) -> tuple[bool, bool, bool, int]:
    is_withdrawn = not candidate.device.published
    return candidate.is_faulty, not candidate.surely_matches, is_withdrawn, len(candidate.holders)


def _fault(device: Device, request: DeviceRequest) -> Code | None:
    if device.published:
        keys = [taint["key"] for taint in blocking(device.taints, request.tolerations)]
        ours = (code for kind, code in _BY_TAINT.items() if f"{device.driver}/{kind}" in keys and device.note)
        return next(ours, Code.DEVICE_TAINTED) if keys else None
    if device.health == Health.UNHEALTHY:
        return Code.GPU_UNHEALTHY
    return Code.DEVICE_TAINTED if device.cordon is None else Code.GPU_CORDONED


def _wanted(entry: Entry, request: DeviceRequest) -> Booking | None:
    """None if the device lacks the capacity, even when it is free."""
    capacities = entry.subject.entry.get("capacity") or {}
    is_share = bool(entry.subject.entry.get("allowMultipleAllocations"))
    if not request.capacity.keys() <= capacities.keys():
        return None
    costs = {name: consumed(capacities[name], request.capacity.get(name)) for name in capacities}
    if None in costs.values():
        return None
    shares = _shares(entry, ((name, cost or 0) for name, cost in costs.items())) if is_share else {}
    return Booking(entry.key, is_share, request.admin_access, shares, entry.counters)


def _held(entry: Entry, holder: Holder) -> Booking:
    costs = ((name, amount(text)) for name, text in (holder.result.get("consumedCapacity") or {}).items())
    return Booking(entry.key, "shareID" in holder.result, False, _shares(entry, costs), entry.counters)


def _shares(entry: Entry, costs: Iterable[tuple[str, Amount]]) -> dict[Budget, Amount]:
    totals = entry.subject.entry.get("capacity") or {}
    return {Budget(entry.key, name, amount(totals[name]["value"])): cost for name, cost in costs if name in totals}
