"""Decides when a GPU is reset, takes it through the steps, and gives up where only a reboot or a new GPU would help."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from draplugin.claims.model import Claim
from draplugin.driver.device_state import DeviceState
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.remediation.monitors import LettingGo, Monitors, NotOursToStop
from draplugin.driver.snapshot import Mode, NodeSnapshot
from draplugin.driver.state import NodeState
from draplugin.errors import Busy, DeviceHeld, NotActive, Problem
from draplugin.gpu.model import Reading
from draplugin.gpu.reset import GpuReset, GpuSetUp, ResetRefused, ResetUnsupported
from draplugin.health.model import REMAP_PENDING, Cure, Finding, Health, Outage
from draplugin.health.polls import POLLS_TO_FAIL
from draplugin.health.resets import ResetState
from draplugin.health.rules import awaits_fabric, symptoms
from draplugin.health.timeline import Happening
from draplugin.loops import UNTIL_WOKEN, Loop
from draplugin.storage import clock
from draplugin.timing import Deadline

log = logging.getLogger(__name__)

MOST_TRIES = 3
MOST_RESETS_A_DAY = 3
_DAY = 24 * 3600
# A `gpu reset` that has waited for this long has been given up by whoever ran it.
_REQUEST_SECONDS = 600
_SCAN_SECONDS = 120
# Five minutes, by default.
_PATIENCES_FOR_MONITORS = 15
# A reset cures these, so a GPU that still shows one has not been cured.
_MEMORY_SYMPTOMS = (REMAP_PENDING, "ecc")


class ResetController:
    """It resets one GPU at a time, since nvidia-smi opens them all and would be in the way of another reset."""

    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._observer = observer
        self._settings = state.context.health
        self._machine = state.context.machine
        self._scanner = state.context.scanner
        self._store = state.resets
        self._monitor = state.monitor
        self._hardware = state.hardware
        self._checkpoint = state.checkpoint
        self._reservations = state.reservations
        self._orphans = state.orphans
        self._conflicts = state.conflicts
        self._timeline = state.timeline
        self._restraint = state.restraint
        self._monitors = Monitors(state)
        # The UUIDs of the GPUs that this step has found waiting for monitors.
        self._letting_go: set[str] = set()
        # By UUID, when that wait counts as a failed try. A monitor may hang on the very GPU that is to be reset.
        self._waits_end: dict[str, float] = {}
        self._monitor_seconds = _PATIENCES_FOR_MONITORS * state.context.settings.patience
        self._is_rehearsing = False
        self._stopping = threading.Event()
        # By GPU, and "ok" or "error".
        self.counts: Counter[tuple[str, str]] = Counter()
        self.loop = Loop("resetting GPUs", self._step, wake_on=[observer.changed])

    def stop(self) -> None:
        """The step of a reset that is under way is finished. The next driver does the rest."""
        self._stopping.set()
        self.loop.stop()
        with suppress(Problem, OSError):  # There may be no next driver.
            self._monitors.resume([], set())

    def _step(self) -> float:
        if (snapshot := self._observer.snapshot()) is None:
            return UNTIL_WOKEN
        self._letting_go, self._is_rehearsing, gpus = set(), False, snapshot.gpus
        for name in [gpu.name for gpu in gpus]:
            # A reset takes a while, so each GPU is judged by a new snapshot.
            if (snapshot := self._observer.snapshot()) and (gpu := snapshot.find(name)):
                try:
                    self._consider(gpu, snapshot)
                except NotActive:
                    break
        self._waits_end = {uuid: end for uuid, end in self._waits_end.items() if uuid in self._letting_go}
        is_waiting = self._monitors.resume(gpus, self._letting_go) or self._is_rehearsing
        return 1 if is_waiting or any(state.progress for state in self._store.latest.values()) else UNTIL_WOKEN

    def _consider(self, gpu: DeviceState, snapshot: NodeSnapshot) -> None:
        state, overrides = self._store.get(gpu.uuid), snapshot.overrides
        if (cleared := overrides.clears.get(gpu.uuid, 0)) > state.cleared:
            # A reset that is still under way goes on, or what it has to put back would be lost.
            kept = state if state.to_restore and not state.needs else state.ended()
            self._store.put(gpu.uuid, replace(kept, cleared=cleared, reset_at=()))
            self.loop.wake()
        elif (request := overrides.resets.get(gpu.uuid, 0)) > state.answered:
            self._on_request(gpu, snapshot, request)
        elif state.needs and self._is_regraded(state.cause):
            self._store.put(gpu.uuid, replace(state.ended(), cause="", reset_at=()))
        elif state.needs:
            # Someone has mended it by other means.
            if state.needs == Cure.REBOOT and not (state.to_restore or _outages(gpu, snapshot)):
                self._store.put(gpu.uuid, state.ended())
        elif state.failed_test and not state.to_restore:
            self._test_after_reboot(gpu, snapshot)
        elif state.to_restore or self._wants_reset(gpu, snapshot):
            self._on_fault(gpu, snapshot, state)
        else:
            self._store.put(gpu.uuid, state.ended())

    def _is_regraded(self, code: str) -> bool:
        finding = self._settings.xids.regraded(Finding(Health.UNHEALTHY, code, ""), in_instance=False)
        return finding is None or finding.health != Health.UNHEALTHY

    def _wants_reset(self, gpu: DeviceState, snapshot: NodeSnapshot) -> bool:
        """A cordoned GPU is the operator's to deal with."""
        cures = {outage.cure for outage in _outages(gpu, snapshot)}
        is_needed = cures == {Cure.RESET} or (not cures and gpu.verdict.code == REMAP_PENDING)
        return self._settings.auto_reset and gpu.cordon is None and is_needed

    def _on_request(self, gpu: DeviceState, snapshot: NodeSnapshot, request: int) -> None:
        try:
            if clock.now() - request / 1000 > _REQUEST_SECONDS:
                raise Problem("the request was too old when the driver came to it")
            self._try(gpu, snapshot, is_automatic=False)
            error = None
        except LettingGo:
            return
        except DeviceHeld as held:
            error = f"{held}; move its pods with 'draplugin gpu drain'"
        except Problem as problem:
            state = self._store.get(gpu.uuid)
            error = str(problem)
            if state.to_restore and not state.needs:
                error += ". It is out of service, and the driver will try again"
        self._store.update(gpu.uuid, answered=request, error=error)

    def _on_fault(self, gpu: DeviceState, snapshot: NodeSnapshot, state: ResetState) -> None:
        now = clock.now()
        if self._restraint.is_dry_run and not state.to_restore:
            if self._restraint.allows(gpu, len(snapshot.gpus)):
                self._restraint.rehearse(gpu, "reset", "reset it once it is free")
            self._is_rehearsing = True
        elif state.tries >= MOST_TRIES:
            self._give_up(gpu, Cure.REBOOT, f"{state.tries} resets have failed: {state.failure or 'it was cut off'}")
        elif not state.tries and (count := sum(now - at < _DAY for at in state.reset_at)) >= MOST_RESETS_A_DAY:
            self._give_up(gpu, Cure.REPLACE, f"it has failed again after {count} resets in a day", gpu.verdict.code)
        elif gpu.usable is None and gpu.outage and gpu.outage.cure != Cure.RESET:
            self._give_up(gpu, Cure.REBOOT, "it has not come back from its reset")
        elif now >= state.retry_at:
            try:
                self._try(gpu, snapshot, is_automatic=not state.to_restore or self._settings.auto_reset)
            except Busy as busy:
                self._store.update(gpu.uuid, progress=f"it will be reset, but {busy}")
                if isinstance(busy, NotOursToStop) and not state.retry_at:
                    # With this set, a GPU that only has a remap pending is offered again.
                    self._store.update(gpu.uuid, retry_at=now)
            except Problem:
                pass  # It is in the GPU's state, which says when to try again.

    def _try(self, gpu: DeviceState, snapshot: NodeSnapshot, *, is_automatic: bool) -> None:
        """Raises Busy if the reset cannot begin yet, and any other Problem if it has failed."""
        if snapshot.mode == Mode.YIELDING:
            raise Busy(f"another plugin hands out this node's GPUs: {snapshot.why}")
        if gpu.usable is None:
            raise Busy(f"NVML does not list it: {snapshot.why if not snapshot.scan.gpus else 'reboot the node'}")
        steps = GpuReset(machine=self._machine, scan=snapshot.scan, gpu=gpu.usable.gpu)
        admin_claims = self._admin_claims(gpu, snapshot)
        is_begun = self._store.get(gpu.uuid).to_restore is not None
        if is_automatic and not (is_begun or self._restraint.allows(gpu, len(snapshot.gpus))):
            raise Busy("the fleet's brake has not allowed that")
        self._pause_monitors(gpu, snapshot, admin_claims)
        with self._hardware.kept_for_reset(steps.gpu):
            self._pause_monitors(gpu, snapshot, self._admin_claims(gpu, snapshot))
            with self._monitor.watchers.keep_closed(gpu.uuid):
                before = self._store.get(gpu.uuid)
                try:
                    self._run(gpu, steps, before)
                except Problem as problem:
                    self._failed(gpu, snapshot, before, problem)
                    raise Problem(str(problem)) from problem  # Never Busy, since the try has counted.
                self._monitor.note_reset(gpu.uuid)
                recent = tuple(at for at in before.reset_at if clock.now() - at < _DAY)
                self._store.put(
                    gpu.uuid, replace(before.ended(), reset_at=(*recent, clock.now()) if is_automatic else ())
                )
        log.info("%s has been reset, and has passed its test", gpu.name)
        self.counts[gpu.name, "ok"] += 1
        self._timeline.add(gpu.uuid, Happening.RESET_DONE, gpu.name, "it has passed its test")

    def _pause_monitors(self, gpu: DeviceState, snapshot: NodeSnapshot, admin_claims: list[Claim]) -> None:
        try:
            self._monitors.pause(gpu, admin_claims)
        except LettingGo as letting_go:
            if time.monotonic() <= self._waits_end.setdefault(gpu.uuid, time.monotonic() + self._monitor_seconds):
                self._letting_go.add(gpu.uuid)
                raise
            self._failed(gpu, snapshot, self._store.get(gpu.uuid), refusal := ResetRefused(str(letting_go)))
            raise refusal from letting_go

    def _admin_claims(self, gpu: DeviceState, snapshot: NodeSnapshot) -> list[Claim]:
        """Raises Busy if anybody else has the GPU."""
        claims, is_resumed = [], self._store.get(gpu.uuid).to_restore is not None
        for record in self._reservations.records():
            uid = record.claim.uid
            has_gpu = gpu.name in map(gpu_of, record.devices) and self._reservations.is_prepared(uid)
            # A prepare that has been waiting for an unfinished reset has reserved the GPU, and has no container.
            if has_gpu and (not is_resumed or self._checkpoint.specs.has(uid)):
                if not all(allocated.admin_access for allocated in record.allocated_devices):
                    raise DeviceHeld(f"claim {record.claim} has it")
                claims.append(record.claim)
        if self._orphans.uses_any(lambda device: gpu_of(device) == gpu.name):
            raise Busy("a container of a deleted pod still has it")
        for name, taken in self._conflicts.taken(snapshot.scan).items():
            if gpu_of(name) == gpu.name:
                raise Busy(taken.why)
        return claims

    def _run(self, gpu: DeviceState, steps: GpuReset, before: ResetState) -> None:
        set_up = before.to_restore or self._set_up_of(steps)
        if not (before.to_restore or steps.gpu.is_described or set_up.mig.enabled):
            log.warning("%s does not tell its MIG layout, and none is on record: if it has one, make it anew", gpu.name)
        state = replace(before, to_restore=set_up, progress="being reset", tries=before.tries + 1, needs=None)
        self._store.put(gpu.uuid, state)
        log.warning("resetting %s (%s)", gpu.name, gpu.uuid)
        self._timeline.add(gpu.uuid, Happening.RESET_STARTED, gpu.name, f"try {state.tries}")
        steps.reset(set_up)
        self._next_step(gpu, "reset, and being set up again")
        steps.restore_mig(set_up.mig)
        steps.restore_power_limit(set_up.power_limit)
        self._next_step(gpu, "reset, and being tested")
        try:
            self._test(steps)
        except Problem:
            self._store.update(gpu.uuid, failed_test=True)
            raise
        # The GPU must not return with the devices or the minor that a scan found in the middle of all this.
        self._scanner.look_again(urgently=True)
        self._scanner.fresh(Deadline(_SCAN_SECONDS, lambda: not self._stopping.is_set()))

    def _set_up_of(self, steps: GpuReset) -> GpuSetUp:
        reading, last = steps.read(), self._monitor.last_set_up(steps.gpu.uuid)
        is_persistent = last.is_persistent if reading.failure else reading.is_persistent
        mig = steps.gpu.mig if steps.gpu.is_described else last.mig
        return GpuSetUp(is_persistent, mig, reading.power_limit or last.power_limit)

    def _next_step(self, gpu: DeviceState, progress: str) -> None:
        if self._stopping.is_set():
            raise NotActive
        self._store.update(gpu.uuid, progress=progress)

    def _test(self, steps: GpuReset) -> None:
        end = time.monotonic() + (self._settings.fabric_seconds or 0)
        while awaits_fabric(reading := self._read_patiently(steps)) and time.monotonic() < end:
            self._wait_a_poll()
        # Under FABRIC_MODE=1 a GPU that is not in use has not joined its fabric, and no kernel can run on it.
        is_outside_fabric = self._settings.fabric_seconds is None and awaits_fabric(reading)
        for symptom in symptoms(replace(reading, fabric_state=None) if is_outside_fabric else reading, most_nvlinks=0):
            if symptom.health == Health.UNHEALTHY or symptom.code in _MEMORY_SYMPTOMS:
                raise Problem(f"afterwards, {symptom.without_advice}")
        if not is_outside_fabric:
            steps.run_kernel()

    def _read_patiently(self, steps: GpuReset) -> Reading:
        """As in polling, one failed reading proves nothing."""
        for _ in range(POLLS_TO_FAIL - 1):
            if not (reading := steps.read()).failure:
                return reading
            self._wait_a_poll()
        return steps.read()

    def _wait_a_poll(self) -> None:
        if self._stopping.wait(self._settings.poll_seconds):
            raise NotActive

    def _test_after_reboot(self, gpu: DeviceState, snapshot: NodeSnapshot) -> None:
        if gpu.usable:
            steps = GpuReset(machine=self._machine, scan=snapshot.scan, gpu=gpu.usable.gpu)
            with self._hardware.kept_for_reset(steps.gpu):
                try:
                    self._test(steps)
                except Problem as problem:
                    self._give_up(gpu, Cure.REPLACE, f"it fails its test even after a reboot: {problem}")
                else:
                    self._store.put(gpu.uuid, self._store.get(gpu.uuid).ended())

    def _failed(self, gpu: DeviceState, snapshot: NodeSnapshot, before: ResetState, problem: Problem) -> None:
        log.warning("the reset of %s failed: %s", gpu.name, problem)
        self.counts[gpu.name, "error"] += 1
        self._timeline.add(gpu.uuid, Happening.RESET_FAILED, gpu.name, str(problem))
        state = self._store.get(gpu.uuid)
        if isinstance(problem, ResetRefused):
            state = replace(state, to_restore=before.to_restore)
        if not (state.to_restore or _outages(gpu, snapshot)):
            # It was in service, and nothing has been done to it. A pending remap can wait.
            is_pending = gpu.verdict.code == REMAP_PENDING
            self._store.put(
                gpu.uuid, replace(before, retry_at=clock.now() + _DAY, progress="") if is_pending else before
            )
            return
        tries = before.tries + 1
        wait = self._settings.settle_seconds * 2 ** (tries - 1)
        progress = f"that was try {tries} of {MOST_TRIES}"
        state = replace(state, tries=tries, retry_at=clock.now() + wait, failure=str(problem), progress=progress)
        self._store.put(gpu.uuid, replace(state, needs=before.needs))
        if isinstance(problem, ResetUnsupported):
            self._give_up(gpu, Cure.REBOOT, str(problem))

    def _give_up(self, gpu: DeviceState, needs: Cure, why: str, cause: str = "") -> None:
        state = self._store.get(gpu.uuid)
        if gpu.outage and not (state.to_restore or state.needs):
            why = f"{gpu.verdict.without_advice}; {why}"
        self._store.update(gpu.uuid, needs=needs, cause=cause, failure=why, progress="")


def _outages(gpu: DeviceState, snapshot: NodeSnapshot) -> list[Outage]:
    """Its own, and those of its MIG instances."""
    instances = (instance for instance in snapshot.instances.values() if instance.uuid == gpu.uuid)
    return [device.outage for device in (gpu, *instances) if device.outage]
