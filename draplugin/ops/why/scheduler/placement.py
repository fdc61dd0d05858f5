"""Tries a pod's requests on a node: as things are, once the holders have gone, and once every fault is mended."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from draplugin.cluster.claims import results_of
from draplugin.cluster.selectors import selects_node
from draplugin.cluster.types import Node, ResourceClaim
from draplugin.ops.text import group_by
from draplugin.ops.view.devices import Holder
from draplugin.ops.view.objects import has_allocatable
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.availability import Availability, Candidate
from draplugin.ops.why.requests import DeviceRequest
from draplugin.ops.why.scheduler.allocator import Aborted, Option, Pick, Undecided, allocate, allocate_for_sure
from draplugin.ops.why.scheduler.inventory import Entry
from draplugin.ops.why.scheduler.usage import Booking, Usage

# Each can cost the search's whole budget, and one is as telling as a thousand.
_MOST_UNDECIDED_NODES = 5


class When(Enum):
    NOW = auto()
    WITHOUT_HOLDERS = auto()
    WITHOUT_HOLDERS_OR_FAULTS = auto()


@dataclass
class Outcome:
    """By node. A node that is in none of these cannot satisfy the requests."""

    allocations: dict[str, list[Pick]] = field(default_factory=dict)
    undecided: dict[str, str] = field(default_factory=dict)
    aborted: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    availability: Availability
    requests: list[list[DeviceRequest]]
    # The pod's claims that already have devices. They keep them, whoever else goes.
    own_claims: Sequence[ResourceClaim] = ()
    ignores_counters: bool = False

    @property
    def snapshot(self) -> ClusterSnapshot:
        return self.availability.snapshot

    @property
    def all_requests(self) -> list[DeviceRequest]:
        """Alternatives too."""
        return [request for choices in self.requests for request in choices]

    def on(self, nodes: Sequence[str], when: When, *, stop_at_first: bool = False) -> Outcome:
        outcome, usage = Outcome(), self.availability.usage if when == When.NOW else Usage(self._own_bookings)
        for node in nodes:
            try:
                if (picks := self._allocate(node, usage, when)) is not None:
                    outcome.allocations[node] = picks
            except Undecided as doubt:
                outcome.undecided[node] = str(doubt)
            except Aborted as error:
                outcome.aborted[node] = str(error)
            if (stop_at_first and outcome.allocations) or len(outcome.undecided) >= _MOST_UNDECIDED_NODES:
                break
        return outcome

    def could_fit(self, nodes: Sequence[str]) -> bool:
        """In doubt, it could."""
        # With allocationMode All, a held or failed device can help: the scheduler then goes on to the next alternative.
        wants_all = any(request.count is None for request in self.all_requests)
        scenarios = list(When) if wants_all else [When.WITHOUT_HOLDERS_OR_FAULTS]
        outcomes = (self.on(nodes, when, stop_at_first=True) for when in scenarios)
        return any(outcome.allocations or outcome.undecided for outcome in outcomes)

    def candidates(self, request: DeviceRequest, node: str) -> list[Candidate]:
        by_node = self.availability.candidates(request)
        return by_node.get(node, []) + [remote for remote in by_node.get(None, []) if self._reaches(remote.entry, node)]

    def _reaches(self, entry: Entry, node: str) -> bool:
        """For a device that belongs to no one node."""
        found = self.snapshot.node.get(node)
        return not (entry.node_selector and found) or selects_node(entry.node_selector, found)

    def without_fewest_holders(self, node: str, picks: list[Pick]) -> tuple[list[Pick], list[Holder]]:
        """Improves on an allocation from `on`: it lets each claim stay that can, and the largest ones first."""
        requests, version = self._options(node, When.WITHOUT_HOLDERS), self.snapshot.server_version
        staying, leaving, in_doubt = self._own_bookings, [], []
        for holdings in self._other_claims_near(requests):
            with_it = [*staying, *(booking for _, booking in holdings)]
            try:
                other = _unless_overlapping(allocate(requests, Usage(with_it), version))
            except (Undecided, Aborted):
                in_doubt += [holder for holder, _ in holdings]
                continue
            if other:
                picks, staying = other, with_it
            else:
                leaving += [holder for holder, _ in holdings]
        # These keep a device out of its slice.
        sharers = (holder for pick in picks if not pick.candidate.device.published for holder in pick.candidate.holders)
        near = self.holders_near(picks)
        in_the_way = (*(holder for holder in leaving if id(holder) in near), *sharers, *in_doubt)
        return picks, list({id(holder): holder for holder in in_the_way}.values())

    def holders_near(self, picks: list[Pick]) -> set[int]:
        """The `id` of each that has one of these devices, or draws on the same counters."""
        return {id(holder) for pick in picks for holder, _ in self.availability.holdings_near(pick.candidate.booking)}

    def _allocate(self, node: str, usage: Usage, when: When) -> list[Pick] | None:
        requests, version = self._options(node, when), self.snapshot.server_version
        if when == When.NOW:
            # The scheduler has given its own answer to this, so there is nothing to foretell.
            return allocate(requests, usage, version)
        picks = allocate_for_sure(requests, usage, version)
        return _unless_overlapping(picks) if when == When.WITHOUT_HOLDERS else picks

    def _other_claims_near(self, requests: list[list[Option]]) -> list[list[tuple[Holder, Booking]]]:
        """What each of them holds that bears on these requests. The claim with the most devices comes first."""
        bookings = (each.booking for options in requests for option in options for each in option.candidates)
        near = {id(each): each for booking in bookings for each in self.availability.holdings_near(booking)}
        others = (holding for holding in near.values() if holding[0].claim not in self.own_claims)
        largest_first = sorted(others, key=lambda holding: -_size(holding[0]))
        return list(group_by(largest_first, lambda holding: id(holding[0].claim)).values())

    @cached_property
    def _own_bookings(self) -> list[Booking]:
        holdings = self.availability.holdings if self.own_claims else ()
        return [booking for holder, booking in holdings if holder.claim in self.own_claims]

    def _options(self, node: str, when: When) -> list[list[Option]]:
        # On a node whose device plugin serves an extended resource, the scheduler asks for no device in its place.
        found = self.snapshot.node.get(node, Node())
        needed = (choices for choices in self.requests if not has_allocatable(found, choices[0].resource))
        return [[self._option(request, node, when) for request in choices] for choices in needed]

    def _option(self, request: DeviceRequest, node: str, when: When) -> Option:
        found = self.candidates(request, node)
        if self.ignores_counters:
            found = [replace(each, booking=replace(each.booking, counters={})) for each in found]
        if when == When.WITHOUT_HOLDERS_OR_FAULTS:
            return Option(request, found)
        published = [each for each in found if each.device.published]
        if not all(each.surely_matches for each in published):
            raise Undecided(f"its selectors use CEL that is not evaluated here: {' && '.join(request.selectors)}")
        if request.count is None:
            return Option(request, [] if any(each.is_faulty for each in published) else published)
        # A device that is withdrawn for a share returns when that goes, unless the share is the pod's own.
        offered = found if when == When.WITHOUT_HOLDERS and not self.own_claims else published
        return Option(request, [each for each in offered if each.surely_matches and not each.is_faulty])


def _unless_overlapping(picks: list[Pick] | None) -> list[Pick] | None:
    """A withdrawn device with no counters to go by may overlap another part of the same GPU."""
    candidates = [pick.candidate for pick in picks or ()]
    for unsure in (found.device for found in candidates if not (found.device.published or found.booking.counters)):
        parts = {found.device.name for found in candidates if found.device.gpu_key == unsure.gpu_key}
        if len(parts) > 1:
            raise Undecided("the devices that it needs are withdrawn while shares of their GPUs are in use")
    return picks


def devices_held(holders: Iterable[Holder]) -> int:
    """All that their claims have, as a measure of what it costs to delete them."""
    return sum(map(_size, {id(holder.claim): holder for holder in holders}.values()))


def _size(holder: Holder) -> int:
    return len(results_of(holder.claim))
