"""The loops that background jobs run in, and the signals that wake them."""

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from draplugin.errors import Problem
from draplugin.logs import ChangeLogger
from draplugin.timing import Backoff

log = logging.getLogger(__name__)

# What a step returns when only a signal can bring it more to do.
UNTIL_WOKEN = math.inf
_TICK_NANOSECONDS = 20_000_000
_LONGEST_FAILING_STEP_SECONDS = 60


class Signal:
    """Announces that something has changed. Its owner need not know who listens, so calls point only downwards.

    Listeners run in the notifying thread, so they must return quickly and never fail.
    """

    def __init__(self) -> None:
        self._listeners: set[Callable[[], None]] = set()

    def subscribe(self, listener: Callable[[], None]) -> None:
        self._listeners.add(listener)

    def unsubscribe(self, listener: Callable[[], None]) -> None:
        self._listeners.discard(listener)

    def notify(self) -> None:
        for listener in self._listeners.copy():
            listener()


@dataclass(frozen=True)
class _Failures:
    """An unbroken run of failed steps."""

    message: str
    first: float
    last: float
    # A step that watches or listens does not return while it works, so a run also ends if no failure follows by then.
    expires: float


_loops: weakref.WeakSet["Loop"] = weakref.WeakSet()
_loops_lock = threading.Lock()


def why_failing(seconds: float) -> str | None:
    """The error of a loop in this process that has only failed for more than `seconds`; None if there is none."""
    with _loops_lock:
        runs = [loop.failures for loop in _loops]
    now = time.monotonic()
    return next((run.message for run in runs if run and run.last - run.first > seconds and now < run.expires), None)


class Loop:
    """Repeats `step` in a thread of its own, which is named `doing`.

    A step returns the seconds until the next one, and any signal in `wake_on` cuts that wait short. A step that raises
    is retried with back-off. A loop that waits UNTIL_WOKEN has no thread meanwhile.
    """

    def __init__(
        self, doing: str, step: Callable[[], float], longest_retry: float = 10, *, wake_on: Iterable[Signal] = ()
    ) -> None:
        self._wake_on = tuple(wake_on)
        self._doing = doing
        self._step = step
        self._backoff = Backoff(longest_retry)
        self._longest_retry = longest_retry
        self.failures: _Failures | None = None
        self._failure_log = ChangeLogger(log)
        self._woken = threading.Event()
        self._is_running = False
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        with _loops_lock:
            _loops.add(self)
        self._is_running = True
        for signal in self._wake_on:
            signal.subscribe(self.wake)
        self.wake()

    def wake(self) -> None:
        with self._lock:
            self._woken.set()
            if self._is_running and self._thread is None:
                thread = threading.Thread(target=self._run, name=self._doing, daemon=True)
                with suppress(RuntimeError):  # No thread is to be had, so the next signal tries again.
                    thread.start()
                    self._thread = thread

    def stop(self) -> None:
        """Return once no step is running or will run."""
        for signal in self._wake_on:
            signal.unsubscribe(self.wake)
        with self._lock:
            self._is_running, thread = False, self._thread
            self._woken.set()
        if thread:
            thread.join()
        self.failures = None

    def _run(self) -> None:
        delay = 0.0
        while self._is_due_after(delay):
            began = time.monotonic()
            try:
                delay = self._step()
            except Exception as error:
                expected = isinstance(error, Problem | OSError)
                self._failure_log.say(f"{self._doing} failed, and will be retried: {error}", traceback=not expected)
                self._note_failure(f"{self._doing} keeps failing: {error}", began)
                delay = self._backoff.next()
            else:
                self.failures = None
                self._failure_log.say(None)
                self._backoff.reset()

    def _is_due_after(self, delay: float) -> bool:
        if delay != UNTIL_WOKEN:
            self._woken.wait(delay)
        with self._lock:
            if not self._is_running or (delay == UNTIL_WOKEN and not self._woken.is_set()):
                self._thread = None
                return False
            self._woken.clear()
            return True

    def _note_failure(self, message: str, began: float) -> None:
        now, run = time.monotonic(), self.failures
        next_within = self._longest_retry + 2 * min(now - began, _LONGEST_FAILING_STEP_SECONDS) + 1
        self.failures = _Failures(message, run.first if run and now < run.expires else now, now, now + next_within)


def in_turn(*steps: Callable[[], float]) -> Callable[[], float]:
    """One step made of several that wake for the same reasons. One that fails does not keep the others back."""

    def step() -> float:
        delays, failures = [], []
        for part in steps:
            try:
                delays.append(part())
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return min(delays)

    return step


class DirtyCheck:
    """Lets an idle loop skip its work. It is dirty when marked, when a directory changes, or after `seconds`."""

    def __init__(self, seconds: float, *directories: os.PathLike[str]) -> None:
        self._seconds = seconds
        self._directories = directories
        self._seen: list[int | None] = []
        self._marked = self._under_way = False
        self._next = 0.0

    def mark(self) -> None:
        self._marked = True

    def is_dirty(self) -> bool:
        """Once dirty, it stays so until `done` is called."""
        stamps = list(map(_modified, self._directories))
        if self._marked or stamps != self._seen or time.monotonic() > self._next:
            # A second change within one tick of the kernel's clock leaves the same stamp.
            self._marked = any(stamp and abs(time.time_ns() - stamp) < _TICK_NANOSECONDS for stamp in stamps)
            self._seen, self._under_way = stamps, True
        return self._under_way

    def done(self) -> None:
        self._under_way, self._next = False, time.monotonic() + self._seconds


def _modified(directory: os.PathLike[str]) -> int | None:
    try:
        return os.stat(directory).st_mtime_ns
    except OSError:
        return None
