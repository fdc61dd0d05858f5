"""Where older schedulers are known to depart from the rule that allocator.py follows.

What they do there depends on their version and on the order of the devices. We do not replay that: we cannot tell.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from draplugin.cluster.features import Version
from draplugin.ops.why.scheduler.allocator import Aborted, Option, Pick, Undecided, allocate
from draplugin.ops.why.scheduler.usage import Usage


def allocate_for_sure(requests: Sequence[Sequence[Option]], usage: Usage, version: Version) -> list[Pick] | None:
    """As `allocate`, but it raises Undecided where a scheduler of that version may come to the other answer."""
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
