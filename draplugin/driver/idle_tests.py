"""Tests a GPU that nobody has: after a suspicion, and at an interval if that is asked for.

The GPU stays on offer meanwhile, and whoever needs it ends the test. One GPU is tested at a time.
"""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from draplugin.driver.device_state import DeviceState
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.snapshot import Mode, NodeSnapshot
from draplugin.driver.state import NodeState
from draplugin.gpu.client import Outcome
from draplugin.gpu.reset import cuda_libraries
from draplugin.health.model import STARTING, SUSPECT, Health
from draplugin.health.tested import Tested
from draplugin.health.timeline import Happening
from draplugin.loops import UNTIL_WOKEN, Loop
from draplugin.storage import clock
from draplugin.timing import wait_until

log = logging.getLogger(__name__)

OUTCOMES = ("passed", "slow", "failed", "not-run", "interrupted")
# A GPU counts as idle after this many polls, so that a test does not get between two pods of a queue.
_IDLE_POLLS = 6
_EXIT_SECONDS = 10


@dataclass(frozen=True)
class _Run:
    uuid: str
    is_called_off: threading.Event = field(default_factory=threading.Event)
    has_ended: threading.Event = field(default_factory=threading.Event)


def may_be_tested(gpu: DeviceState, snapshot: NodeSnapshot) -> bool:
    """As far as the snapshot tells, which has no claims."""
    parts = [gpu, *(each for each in snapshot.instances.values() if each.uuid == gpu.uuid)]
    return (
        snapshot.mode in (Mode.NORMAL, Mode.PARTIAL, Mode.NO_API_SERVER)
        and not snapshot.overrides.paused
        and gpu.usable is not None
        and not (gpu.not_offered or gpu.is_resetting or gpu.uuid in snapshot.changes)
        and gpu.cordon is None
        and gpu.verdict != STARTING
        and all(each.verdict.health in (Health.HEALTHY, Health.DEGRADED) for each in parts)
        and bool(_visible_as(gpu))
    )


def _visible_as(gpu: DeviceState) -> list[str]:
    """In MIG mode CUDA sees only instances."""
    if gpu.usable and (mig := gpu.usable.gpu.mig).enabled:
        return [compute.uuid for instance in mig.instances for compute in instance.computes]
    return [gpu.uuid]


