"""Hands on the workers' evidence under one lock, and keeps the verdicts current. Only the active driver has one."""

import logging
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import filterfalse

from draplugin.gpu.client import Evidence
from draplugin.gpu.kernel_log import Bookmark, KernelLog
from draplugin.gpu.model import ComputeMode, Event, Failure, MigState, Reading
from draplugin.gpu.reset import GpuSetUp
from draplugin.gpu.scanner import GpuScanner, Machine, Scan, UsableGpu
from draplugin.health.damper import Damper
from draplugin.health.histories import Histories, instance_key, is_instance_key
from draplugin.health.history import (
    FABRIC_SECONDS,
    after_program_error,
    after_reset,
    after_silence,
    after_test,
    gpus_of,
    in_boot,
    verdict,
)
from draplugin.health.intake import EventIntake
from draplugin.health.model import Finding, Health, Identity, Outage
from draplugin.health.overrides import Overrides, OverrideStore
from draplugin.health.polls import GRACE_SECONDS, Polls
from draplugin.health.store import HistoryStore
from draplugin.health.usage import UsageTracker
from draplugin.health.watchers import Assignment, Watchers
from draplugin.health.xids import XidPolicy
from draplugin.loops import Loop, Signal
from draplugin.storage import clock
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

_NO_ACCESS = "NVML may not open it; check its /dev/nvidia* file, and that the driver runs privileged"


@dataclass(frozen=True)
class HealthSettings:
    xids: XidPolicy = field(default_factory=XidPolicy)
    poll_seconds: float = 5
    settle_seconds: float = 60
    evict: bool = False
    node_condition: bool = False
    # None if a GPU is usable without joining its NVLink fabric.
    fabric_seconds: float | None = FABRIC_SECONDS
    auto_reset: bool = False
    # Evictions and resets are only reported.
    dry_run: bool = False
    # None if only a suspected GPU is tested.
    test_idle_seconds: float | None = None


@dataclass(frozen=True)
class HealthSnapshot:
    """The verdicts by UUID or `instance_key`, with the scan and the overrides that they are based on."""

    scan: Scan
    overrides: Overrides
    verdicts: dict[str, Finding]
    outages: dict[str, Outage] = field(default_factory=dict)
    identities: dict[str, Identity] = field(default_factory=dict)
    # The UUIDs of those whose compute mode lets nobody use them.
    prohibited: frozenset[str] = frozenset()


