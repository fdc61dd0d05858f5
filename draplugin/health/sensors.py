"""Runs the NVML workers that gather evidence.

A *listener* keeps its GPUs open for their events. That would block a reset, so a GPU that needs one is left to
a *checker*, which looks now and then and exits. A listener can let go of a GPU only by exiting, and faults come
in bursts, so it stays until its successor is listening.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from draplugin.errors import Problem
from draplugin.gpu.nvml import Evidence, Nvml
from draplugin.gpu.scanner import Machine, UsableGpu
from draplugin.timing import Loop, wait_until

log = logging.getLogger(__name__)

_POLLS_PER_CHECK = 6
_NOTHING_TO_DO_SECONDS = 3600
_SUCCESSION_SECONDS = 15
_LAST_WORDS_SECONDS = 0.5


@dataclass(frozen=True)
class Assignment:
    library: Path = Path()
    listened_to: tuple[UsableGpu, ...] = ()
    let_go: tuple[UsableGpu, ...] = ()
    # Neither listened to nor checked, for a moment.
    untouched: tuple[UsableGpu, ...] = ()
    given_at: float = field(default_factory=time.monotonic, compare=False)


class Sensors:
    def __init__(
        self,
        machine: Machine,
        poll_seconds: float,
        heard: Callable[[Evidence, float], None],
        failed: Callable[[tuple[UsableGpu, ...], str], None],
    ) -> None:
        """`heard` is also told in how many seconds more should follow."""
        self._workers = [machine.worker(job) for job in ("check", "listen", "listen too")]
        self._poll_seconds = poll_seconds
        self._heard, self._failed = heard, failed
        self._lock = threading.RLock()
        self._wish = self._assignment = Assignment()
        self._hands_off: set[str] = set()
        # The assignments of the newest listener, and of the newest that has been heard from.
        self._taken: Assignment | None = None
        self._speaking: Assignment | None = None
        # Whether hiding the other GPUs from a listener has been seen to fail.
        self._opens_all = False
        checker, *listeners = self._workers
        self._loops = [Loop("checking on the GPUs", partial(self._check, checker))]
        self._loops += [Loop("listening to the GPUs", partial(self._listen, worker)) for worker in listeners]

    def start(self) -> None:
        for loop in self._loops:
            loop.start()

    def assign(self, wish: Assignment | None = None) -> None:
        def those(gpus: tuple[UsableGpu, ...], *, untouched: bool) -> tuple[UsableGpu, ...]:
            return tuple(usable for usable in gpus if (usable.gpu.uuid in self._hands_off) == untouched)

        with self._lock:
            self._wish = wish = wish or self._wish
            listened_to, let_go = those(wish.listened_to, untouched=False), those(wish.let_go, untouched=False)
            assignment = Assignment(
                wish.library, listened_to, let_go, those(wish.listened_to + wish.let_go, untouched=True)
            )
            if assignment != self._assignment:
                self._assignment = assignment
                self._reconsider()

    def _reconsider(self) -> None:
        for worker, loop in zip(self._workers, self._loops, strict=True):
            worker.reconsider()
            loop.wake()

    def check_now(self) -> None:
        self._loops[0].wake()

    def stop(self) -> None:
        self.assign(Assignment())
        for loop in self._loops:
            loop.stop()

    @contextmanager
    def hands_off(self, uuid: str) -> Iterator[None]:
        """No sensor has this GPU open in here."""
        self._hands_off.add(uuid)
        try:
            self.assign()
            nodes = [usable.node.name for usable in self._assignment.untouched if usable.gpu.uuid == uuid]
            wait_until(lambda: not any(w.has_open(node) for w in self._workers for node in nodes), _SUCCESSION_SECONDS)
            yield
        finally:
            self._hands_off.discard(uuid)
            self.assign()

    def _is_wanted(self, task: Assignment) -> bool:
        current = self._assignment
        if not current.listened_to or (self._opens_all and (current.let_go or current.untouched)):
            return False
        return task is current or (task is self._speaking and time.monotonic() < current.given_at + _SUCCESSION_SECONDS)

    def _listen(self, worker: Nvml) -> float:
        with self._lock:
            task = self._assignment
            if task is self._taken or not self._is_wanted(task):
                return _NOTHING_TO_DO_SECONDS
            self._taken, is_first = task, True
        try:
            for evidence in self._gather(
                worker, task, task.listened_to, self._poll_seconds, partial(self._is_wanted, task)
            ):
                if is_first:
                    is_first = False
                    # An older listener may not have passed on its last events yet.
                    has_company = sum(each.is_running() for each in self._workers[1:]) > 1
                    threading.Timer(_LAST_WORDS_SECONDS * has_company, self._succeed, [task]).start()
                self._heard(evidence, self._poll_seconds)
                if any(worker.has_open(usable.node.name) for usable in task.let_go + task.untouched):
                    log.warning("this NVML opens every GPU, so all are only polled while one needs a reset")
                    self._opens_all = True
                    self._reconsider()
        finally:
            with self._lock:
                if self._taken is task:
                    self._taken = None
        return 0

    def _succeed(self, task: Assignment) -> None:
        if task is self._assignment:
            self._speaking = task
            for worker in self._workers:
                worker.reconsider()

    def _check(self, worker: Nvml) -> float:
        task, poll = self._assignment, self._poll_seconds
        # Often at first, and then seldom: each check can get in the way of a reset.
        seconds = min(max(time.monotonic() - task.given_at, poll), poll * _POLLS_PER_CHECK)
        if not task.let_go:
            return _NOTHING_TO_DO_SECONDS
        gpus = task.let_go + (task.listened_to if self._opens_all else ())
        for evidence in self._gather(worker, task, gpus, 0, lambda: self._assignment is task):
            self._heard(evidence, seconds)
        return seconds

    def _gather(
        self, worker: Nvml, task: Assignment, gpus: tuple[UsableGpu, ...], seconds: float, wanted: Callable[[], bool]
    ) -> Iterator[Evidence]:
        try:
            yield from worker.watch(task.library, [usable.gpu for usable in gpus], seconds, wanted)
        except Problem as problem:
            self._failed(gpus, str(problem))
            raise
