"""Runs the NVML workers that gather evidence.

A *listener* keeps its GPUs open for their events. That would block a reset, so a GPU that needs one is left to
a *checker*, which looks now and then and exits.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from draplugin.errors import Problem
from draplugin.gpu.nvml import Evidence, Nvml
from draplugin.gpu.scanner import UsableGpu
from draplugin.timing import Loop

log = logging.getLogger(__name__)

_POLLS_PER_CHECK = 6
_NOTHING_TO_DO_SECONDS = 3600


@dataclass(frozen=True)
class Assignment:
    library: Path = Path()
    listened_to: tuple[UsableGpu, ...] = ()
    let_go: tuple[UsableGpu, ...] = ()


class Sensors:
    def __init__(
        self,
        listener: Nvml,
        checker: Nvml,
        poll_seconds: float,
        heard: Callable[[Evidence, float], None],
        failed: Callable[[tuple[UsableGpu, ...], str], None],
    ) -> None:
        """`heard` is also told in how many seconds more should follow."""
        self._listener, self._checker = listener, checker
        self._poll_seconds = poll_seconds
        self._heard, self._failed = heard, failed
        self._assignment = Assignment()
        # Some NVML versions open every GPU, whichever one is asked for.
        self._opens_all = False
        self._loops = (Loop("listening to the GPUs", self._listen), Loop("checking on the GPUs", self._check))

    def start(self) -> None:
        for loop in self._loops:
            loop.start()

    def assign(self, assignment: Assignment) -> None:
        if assignment != self._assignment:
            self._assignment = assignment
            for loop in self._loops:
                loop.wake()

    def stop(self) -> None:
        self.assign(Assignment())
        for loop in self._loops:
            loop.stop()

    def _listen(self) -> float:
        task = self._assignment

        def wanted() -> bool:
            return self._assignment == task and not (self._opens_all and task.let_go)

        if not (task.listened_to and wanted()):
            return _NOTHING_TO_DO_SECONDS
        for evidence in self._gather(self._listener, task.library, task.listened_to, self._poll_seconds, wanted):
            self._heard(evidence, self._poll_seconds)
            if any(self._listener.has_open(usable.node.name) for usable in task.let_go):
                log.warning("this NVML opens every GPU, so all are only polled while one needs a reset")
                self._opens_all = True
                self._loops[1].wake()
        return 0

    def _check(self) -> float:
        task, seconds = self._assignment, self._poll_seconds * _POLLS_PER_CHECK
        if not task.let_go:
            return _NOTHING_TO_DO_SECONDS
        gpus = task.let_go + (task.listened_to if self._opens_all else ())
        for evidence in self._gather(self._checker, task.library, gpus, 0, lambda: self._assignment == task):
            self._heard(evidence, seconds)
        return seconds

    def _gather(
        self, worker: Nvml, library: Path, gpus: tuple[UsableGpu, ...], seconds: float, wanted: Callable[[], bool]
    ) -> Iterator[Evidence]:
        try:
            yield from worker.watch(library, [usable.gpu for usable in gpus], seconds, wanted)
        except Problem as problem:
            self._failed(gpus, str(problem))
            raise
