"""Keeps each GPU's latest usage, and since when it has been seen to do no work. Nothing of this is stored."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from draplugin.gpu.model import Usage


@dataclass(frozen=True)
class Observation:
    """Its times are on the monotonic clock."""

    usage: Usage
    expires: float
    # From this poll on, none was missed and none showed work. None if it is not known whether the GPU works.
    idle_since: float | None
    # Whether that poll showed work. If not, it was the first one, and the GPU may have been idle before it too.
    saw_work: bool


def after_poll(before: Observation | None, usage: Usage, valid_for: float, *, has_failed: bool) -> Observation:
    expires = usage.read_at + valid_for
    # That a failed GPU does nothing is not its holder's doing.
    if usage.has_worked is None or has_failed:
        return Observation(usage, expires, None, saw_work=False)
    if before is None or before.idle_since is None or usage.read_at > before.expires:
        return Observation(usage, expires, usage.read_at, saw_work=usage.has_worked)
    # Loading a model runs no kernel, but it takes memory.
    if usage.has_worked or usage.memory_used_bytes != before.usage.memory_used_bytes:
        return Observation(usage, expires, usage.read_at, saw_work=True)
    return Observation(usage, expires, before.idle_since, before.saw_work)


class UsageTracker:
    """One thread at a time may change it, and any may read it."""

    def __init__(self) -> None:
        self._by_uuid: dict[str, Observation] = {}
        self._ours_until: dict[str, float] = {}

    @contextmanager
    def used_by_us(self, uuid: str) -> Iterator[None]:
        """Inside this the GPU reads as idle, with the memory that was in use before. Any thread may call it."""
        self._ours_until[uuid] = math.inf
        try:
            yield
        finally:
            self._ours_until[uuid] = time.monotonic() + 1  # NVML's utilization looks back so far.

    def is_ours(self, uuid: str, read_at: float) -> bool:
        return read_at < self._ours_until.get(uuid, 0)

    def note(self, uuid: str, usage: Usage, *, valid_for: float, has_failed: bool) -> None:
        before = self._by_uuid.get(uuid)
        if self.is_ours(uuid, usage.read_at):
            earlier = before.usage if before else Usage(0)
            usage = replace(usage, memory_used_bytes=earlier.memory_used_bytes, instances=earlier.instances)
            usage = replace(usage, utilization=usage.utilization and 0, has_worked=usage.has_worked and False)
        # The answers of two workers can cross.
        if before is None or usage.read_at > before.usage.read_at or usage.has_worked:
            self._by_uuid[uuid] = after_poll(before, usage, valid_for, has_failed=has_failed)

    def forget(self, uuid: str) -> None:
        self._by_uuid.pop(uuid, None)

    def current(self, uuid: str) -> Observation | None:
        """None once the next poll is overdue."""
        latest = self._by_uuid.get(uuid)
        return latest if latest and time.monotonic() <= latest.expires else None
