"""Whether the scheduler finds an allocation that exists, in spite of kubernetes#140436.

Before 1.37 its search goes on charging the counters of a device that a constraint has ruled out, and of a share that it
has taken back. What it finds then depends on the order of the devices, so this searches in that order.
"""

from collections.abc import Sequence
from dataclasses import replace

from draplugin.ops.why.availability import Candidate
from draplugin.ops.why.requests import Constraint
from draplugin.ops.why.scheduler.allocator import Option, Pick, Search, Undecided
from draplugin.ops.why.scheduler.usage import Booking, Usage

COUNTER_LEAK = "kubernetes#140436"


class MayBeMissed(Undecided):
    """There is an allocation, and the scheduler may not find it."""


def check_scheduler_finds_it(requests: Sequence[Sequence[Option]], usage: Usage, version: tuple[int, ...]) -> None:
    """For requests that have an allocation. Raises MayBeMissed unless the scheduler finds one too."""
    options = [option for choices in requests for option in choices]
    if version >= (1, 37) or sum(option.count for option in options) < 2 or not any(map(_can_leak, options)):
        return
    names = tuple(sorted({each.entry.slice_name for option in options for each in option.candidates}))
    # Before 1.36 the slices come in no fixed order. These orders have each slice first, and each before each other.
    turns = [names[at:] + names[:at] for at in range(len(names))]
    for order in {*turns, *(each[::-1] for each in turns)} if version < (1, 36) else [names]:
        ordered = [[_in_order(option, order) for option in choices] for choices in requests]
        if _LeakingSearch(ordered, usage, version).run() is None:
            raise MayBeMissed(f"the scheduler can miss this combination of devices before 1.37 ({COUNTER_LEAK})")


def _can_leak(option: Option) -> bool:
    bookings = (each.booking for each in option.candidates)
    return any(each.counters and (each.is_share or option.request.constraints) for each in bookings)


def _in_order(option: Option, slices: tuple[str, ...]) -> Option:
    def place(candidate: Candidate) -> tuple[int, int]:
        return slices.index(candidate.entry.slice_name), candidate.entry.index

    return replace(option, candidates=sorted(option.candidates, key=place))


class _LeakingSearch(Search):
    def __init__(self, requests: list[list[Option]], usage: Usage, version: tuple[int, ...]) -> None:
        super().__init__(requests, usage, version)
        self._leaks: list[Booking] = []
        # Before 1.36 the search for each device of a request starts again at the first candidate.
        self._starts_over = version < (1, 36)

    def run(self) -> list[Pick] | None:
        try:
            return super().run()
        finally:
            for leak in self._leaks:
                self._usage.remove(leak)

    def _state(self) -> object:
        return super()._state(), len(self._leaks)

    def _positions_to_try(self, option: Option, start: int, needed: int, may_repeat: bool) -> range:
        if option.request.count is None:
            return super()._positions_to_try(option, start, needed, may_repeat)
        return range(0 if self._starts_over else start, len(option.candidates))

    def _keeps(self, constraint: Constraint, pick: Pick) -> bool:
        if not (is_kept := super()._keeps(constraint, pick)):
            self._leak(pick.candidate.booking)
        return is_kept

    def _take_back(self) -> None:
        booking = self.picks[-1].candidate.booking
        super()._take_back()
        if booking.is_share:
            self._leak(booking)

    def _leak(self, booking: Booking) -> None:
        if booking.counters and not self._usage.is_paid(booking):
            self._leaks.append(leak := Booking(counters=booking.counters))
            self._usage.add(leak)
