"""Deadlines, back-off and waiting."""

import random
import time
from collections.abc import Callable


class Deadline:
    """How long a caller waits for our answer. We stop retrying at three quarters of that, to leave time to reply."""

    def __init__(self, seconds: float, listening: Callable[[], bool] = lambda: True) -> None:
        self._end = time.monotonic() + seconds
        self._reserve = seconds / 4
        self.listening = listening

    def remaining(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    def wait(self, seconds: float) -> bool:
        """Sleep before another try. Returns False if there is no time for one, or if the caller has hung up."""
        if self.remaining() - seconds < self._reserve or not self.listening():
            return False
        time.sleep(seconds)
        return True


class Backoff:
    """Doubling delays with jitter, so that the nodes of a cluster do not retry in step."""

    def __init__(self, longest: float, first: float = 0.2) -> None:
        self._first = self._delay = first
        self._longest = longest

    def next(self) -> float:
        delay, self._delay = self._delay, min(self._delay * 2, self._longest)
        return delay * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._delay = self._first


def wait_until(condition: Callable[[], object], seconds: float, interval: float = 0.02) -> bool:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(interval)
    return True
