"""Deadlines, back-off and the loop that every background job runs in."""

import logging
import random
import threading
import time
from collections.abc import Callable

from draplugin.errors import Problem
from draplugin.logs import Notice

log = logging.getLogger(__name__)


class Deadline:
    """How long a caller will listen. Waiting stops at three quarters of that, to leave time for an answer."""

    def __init__(self, seconds: float, listening: Callable[[], bool] = lambda: True) -> None:
        self._end = time.monotonic() + seconds
        self._reserve = seconds / 4
        self.listening = listening

    def remaining(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    def wait(self, seconds: float) -> bool:
        """Sleep before another try. False if there is no time for one, or nobody left to answer."""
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


class Loop:
    """Repeats `step` in a thread. A step returns the seconds until the next; one that fails is retried."""

    def __init__(self, doing: str, step: Callable[[], float], longest_retry: float = 10) -> None:
        self._doing = doing
        self._step = step
        self._backoff = Backoff(longest_retry)
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=doing, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Return once no step is running or will run."""
        self._stopped = True
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        failure = Notice(log)
        while not self._stopped:
            try:
                delay = self._step()
            except Exception as error:
                expected = isinstance(error, Problem | OSError)
                failure.say(f"{self._doing} failed, and will be retried: {error}", traceback=not expected)
                delay = self._backoff.next()
            else:
                failure.say(None)
                self._backoff.reset()
            if self._woken.wait(delay):
                self._woken.clear()


def wait_until(condition: Callable[[], object], seconds: float, interval: float = 0.02) -> bool:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(interval)
    return True
