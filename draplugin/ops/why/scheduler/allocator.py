"""Searches one node for devices that satisfy all of a pod's requests together, by the scheduler's rules."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from draplugin.cluster.features import Version
from draplugin.ops.view.devices import Key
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

    @property
    def has_shares(self) -> bool:
        return any(candidate.booking.is_share for candidate in self.candidates)


@dataclass(frozen=True)
class Pick:
    request: DeviceRequest
    candidate: Candidate

    @property
    def device(self) -> Key:
        return self.candidate.booking.device


def allocate(requests: Sequence[Sequence[Option]], usage: Usage, version: Version) -> list[Pick] | None:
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
    # The rule itself changed in 1.36, since when a request's devices must all differ.
    return _Search(possible, usage, repeats_shares=version < (1, 36)).run()


def _narrowed(option: Option, usage: Usage) -> Option | None:
    free = [candidate for candidate in option.candidates if usage.admits(candidate.booking)]
    is_complete = option.request.count is not None or len(free) == len(option.candidates)
    return Option(option.request, free) if free and is_complete and option.count <= MOST_DEVICES_PER_CLAIM else None


def _are_too_few(requests: list[list[Option]]) -> bool:
    """This spares the search from trying each order of the same few devices."""
    exclusive = [
        options for options in requests if not any(one.request.admin_access or one.has_shares for one in options)
    ]
    devices = {each.booking.device for options in exclusive for option in options for each in option.candidates}
    return sum(min(option.count for option in options) for options in exclusive) > len(devices)


class _Search:
    def __init__(self, requests: list[list[Option]], usage: Usage, *, repeats_shares: bool) -> None:
        self.picks: list[Pick] = []
        self._requests, self._usage, self._repeats_shares = requests, usage, repeats_shares
        self._steps = 0
        self._dead_ends: set[object] = set()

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
        if (state := (index, frozenset(Counter(map(_effect, self.picks)).items()))) in self._dead_ends:
            return False
        if any(self._pick(index, option, 0, option.count) for option in self._requests[index]):
            return True
        self._dead_ends.add(state)
        return False

    def _take_back(self) -> None:
        self._usage.remove(self.picks.pop().candidate.booking)

    def _pick(self, index: int, option: Option, start: int, needed: int) -> bool:
        if not needed:
            return self._satisfy(index + 1)
        may_repeat = self._repeats_shares and option.request.count is not None and option.has_shares
        # Only candidates after the last pick, and only while enough are left for the rest of the request.
        for at in range(start, len(option.candidates) - (0 if may_repeat else needed - 1)):
            candidate = option.candidates[at]
            if self._take(Pick(option.request, candidate)):
                if self._pick(index, option, at if may_repeat and candidate.booking.is_share else at + 1, needed - 1):
                    return True
                self._take_back()
        return False

    def _take(self, pick: Pick) -> bool:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Undecided("its requests can be combined in too many ways to try them all")
        booking = pick.candidate.booking
        in_its_claim = (other.device for other in self.picks if other.request.claim == pick.request.claim)
        is_given_twice = booking.is_admin and not booking.is_share and pick.device in in_its_claim
        if is_given_twice or not self._usage.admits(booking):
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
        if (value := _value(constraint, pick)) is None:
            return is_in_doubt(pick)
        others = (_value(constraint, other) for other in self.picks if constraint in other.request.constraints)
        return all((other == value) != constraint.is_distinct for other in others if other is not None)


def _value(constraint: Constraint, pick: Pick) -> object:
    typed = pick.candidate.entry.subject.attributes.get(constraint.attribute)
    if typed and any(isinstance(value, list) for value in typed.values()):
        raise Undecided(f"its {constraint} is on a list")
    return typed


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


def allocate_for_sure(requests: Sequence[Sequence[Option]], usage: Usage, version: Version) -> list[Pick] | None:
    """As `allocate`, but it raises Undecided where a scheduler of that version may come to the other answer.

    What older schedulers do there depends on their version and on the order of the devices. We do not replay that.
    """
    options = [option for choices in requests for option in choices]
    if sum(option.count for option in options) < 2:
        return allocate(requests, usage, version)
    if version < (1, 35) and any(rule.is_distinct for option in options for rule in option.request.constraints):
        if allocate([list(map(_without_distinct, choices)) for choices in requests], usage, version) is None:
            return None
        if not _fits(requests, usage, version):
            raise Undecided("its distinctAttribute cannot be met, but a scheduler before 1.35 may ignore that")
    picks = allocate(requests, usage, version)
    if picks and version < (1, 37) and any(map(_may_be_missed, options)):
        raise Undecided(
            "a node has the devices for it, though they may be held or out of order, and a scheduler before 1.37 may "
            "miss such a combination even when it is free (kubernetes#140436)"
        )
    return picks


def _fits(requests: Sequence[Sequence[Option]], usage: Usage, version: Version) -> bool:
    with suppress(Aborted):
        return allocate(requests, usage, version) is not None
    return False


def _may_be_missed(option: Option) -> bool:
    """The scheduler goes on charging the counters of a device that a constraint rules out, and of a share it drops."""
    bookings = (candidate.booking for candidate in option.candidates)
    return any(booking.counters and (booking.is_share or option.request.constraints) for booking in bookings)


def _without_distinct(option: Option) -> Option:
    constraints = tuple(constraint for constraint in option.request.constraints if not constraint.is_distinct)
    return replace(option, request=replace(option.request, constraints=constraints))