class IdleTests:
    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._state = state
        self._observer = observer
        self._settings = state.context.health
        self._worker = state.context.machine.worker("test")
        self._run: _Run | None = None
        self._is_stopping = False
        # By UUID, since when a GPU whose test is due has been free.
        self._free_since: dict[str, float] = {}
        self._next: str | None = None
        # By GPU, and one of OUTCOMES.
        self.counts: Counter[tuple[str, str]] = Counter()
        self.loop = Loop("testing idle GPUs", self._test_next)
        state.hardware.make_way = self.make_way

    def make_way(self, uuid: str) -> None:
        """End any test of this GPU, and return once its memory is free. It never fails."""
        self._free_since.pop(uuid, None)
        if (run := self._run) and run.uuid == uuid:
            run.is_called_off.set()
            self._worker.reconsider()
            run.has_ended.wait(_EXIT_SECONDS)

    def stop(self) -> None:
        self._is_stopping = True
        self._worker.reconsider()
        self.loop.stop()

    def step(self) -> float:
        """It only picks the next GPU, so that no thread waits for a test that is due tomorrow."""
        if self._run:
            self._worker.reconsider()
            return 1
        if (snapshot := self._observer.snapshot()) is None:
            return UNTIL_WOKEN
        now, patience = time.monotonic(), _IDLE_POLLS * self._settings.poll_seconds
        due = [gpu for gpu in snapshot.gpus if self._is_due(gpu, snapshot) and self._is_free(gpu, snapshot)]
        self._free_since = since = {gpu.uuid: self._free_since.get(gpu.uuid, now) for gpu in due}
        ready = [gpu for gpu in due if _is_suspect(gpu)]
        if ready := ready or [gpu for gpu in due if now >= since.get(gpu.uuid, now) + patience]:
            self._next = ready[0].name
            self.loop.wake()
        return self._settings.poll_seconds if due else UNTIL_WOKEN

    def _is_due(self, gpu: DeviceState, snapshot: NodeSnapshot) -> bool:
        tested = self._state.tested.get(gpu.uuid)
        if 0 < tested.at < snapshot.overrides.clears.get(gpu.uuid, 0) / 1000:
            self._state.tested.put(gpu.uuid, tested := Tested())
            self._observer.changed.notify()
        return tested.is_due(clock.now(), self._settings.test_idle_seconds, is_suspect=_is_suspect(gpu))

    def _is_free(self, gpu: DeviceState, snapshot: NodeSnapshot) -> bool:
        state = self._state
        devices = snapshot.catalog.by_gpu.get(gpu.name, [])
        # Admin access does not count, since a monitor has that for good.
        return (
            may_be_tested(gpu, snapshot)
            and not any(state.reservations.is_held(device.name) or state.mps.uses(device.name) for device in devices)
            and not state.hardware.is_resetting(gpu.uuid)
            and not any(state.dirty.has_much_in_use(device) for device in devices if not device.is_dynamic)
            and not state.orphans.uses_any(lambda device: gpu_of(device) == gpu.name)
        )

    def _test_next(self) -> float:
        name, self._next = self._next, None
        if name and (snapshot := self._observer.snapshot()) and (gpu := snapshot.find(name)):
            # A prepare reserves and then looks for a run, and we do the reverse. So one of us sees the other.
            self._run = run = _Run(gpu.uuid)
            try:
                is_taken = name in map(gpu_of, self._state.conflicts.taken(snapshot.scan))
                if is_taken or not (self._is_due(gpu, snapshot) and self._is_free(gpu, snapshot)):
                    return UNTIL_WOKEN
                outcome = self._test(run, gpu, snapshot)
            finally:
                run.has_ended.set()
                self._run = None
            self._free_since.pop(gpu.uuid, None)
            self.counts[name, self._note(gpu, outcome) if outcome else "interrupted"] += 1
            self._observer.changed.notify()
        return UNTIL_WOKEN

    def _test(self, run: _Run, gpu: DeviceState, snapshot: NodeSnapshot) -> Outcome | None:
        """None if it was ended early."""

        def is_wanted() -> bool:
            now = self._observer.snapshot()
            if self._is_stopping or not (now and (its := now.find(gpu.name)) and may_be_tested(its, now)):
                run.is_called_off.set()
            return not run.is_called_off.is_set()

        libraries, outcome = cuda_libraries(self._state.context.machine, snapshot.scan), None
        log.info("testing %s", gpu.name)
        with self._state.monitor.usage.used_by_us(gpu.uuid):
            for visible in _visible_as(gpu):
                outcome = self._worker.test(libraries, gpu.uuid, visible, is_wanted) if is_wanted() else None
                if not (outcome and outcome.speed):
                    break
            wait_until(lambda: not self._worker.is_running(), _EXIT_SECONDS)
        return outcome if outcome and (outcome.wrong or not run.is_called_off.is_set()) else None

    def _note(self, gpu: DeviceState, outcome: Outcome) -> str:
        if outcome.has_crashed and _is_suspect(gpu):
            # It does to our kernel what it has done to the workloads'. By itself, a crash may be the test's fault.
            outcome = replace(outcome, wrong=outcome.trouble)
        state, could_run = self._state, bool(outcome.speed or outcome.wrong)
        # An instance has only a part of the GPU's bandwidth.
        speed = outcome.speed if _visible_as(gpu) == [gpu.uuid] else 0
        state.tested.put(
            gpu.uuid, tested := state.tested.get(gpu.uuid).after(clock.now(), could_run=could_run, speed=speed)
        )
        if outcome.wrong:
            result, message = "failed", outcome.wrong
        elif not could_run:
            result, message = "not-run", f"the test could not run, which is no fault of the GPU: {outcome.trouble}"
        elif slowness := speed and tested.slowness:
            result, message = "slow", slowness.fault
        else:
            result, message = "passed", f"its results are right, and it copies {outcome.speed / 1e9:.0f} GB/s"
        log.log(logging.INFO if result == "passed" else logging.WARNING, "tested %s: %s", gpu.name, message)
        state.timeline.add(gpu.uuid, Happening.TESTED, gpu.name, message, code=result)
        if could_run:
            state.monitor.note_test(gpu.uuid, outcome.wrong or None)
        return result


def _is_suspect(gpu: DeviceState) -> bool:
    return gpu.verdict.code == SUSPECT
