"""Counts and times the kubelet's calls. It takes no lock, since an unprepare must never wait."""

import bisect
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

CALLS = ("prepare", "unprepare")
BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 45)


class CallStats:
    def __init__(self) -> None:
        # Each thread has its own sums. This stays small, since the threads come from a few bounded pools.
        self._sums: dict[int, dict[tuple[str, str | int], float]] = {}
        self._began: dict[int, float] = {}

    def add(self, call: str, what: str | int, amount: float = 1) -> None:
        sums = self._sums.setdefault(threading.get_ident(), {})
        sums[call, what] = sums.get((call, what), 0) + amount

    @contextmanager
    def timing(self, call: str) -> Iterator[None]:
        self._began[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            seconds = time.monotonic() - self._began.pop(threading.get_ident())
            self.add(call, "seconds", seconds)
            self.add(call, bisect.bisect_left(BUCKET_SECONDS, seconds))

    def totals(self) -> Counter[tuple[str, str | int]]:
        """By call and then outcome, "seconds", or a bucket's index."""
        totals: Counter[tuple[str, str | int]] = Counter()
        for sums in list(self._sums.values()):
            totals.update(sums.copy())
        return totals

    def oldest_age(self) -> float:
        return max((time.monotonic() - began for began in list(self._began.values())), default=0)
