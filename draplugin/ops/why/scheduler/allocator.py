"""Searches one node for devices that satisfy all of a pod's requests together, by the scheduler's rules."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from draplugin.ops.why.availability import Candidate
from draplugin.ops.why.requests import Constraint, DeviceRequest
from draplugin.ops.why.scheduler.usage import Usage

MOST_DEVICES_PER_CLAIM = 32
# The scheduler's own search ends after ten seconds.
_MOST_STEPS = 20_000


class Undecided(Exception):
    """We cannot tell whether there is an allocation. The message says why."""


class Aborted(Exception):
    """The scheduler would give up on the pod, and not only on this node. The message says why."""


@dataclass(frozen=True)
class Option:
    """A request, or one of its alternatives, with the node's devices that it may be given."""

    request: DeviceRequest
    candidates: list[Candidate]

    @property
    def count(self) -> int:
        return len(self.candidates) if self.request.count is None else self.request.count


@dataclass(frozen=True)
class Pick:
    request: DeviceRequest
    candidate: Candidate


def allocate(requests: Sequence[Sequence[Option]], usage: Usage, version: tuple[int, ...]) -> list[Pick] | None:
    """None if there is no allocation. Earlier candidates are preferred, and `usage` is left as it was."""
    if any(option.request.count is None for options in requests for option in options[1:]):
        raise Undecided("for an alternative that asks for all devices, the scheduler mixes up whose selectors apply")
    least: Counter[int] = Counter()
    for options in requests:
        least[options[0].request.claim] += min(option.count for option in options)
    if (most := max(least.values(), default=0)) > MOST_DEVICES_PER_CLAIM:
        raise Aborted(f"one claim would have {most} devices, and may have at most {MOST_DEVICES_PER_CLAIM}")
    possible = [[each for option in options if (each := _narrowed(option, usage))] for options in requests]
    if not all(possible) or _are_too_few(possible):
        return None
    return Search(possible, usage, version).run()


def _narrowed(option: Option, usage: Usage) -> Option | None:
    free = [candidate for candidate in option.candidates if usage.admits(candidate.booking)]
    is_complete = option.request.count is not None or len(free) == len(option.candidates)
    return Option(option.request, free) if free and is_complete and option.count <= MOST_DEVICES_PER_CLAIM else None


def _are_too_few(requests: list[list[Option]]) -> bool:
    """This spares the search from trying each order of the same few devices."""

    def is_exclusive(option: Option) -> bool:
        return not (option.request.admin_access or any(each.booking.is_share for each in option.candidates))

    exclusive = [options for options in requests if all(map(is_exclusive, options))]
    devices = {each.booking.device for options in exclusive for option in options for each in option.candidates}
    return sum(min(option.count for option in options) for options in exclusive) > len(devices)


class Search:
    def __init__(self, requests: list[list[Option]], usage: Usage, version: tuple[int, ...]) -> None:
        self.picks: list[Pick] = []
        self._requests, self._usage = requests, usage
        self._steps = 0
        self._dead_ends: set[object] = set()
        # Before 1.36 one request can get several shares of one device.
        self._repeats_shares = version < (1, 36)
        # Before 1.35 distinctAttribute only keeps a device from being picked twice.
        self._distinct_is_by_device = () < version < (1, 35)
        # Before 1.35 each of a pod's shares of one device is charged that device's counters.
        self._charges_each_share = () < version < (1, 35)

    def run(self) -> list[Pick] | None:
        try:
            return self.picks.copy() if self._satisfy(0) else None
        finally:
            while self.picks:
                self._take_back()

    def _satisfy(self, index: int) -> bool:
        """That request and those after it."""
        if index == len(self._requests):
            return True
        if (state := (index, self._state())) in self._dead_ends:
            return False
        if any(self._pick(index, option, 0, option.count) for option in self._requests[index]):
            return True
        self._dead_ends.add(state)
        return False

    def _state(self) -> object:
        return frozenset(Counter(map(_effect, self.picks)).items())

    def _take_back(self) -> None:
        self._usage.remove(self.picks.pop().candidate.booking)

    def _pick(self, index: int, option: Option, start: int, needed: int) -> bool:
        if not needed:
            return self._satisfy(index + 1)
        may_repeat = self._repeats_shares and option.request.count is not None
        for at in self._positions_to_try(option, start, needed, may_repeat):
            candidate = option.candidates[at]
            if self._take(Pick(option.request, candidate)):
                if self._pick(index, option, at + (not (may_repeat and candidate.booking.is_share)), needed - 1):
                    return True
                self._take_back()
        return False

    def _positions_to_try(self, option: Option, start: int, needed: int, may_repeat: bool) -> range:
        """Only candidates after the last pick, and only while enough are left for the rest of the request."""
        has_shares = may_repeat and any(candidate.booking.is_share for candidate in option.candidates)
        return range(start, len(option.candidates) - (0 if has_shares else needed - 1))

    def _take(self, pick: Pick) -> bool:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Undecided("its requests can be combined in too many ways to try them all")
        booking = pick.candidate.booking
        picked = (each.candidate.booking.device for each in self.picks)
        if booking.is_share and self._charges_each_share and booking.device in picked:
            # Usage charges counters once for a device, and capacity for every share.
            booking = replace(booking, capacity={**booking.capacity, **booking.counters}, counters={})
            pick = replace(pick, candidate=replace(pick.candidate, booking=booking))
        in_its_claim = (
            each.candidate.booking.device for each in self.picks if each.request.claim == pick.request.claim
        )
        if not self._usage.admits(booking) or (
            booking.is_admin and not booking.is_share and booking.device in in_its_claim
        ):
            return False
        for constraint in pick.request.constraints:
            if not self._keeps(constraint, pick):
                if pick.request.count is None:
                    raise Aborted(f"it asks for all devices, and {pick.candidate.device} breaks its {constraint}")
                return False
        self._usage.add(booking)
        self.picks.append(pick)
        return True

    def _keeps(self, constraint: Constraint, pick: Pick) -> bool:
        if (value := self._value(constraint, pick)) is None:
            return is_in_doubt(pick)
        others = (self._value(constraint, each) for each in self.picks if constraint in each.request.constraints)
        return all((other == value) != constraint.is_distinct for other in others if other is not None)

    def _value(self, constraint: Constraint, pick: Pick) -> object:
        typed = pick.candidate.entry.subject.attributes.get(constraint.attribute)
        if typed and any(isinstance(value, list) for value in typed.values()):
            raise Undecided(f"its {constraint} is on a list")
        by_device = typed and constraint.is_distinct and self._distinct_is_by_device
        return pick.candidate.booking.device if by_device else typed


def is_in_doubt(pick: Pick) -> bool:
    """Whether it is a withdrawn device that may, or may not, have an attribute that a constraint names."""
    subject = pick.candidate.entry.subject
    lacking = [each.attribute for each in pick.request.constraints if each.attribute not in subject.attributes]
    return bool(lacking) and all(subject.may_have_more([name.partition("/")[2]]) for name in lacking)


def _effect(pick: Pick) -> object:
    """Which request has a device matters to the later ones only in these cases."""
    booking = pick.candidate.booking
    matters = booking.is_share or booking.is_admin or pick.request.constraints
    return booking.device, id(pick.request) if matters else None
