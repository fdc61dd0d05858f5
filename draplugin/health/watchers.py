"""Runs the NVML workers that gather XIDs and readings.

A *listener* keeps its GPUs open to receive their events. That would block a reset, so a GPU that needs one is left to a
*checker*, which reads it now and then and exits. A listener can close a GPU only by exiting. Since faults come in
bursts, it stays until the listener that replaces it is running.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from draplugin.errors import Problem
from draplugin.gpu.client import Evidence, NvmlClient
from draplugin.gpu.scanner import Machine, UsableGpu
from draplugin.loops import UNTIL_WOKEN, Loop
from draplugin.timing import wait_until

log = logging.getLogger(__name__)

_POLLS_PER_CHECK = 6
_HANDOVER_SECONDS = 15
_FLUSH_SECONDS = 0.5


@dataclass(frozen=True)
class Assignment:
    library: Path = Path()
    listened_to: tuple[UsableGpu, ...] = ()
    closed: tuple[UsableGpu, ...] = ()
    # Neither listened to nor checked, for a moment.
    untouched: tuple[UsableGpu, ...] = ()
    libcuda: Path | None = None
    given_at: float = field(default_factory=time.monotonic, compare=False)


class EvidenceHandler(Protocol):
    def on_evidence(self, evidence: Evidence, next_in: float) -> None:
        """`next_in` is the seconds after which the next readings of these GPUs are due."""

    def on_failure(self, gpus: tuple[UsableGpu, ...], reason: str) -> None:
        """The worker that watched these GPUs has failed."""


class Watchers:
    def __init__(self, *, machine: Machine, poll_seconds: float, handler: EvidenceHandler) -> None:
        self._workers = [machine.worker(job) for job in ("check", "listen", "listen too")]
        self._poll_seconds = poll_seconds
        self._handler = handler
        self._lock = threading.RLock()
        self._requested = self._assignment = Assignment()
        self._keep_closed: set[str] = set()
        # The assignment of the newest listener, and that of the newest one that has sent a reading.
        self._started_for: Assignment | None = None
        self._reporting_for: Assignment | None = None
        # Whether hiding the other GPUs from a listener has been seen to fail.
        self._opens_all = False
        checker, *listeners = self._workers
        self.loops = [Loop("checking on the GPUs", partial(self._check, checker))]
        self.loops += [Loop("listening to the GPUs", partial(self._listen, worker)) for worker in listeners]

    def assign(self, wish: Assignment | None = None) -> None:
        def those(gpus: tuple[UsableGpu, ...], *, untouched: bool) -> tuple[UsableGpu, ...]:
            return tuple(usable for usable in gpus if (usable.gpu.uuid in self._keep_closed) == untouched)

        with self._lock:
            self._requested = wish = wish or self._requested
            listened_to, closed = those(wish.listened_to, untouched=False), those(wish.closed, untouched=False)
            untouched = those(wish.listened_to + wish.closed, untouched=True)
            assignment = Assignment(wish.library, listened_to, closed, untouched, wish.libcuda)
            if assignment != self._assignment:
                # The cause may have been one GPU that could not be opened, and that a scan has left out since.
                self._opens_all &= _uuids(assignment) == _uuids(self._assignment)
                self._assignment = assignment
                self._reconsider()

    @property
    def listened_to(self) -> tuple[UsableGpu, ...]:
        return self._assignment.listened_to

    def _reconsider(self) -> None:
        for worker, loop in zip(self._workers, self.loops, strict=True):
            worker.reconsider()
            loop.wake()

    def check_now(self) -> None:
        self.loops[0].wake()

    def stop(self) -> None:
        self.assign(Assignment())
        for loop in self.loops:
            loop.stop()

    @contextmanager
    def keep_closed(self, uuid: str) -> Iterator[None]:
        """Inside this, no listener or checker has the GPU open."""
        self._keep_closed.add(uuid)
        try:
            self.assign()
            gpus = [usable.gpu for usable in self._assignment.untouched if usable.gpu.uuid == uuid]
            workers = self._workers
            wait_until(lambda: not any(w.may_have_open(g) for w in workers for g in gpus), _HANDOVER_SECONDS, 0.005)
            yield
        finally:
            self._keep_closed.discard(uuid)
            self.assign()

    def _is_wanted(self, task: Assignment) -> bool:
        current = self._assignment
        if not current.listened_to or (self._opens_all and (current.closed or current.untouched)):
            return False
        return task is current or (
            task is self._reporting_for and time.monotonic() < current.given_at + _HANDOVER_SECONDS
        )

    def _listen(self, worker: NvmlClient) -> float:
        with self._lock:
            task = self._assignment
            if task is self._started_for or not self._is_wanted(task):
                return UNTIL_WOKEN
            self._started_for, is_first = task, True
        try:
            for evidence in self._gather(
                worker, task, task.listened_to, self._poll_seconds, partial(self._is_wanted, task)
            ):
                if is_first:
                    is_first = False
                    older = [each for each in self._workers[1:] if each is not worker and each.is_running()]
                    threading.Thread(target=self._end_older_listener, args=[task, older]).start()
                self._handler.on_evidence(evidence, self._poll_seconds)
                if any(worker.has_open(usable.node.name) for usable in task.closed + task.untouched):
                    log.warning("this NVML opens every GPU, so all are only polled while one needs a reset")
                    self._opens_all = True
                    self._reconsider()
        finally:
            with self._lock:
                if self._started_for is task:
                    self._started_for = None
        return 0

    def _end_older_listener(self, task: Assignment, older: list[NvmlClient]) -> None:
        for worker in older:
            worker.flush(_FLUSH_SECONDS)
        if task is self._assignment:
            self._reporting_for = task
            for worker in self._workers:
                worker.reconsider()

    def _check(self, worker: NvmlClient) -> float:
        task, poll = self._assignment, self._poll_seconds
        # The interval grows to six polls, since each check can get in the way of a reset.
        seconds = min(max(time.monotonic() - task.given_at, poll), poll * _POLLS_PER_CHECK)
        if not task.closed:
            return UNTIL_WOKEN
        gpus = task.closed + (task.listened_to if self._opens_all else ())
        for evidence in self._gather(worker, task, gpus, 0, lambda: self._assignment is task):
            self._handler.on_evidence(evidence, seconds)
        return seconds

    def _gather(
        self,
        worker: NvmlClient,
        task: Assignment,
        gpus: tuple[UsableGpu, ...],
        seconds: float,
        wanted: Callable[[], bool],
    ) -> Iterator[Evidence]:
        try:
            yield from worker.watch(
                task.library, [usable.gpu for usable in gpus], seconds, wanted, libcuda=task.libcuda
            )
        except Problem as problem:
            self._handler.on_failure(gpus, str(problem))
            raise


def _uuids(assignment: Assignment) -> set[str]:
    return {usable.gpu.uuid for usable in (*assignment.listened_to, *assignment.closed, *assignment.untouched)}
