"""Tries a pod's requests on a node: as things are, once the holders have gone, and once every fault is mended."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from draplugin.cluster.selectors import selects_node
from draplugin.cluster.types import ResourceClaim
from draplugin.ops.view.devices import Holder
from draplugin.ops.why.availability import Availability, Candidate
from draplugin.ops.why.requests import DeviceRequest
from draplugin.ops.why.scheduler.allocator import Aborted, Option, Pick, Undecided, allocate
from draplugin.ops.why.scheduler.inventory import Entry
from draplugin.ops.why.scheduler.usage import Usage

# Each costs the search's whole budget, and one is as telling as a thousand.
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

    def on(self, nodes: Sequence[str], when: When, *, stop_at_first: bool = False) -> Outcome:
        outcome, usage = Outcome(), self.availability.usage if when == When.NOW else self._own_usage
        for node in nodes:
            try:
                options = [[self._option(request, node, when) for request in choices] for choices in self.requests]
                picks = allocate(options, usage, self.availability.snapshot.server_version)
            except Undecided as doubt:
                outcome.undecided[node] = str(doubt)
            except Aborted as error:
                outcome.aborted[node] = str(error)
            else:
                outcome.allocations |= {} if picks is None else {node: picks}
            if (stop_at_first and outcome.allocations) or len(outcome.undecided) >= _MOST_UNDECIDED_NODES:
                break
        return outcome

    def could_fit(self, nodes: Sequence[str]) -> bool:
        """In doubt, it could."""
        outcome = self.on(nodes, When.WITHOUT_HOLDERS_OR_FAULTS, stop_at_first=True)
        return bool(outcome.allocations or outcome.undecided)

    def candidates(self, request: DeviceRequest, node: str) -> list[Candidate]:
        by_node = self.availability.candidates(request)
        return by_node.get(node, []) + [each for each in by_node.get(None, []) if self.reaches(each.entry, node)]

    def reaches(self, entry: Entry, node: str) -> bool:
        if entry.device.node:
            return entry.device.node == node
        found = self.availability.snapshot.node.get(node)
        return not (entry.node_selector and found) or selects_node(entry.node_selector, found)

    def holders_in_the_way(self, picks: list[Pick]) -> list[Holder]:
        """Just those that must go for the pod to have these devices."""
        near = {id(each): each for pick in picks for each in self.availability.holdings_near(pick.candidate.booking)}
        staying = [booking for holder, booking in near.values() if holder.claim in self.own_claims]
        leaving = [holder for pick in picks if not pick.candidate.device.published for holder in pick.candidate.holders]
        for holder, booking in near.values():
            if holder.claim not in self.own_claims:
                if _all_fit(picks, Usage([*staying, booking])):
                    staying.append(booking)
                else:
                    leaving.append(holder)
        return list({id(holder): holder for holder in leaving}.values())

    @cached_property
    def _own_usage(self) -> Usage:
        holdings = self.availability.holdings if self.own_claims else ()
        return Usage(booking for holder, booking in holdings if holder.claim in self.own_claims)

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
        # What a withdrawn device would overlap is not known for sure, so it counts only if it is all that is needed.
        is_alone = when == When.WITHOUT_HOLDERS and request.count == len(self.requests) == 1 and not self.own_claims
        return Option(request, [c for c in (found if is_alone else published) if c.surely_matches and not c.is_faulty])


def _all_fit(picks: list[Pick], usage: Usage) -> bool:
    for pick in picks:
        if not usage.admits(pick.candidate.booking):
            return False
        usage.add(pick.candidate.booking)
    return True