class HealthMonitor:
    """Its owner starts `loops`, and reads `latest` after each `changed`."""

    def __init__(
        self,
        *,
        settings: HealthSettings,
        machine: Machine,
        folder: SafeDir,
        boot_id: str,
        scanner: GpuScanner,
        overrides: OverrideStore,
    ) -> None:
        self._settings = settings
        self._boot_id = boot_id
        self._scanner = scanner
        self._overrides = overrides
        self._stalls = machine.stalls
        self._store = HistoryStore(folder)
        stored, self._cleared_up_to = self._store.load()
        self._histories = Histories(stored, boot_id, settings.settle_seconds, settings.fabric_seconds)
        # By UUID. A `gpu clear` leaves it, since the next one needs it too.
        self._addresses = {uuid: history.pci_bus_id for uuid, history in stored.items()}
        bookmark = self._store.bookmark(boot_id)
        self._kernel_log = KernelLog(machine.own_dev / "kmsg", bookmark or Bookmark(boot_id))
        self._intake = EventIntake(self._histories, settings.xids, self._kernel_log, scanner)
        if bookmark is None:
            self._intake.complete_first_release_histories()
        self._histories.regrade(settings.xids)
        # For the owner to take, after each `sighted`.
        self.sightings, self.sighted = self._intake.sightings, self._intake.sighted
        self._damper = Damper()
        self._polls: defaultdict[str, Polls] = defaultdict(Polls)
        # These two are by UUID, as last polled.
        self.compute_modes: dict[str, int] = {}
        self._mig_instances: dict[str, list[int] | None] = {}
        self._told_only_polled: set[str] = set()
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        # None until every GPU has been read once or has timed out, so that a restart changes no verdict.
        self.latest: HealthSnapshot | None = None
        self.changed = Signal()
        self.usage = UsageTracker()
        self.watchers = Watchers(machine=machine, poll_seconds=settings.poll_seconds, handler=self)
        self.loop = Loop(
            "judging the GPUs' health", self._step, longest_retry=1, wake_on=[scanner.changed, overrides.changed]
        )
        self.loops = [*self.watchers.loops, self.loop]

    def stop(self) -> None:
        self.loop.stop()
        self.watchers.stop()
        self._kernel_log.close()
        with suppress(OSError):
            self._save()

    def forget_instance(self, uuid: str, instance: int) -> None:
        """Its faults end with it, and its ID will be used again."""
        with self._lock:
            self._apply_kernel_log()
            self._histories.by_key.pop(instance_key(uuid, instance), None)
        self.loop.wake()

    def last_set_up(self, uuid: str) -> GpuSetUp:
        """For a GPU that no longer tells."""
        history = self._histories.of(uuid)
        return GpuSetUp(bool(history.is_persistent), history.mig, history.power_limit)

    def note_reset(self, uuid: str) -> None:
        """The GPU has been reset and has passed its test."""
        with self._lock:
            self._apply_kernel_log()
            self._histories.by_key[uuid] = after_reset(self._histories.of(uuid), clock.now())
            for key in self._histories.instances_of(uuid):
                del self._histories.by_key[key]
            self._polls[uuid].read_until = time.monotonic()
            self._polls[uuid].expect_in(self._settings.poll_seconds)
        self._update()
        self._save()

    def note_test(self, uuid: str, failure: str | None) -> None:
        """The GPU has been tested. A pass lifts a suspicion, and a failure is a fault that a reset may cure."""
        with self._lock:
            history = in_boot(self._histories.of(uuid), self._boot_id)
            self._histories.by_key[uuid] = after_test(history, failure, clock.now())
        self._update()
        self.loop.wake()

    def note_program_error(self, uuid: str, workload: str) -> list[str]:
        """Returns the UUIDs of the GPUs on which this workload has lately had one."""
        with self._lock:
            histories = self._histories.by_key | {uuid: self._histories.of(uuid)}
            self._histories.by_key = histories = after_program_error(histories, uuid, workload, clock.now())
            gpus = gpus_of(workload, histories, clock.now())
        self.loop.wake()
        return gpus

    def on_evidence(self, evidence: Evidence, next_in: float) -> None:
        readings = {uuid: item for uuid, item in evidence.items() if isinstance(item, Reading)}
        with self._lock:
            for uuid, item in evidence.items():
                if isinstance(item, Event):
                    self._intake.from_nvml(uuid, item)
            # Those with the most NVLinks first, since the others are compared with them.
            for uuid in sorted(readings, key=lambda uuid: -(readings[uuid].nvlinks_up or 0)):
                self._on_reading(uuid, readings[uuid], next_in)
        self.loop.wake()

    def _on_reading(self, uuid: str, reading: Reading, next_in: float) -> None:
        self._note_usage(uuid, reading, next_in)
        if reading.failure == Failure.NO_ACCESS:
            self._polls[uuid].fall_silent(_NO_ACCESS)
            self._scanner.look_again()
            return
        if reading.failure == Failure.NOT_LISTED:
            self._scanner.look_again()  # A scan tells a lost GPU from one that was taken away.
            return
        if reading.failure == Failure.STALLED and (gpu := self._histories.gpus.get(uuid)):
            self._stalls.add(gpu.minor)
            self._scanner.look_again()
            reading = replace(reading, failure=Failure.LOST)
        if reading.compute_mode is not None:
            self.compute_modes[uuid] = reading.compute_mode
        if self._polls[uuid].note(reading, next_in):
            self._histories.apply_reading(uuid, reading)
            instances = reading.mig_instances
            if reading.failure is None and self._mig_instances.setdefault(uuid, instances) != instances:
                self._mig_instances[uuid] = instances
                self._scanner.look_again()
        if reading.has_events is False and uuid not in self._told_only_polled:
            self._told_only_polled.add(uuid)
            log.warning("NVML reports no XIDs for %s, so it is only polled", uuid)

    def _note_usage(self, uuid: str, reading: Reading, next_in: float) -> None:
        if reading.failure:
            self.usage.forget(uuid)
        elif reading.usage:
            finding = self.latest.verdicts.get(uuid) if self.latest else None
            has_failed = finding is not None and finding.health == Health.UNHEALTHY
            self.usage.note(uuid, reading.usage, valid_for=next_in + GRACE_SECONDS, has_failed=has_failed)

    def on_failure(self, gpus: tuple[UsableGpu, ...], reason: str) -> None:
        with self._lock:
            for usable in gpus:
                self.usage.forget(usable.gpu.uuid)
                self._polls[usable.gpu.uuid].fall_silent(reason)
        self._scanner.look_again()  # A scan finds out whether one GPU is the cause.
        self.loop.wake()

    def _apply_kernel_log(self) -> None:
        heard = {usable.gpu.uuid for usable in self.watchers.listened_to if self._polls[usable.gpu.uuid].was_read}
        if self._intake.from_kernel_log(heard, self._overrides.latest.clears):
            self.watchers.check_now()

    def _update(self) -> None:
        with self._lock:
            before, scan, overrides = self.latest, self._scanner.latest, self._overrides.latest
            if scan is None:
                return
            self._addresses |= {usable.gpu.uuid: usable.gpu.pci_bus_id for usable in scan.gpus}
            self._apply_clears(overrides)
            self._apply_kernel_log()
            verdicts = self._judge(scan)
            self.watchers.assign(self._assignment(scan, overrides))
            if verdicts is not None and (health := self._snapshot(scan, overrides, verdicts)) != before:
                self.latest = health
        if self.latest is not before:
            self.changed.notify()

    def _snapshot(self, scan: Scan, overrides: Overrides, verdicts: dict[str, Finding]) -> HealthSnapshot:
        judged = {key: history for key, history in self._histories.by_key.items() if key in verdicts}
        # A reboot may have cured a fault, which shows only once NVML answers.
        of_this_boot = {key: history for key, history in judged.items() if history.boot_id == self._boot_id}
        return HealthSnapshot(
            scan,
            overrides,
            self._damper.damped(verdicts),
            outages={key: outage for key, history in of_this_boot.items() if (outage := history.outage)},
            identities={key: history.identity for key, history in judged.items()},
            prohibited=frozenset(uuid for uuid, mode in self.compute_modes.items() if mode == ComputeMode.PROHIBITED),
        )

    def _step(self) -> float:
        self._update()
        # This comes last, so that a fault is reported even if the disk is full.
        self._save()
        # Each reading wakes this loop. Waiting a little longer than a poll spares a second wake-up beside it.
        return min(self._settings.poll_seconds * 1.1, GRACE_SECONDS)

    def _save(self) -> None:
        with self._saving:
            with self._lock:
                histories, cleared = dict(self._histories.by_key), self._cleared_up_to
                bookmark = self._kernel_log.bookmark()
            self._store.save(histories, cleared, bookmark)

    def _apply_clears(self, overrides: Overrides) -> None:
        for uuid, serial in overrides.clears.items():
            if serial > self._cleared_up_to:
                log.info("forgetting the past of %s, as the operator asked", uuid)
                for key in (uuid, *self._histories.instances_of(uuid)):
                    self._histories.by_key.pop(key, None)
                    self._damper.forget(key)
                self._kernel_log.take([self._addresses.get(uuid)], before=serial / 1000 - clock.after_boot(0))
                self._polls[uuid].start_anew()
                self.watchers.check_now()
        self._cleared_up_to = max(self._cleared_up_to, *overrides.clears.values(), 0)

    def _judge(self, scan: Scan) -> dict[str, Finding] | None:
        """None while a first reading is still to come."""
        histories, now, settle = self._histories, clock.now(), self._settings.settle_seconds
        passed_over = histories.apply_scan(scan)
        instances = filter(is_instance_key, histories.by_key)
        verdicts = {key: verdict(histories.of(key), None, now, settle) for key in instances}
        for uuid in (histories.gpus.keys() | histories.by_key.keys()) - verdicts.keys() - passed_over:
            if (gpu := histories.gpus.get(uuid)) and gpu.minor not in self._stalls.minors:
                silence = self._polls[uuid].silence(self._settings.poll_seconds)
                if not (silence or self._polls[uuid].was_read):
                    return None
            else:
                silence = self._note_absence(uuid, scan)
            if silence:
                histories.by_key[uuid] = after_silence(histories.of(uuid))
            verdicts[uuid] = verdict(histories.of(uuid), silence, now, settle)
        return verdicts

    def _note_absence(self, uuid: str, scan: Scan) -> str | None:
        """Returns what explains it. If nothing does, the GPU is lost."""
        self._polls[uuid].start_anew()
        self.usage.forget(uuid)
        if not scan.driver_version:
            return "; ".join(scan.troubles)
        if not (fault := scan.set_up_fault(uuid, self._histories.of(uuid).pci_bus_id)):
            self._histories.apply_reading(uuid, Reading(failure=Failure.LOST))
        return fault

    def _assignment(self, scan: Scan, overrides: Overrides) -> Assignment:
        # A cordon is how an operator gets any GPU free for a reset.
        def is_closed(usable: UsableGpu) -> bool:
            return usable.gpu.uuid in overrides.cordons or self._histories.of(usable.gpu.uuid).needs_reset

        # A change of MIG instances needs no new listener.
        gpus = [replace(usable, gpu=replace(usable.gpu, mig=MigState())) for usable in scan.gpus]
        gpus = [usable for usable in gpus if usable.gpu.minor not in self._stalls.minors]
        listened_to, closed = tuple(filterfalse(is_closed, gpus)), tuple(filter(is_closed, gpus))
        libcuda = None if self._settings.fabric_seconds is None else scan.libcuda
        return Assignment(scan.library, listened_to, closed, libcuda=libcuda)
