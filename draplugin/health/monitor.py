"""Feeds evidence into each GPU's history, and keeps the verdicts current. Only the active driver has one."""

import logging
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse

from draplugin.gpu.client import Evidence
from draplugin.gpu.kernel_log import NVSWITCHES, Bookmark, KernelLog, LoggedXid
from draplugin.gpu.model import ComputeMode, Event, EventKind, Failure, Gpu, MigState, Reading
from draplugin.gpu.reset import GpuSetUp
from draplugin.gpu.scanner import GpuScanner, Machine, Scan, UsableGpu
from draplugin.health.filters import Damper, Echoes
from draplugin.health.history import (
    FABRIC_SECONDS,
    Expected,
    History,
    after_event,
    after_reading,
    after_regrading,
    after_reset,
    after_silence,
    after_test,
    in_boot,
    verdict,
)
from draplugin.health.model import Finding, Health, Identity, Outage
from draplugin.health.overrides import Overrides, OverrideStore
from draplugin.health.store import HistoryStore
from draplugin.health.suspects import after_program_error, gpus_of
from draplugin.health.usage import UsageTracker
from draplugin.health.watchers import Assignment, Watchers
from draplugin.health.xids import PROGRAM_ERRORS, SIDE_EFFECTS, XidPolicy
from draplugin.logs import ChangeLogger
from draplugin.storage import clock
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import Loop, Signal

log = logging.getLogger(__name__)

# How late a reading may be before its GPU's health is Unknown.
_GRACE_SECONDS = 10
_SILENT = "NVML has stopped answering; see whether nvidia-smi works on the node"
_NO_ACCESS = "NVML may not open it; check its /dev/nvidia* file, and that the driver runs privileged"
# A query fails now and then on a good GPU. So an error that names no fault counts only at this many polls in a row.
POLLS_TO_FAIL = 3
_MOST_SIGHTINGS = 64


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


def instance_key(uuid: str, instance: int) -> str:
    """A MIG instance has a history of its own, under this, from the first event that is attributed to it."""
    return f"{uuid}/{instance}"


@dataclass(frozen=True)
class Sighting:
    """An XID that may be traced to a pod."""

    uuid: str
    event: Event
    # On the steady clock.
    at: float
    pid: int | None = None
    process: str = ""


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
        self._mig_instances: dict[str, list[int] | None] = {}
        # By UUID, those of the latest scan.
        self._gpus: dict[str, Gpu] = {}
        self._store = HistoryStore(folder)
        self._histories, self._cleared_up_to = self._store.load()
        self._stalls = machine.stalls
        bookmark = self._store.bookmark(boot_id) or Bookmark(boot_id)
        self._kernel_log = KernelLog(machine.own_dev / "kmsg", bookmark.sequence, bookmark.backlog)
        # By UUID. A `gpu clear` leaves it, since the next one needs it too.
        self._addresses = {uuid: history.pci_bus_id for uuid, history in self._histories.items()}
        if self._store.bookmark(boot_id) is None:
            self._complete_first_release_histories()
        for key, history in self._histories.items():
            regraded = partial(settings.xids.regraded, in_instance="/" in key)
            current = history if history.boot_id == boot_id else replace(history, concern=None)
            self._histories[key] = after_regrading(current, regraded, clock.now(), settings.settle_seconds)
        # For the owner to take, after each `sighted`.
        self.sightings: deque[Sighting] = deque(maxlen=_MOST_SIGHTINGS)
        self.sighted = Signal()
        self._echoes, self._damper = Echoes(), Damper()
        # By UUID, as last polled.
        self.compute_modes: dict[str, int] = {}
        # By UUID: when the last reading expires, and the reason to give for Unknown after that.
        self._evidence: dict[str, tuple[float, str]] = {}
        self._was_read: set[str] = set()
        self._read_until: dict[str, float] = {}
        self._failed_polls: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._state_logs: dict[str, ChangeLogger] = {}
        # None until every GPU has been read once or has timed out, so that a restart changes no verdict.
        self.latest: HealthSnapshot | None = None
        self.changed = Signal()
        self.usage = UsageTracker()
        self.watchers = Watchers(machine=machine, poll_seconds=settings.poll_seconds, handler=self)
        self.loop = Loop(
            "judging the GPUs' health", self._step, longest_retry=1, wake_on=[scanner.changed, overrides.changed]
        )
        self.loops = [*self.watchers.loops, self.loop]

    def _complete_first_release_histories(self) -> None:
        """It kept only a GPU's first fault. The later ones matter if that gets a new grade, and the log has them."""
        self._kernel_log.read()
        uuids = {address: uuid for uuid, address in self._addresses.items()}
        for xid in self._kernel_log.take({xid.pci_bus_id for xid in self._kernel_log.backlog}):
            history = self._history(uuid := uuids.get(xid.pci_bus_id, ""))
            finding = self._settings.xids.judge(xid.event) if xid.event.instance is None else None
            # A fault is noted a moment after it is logged.
            is_later = clock.after_boot(xid.seconds_after_boot) > history.failed_at - 1
            if history.fault and is_later and finding and finding.health == Health.UNHEALTHY:
                self._histories[uuid] = after_event(history, finding, clock.now(), self._settings.settle_seconds)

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
            self._histories.pop(instance_key(uuid, instance), None)
        self.loop.wake()

    def last_set_up(self, uuid: str) -> GpuSetUp:
        """For a GPU that no longer tells."""
        history = self._history(uuid)
        return GpuSetUp(bool(history.is_persistent), history.mig, history.power_limit)

    def note_reset(self, uuid: str) -> None:
        """The GPU has been reset and has passed its test."""
        with self._lock:
            self._apply_kernel_log()
            self._histories[uuid] = after_reset(self._history(uuid), clock.now())
            for key in self._instances_of(uuid):
                del self._histories[key]
            self._read_until[uuid] = time.monotonic()
            self._evidence[uuid] = (time.monotonic() + self._settings.poll_seconds + _GRACE_SECONDS, _SILENT)
        self._update()
        self._save()

    def note_test(self, uuid: str, failure: str | None) -> None:
        """The GPU has been tested. A pass lifts a suspicion, and a failure is a fault that a reset may cure."""
        with self._lock:
            self._histories[uuid] = after_test(in_boot(self._history(uuid), self._boot_id), failure, clock.now())
        self._update()
        self.loop.wake()

    def note_program_error(self, uuid: str, workload: str) -> list[str]:
        """Returns the UUIDs of the GPUs on which this workload has lately had one."""
        with self._lock:
            histories = self._histories | {uuid: self._history(uuid)}
            self._histories = histories = after_program_error(histories, uuid, workload, clock.now())
            gpus = gpus_of(workload, histories, clock.now())
        self.loop.wake()
        return gpus

    def _sight(self, sighting: Sighting) -> None:
        number = sighting.event.number if sighting.event.kind == EventKind.XID else None
        if number in PROGRAM_ERRORS or (sighting.pid and number not in SIDE_EFFECTS):
            self.sightings.append(sighting)
            self.sighted.notify()

    def _instances_of(self, uuid: str) -> list[str]:
        return [key for key in self._histories if key.startswith(f"{uuid}/")]

    def _history(self, uuid: str) -> History:
        return self._histories.get(uuid) or History(self._boot_id)

    def on_evidence(self, evidence: Evidence, next_in: float) -> None:
        readings = {uuid: item for uuid, item in evidence.items() if isinstance(item, Reading)}
        with self._lock:
            for uuid, item in evidence.items():
                if isinstance(item, Event) and not self._is_echo("NVML", uuid, item):
                    self._apply_event(uuid, item)
                    if not self._kernel_log.is_open:
                        self._sight(Sighting(uuid, item, clock.now()))
            # Those with the most NVLinks first, since the others are compared with them.
            for uuid in sorted(readings, key=lambda uuid: -(readings[uuid].nvlinks_up or 0)):
                self._on_reading(uuid, readings[uuid], next_in)
        self.loop.wake()

    def _on_reading(self, uuid: str, reading: Reading, next_in: float) -> None:
        self._note_usage(uuid, reading, next_in)
        if reading.failure == Failure.NO_ACCESS:
            self._evidence[uuid] = (0, _NO_ACCESS)
            self._scanner.look_again()
            return
        if reading.failure == Failure.NOT_LISTED:
            self._scanner.look_again()  # A scan tells a lost GPU from one that was taken away.
            return
        if reading.failure == Failure.STALLED and (gpu := self._gpus.get(uuid)):
            self._stalls.add(gpu.minor)
            self._scanner.look_again()
            reading = replace(reading, failure=Failure.LOST)
        if reading.compute_mode is not None:
            self.compute_modes[uuid] = reading.compute_mode
        is_vague = reading.failure not in (None, *Failure)
        self._failed_polls[uuid] = self._failed_polls[uuid] + 1 if is_vague else 0
        # Readings can arrive out of order, and an older one's lower counters would look like a reset.
        if reading.began > self._read_until.get(uuid, 0) and not 0 < self._failed_polls[uuid] < POLLS_TO_FAIL:
            self._read_until[uuid] = reading.ended
            self._apply_reading(uuid, reading)
        if reading.has_events is False:
            state_log = self._state_logs.setdefault(f"{uuid} events", ChangeLogger(log))
            state_log.say(f"NVML reports no XIDs for {uuid}, so it is only polled")
        self._evidence[uuid] = (time.monotonic() + next_in + _GRACE_SECONDS, _SILENT)
        self._was_read.add(uuid)

    def _note_usage(self, uuid: str, reading: Reading, next_in: float) -> None:
        if reading.failure:
            self.usage.forget(uuid)
        elif reading.usage:
            finding = self.latest.verdicts.get(uuid) if self.latest else None
            has_failed = finding is not None and finding.health == Health.UNHEALTHY
            self.usage.note(uuid, reading.usage, valid_for=next_in + _GRACE_SECONDS, has_failed=has_failed)

    def on_failure(self, gpus: tuple[UsableGpu, ...], reason: str) -> None:
        with self._lock:
            for usable in gpus:
                self.usage.forget(usable.gpu.uuid)
            self._evidence |= {usable.gpu.uuid: (0, reason) for usable in gpus}
        self._scanner.look_again()  # A scan finds out whether one GPU is the cause.
        self.loop.wake()

    def _is_echo(self, source: str, uuid: str, event: Event) -> bool:
        return event.kind == EventKind.XID and self._echoes.is_echo(source, uuid, event)

    def _apply_kernel_log(self) -> None:
        if not ((scan := self._scanner.latest) and scan.driver_version):
            self._kernel_log.read()  # Which GPU has an address is known only once NVML answers.
            return
        uuids = {history.pci_bus_id: uuid for uuid, history in self._histories.items()}
        uuids |= {usable.gpu.pci_bus_id: usable.gpu.uuid for usable in scan.gpus}
        is_heard = {usable.gpu.uuid for usable in self.watchers.listened_to} & self._was_read
        # The XIDs of any other address wait for a GPU to show up there, as one that stalls or is excluded may.
        taken = self._kernel_log.take({*uuids, NVSWITCHES} if scan.gpus else uuids)
        concerning = [(uuid, xid) for xid in taken for uuid in self._concerned(xid, uuids, scan)]
        for uuid, xid in concerning:
            # The log's clock drifts, so it is used only for what may be old.
            at = clock.now() if uuid in is_heard else clock.after_boot(xid.seconds_after_boot)
            self._sight(Sighting(uuid, xid.event, at, xid.pid, xid.process))
            if self._is_echo("log", uuid, xid.event):
                continue
            self._apply_event(uuid, xid.event)
            if uuid not in is_heard and (history := self._history(uuid)).fault:
                # A reset since the last reading may have come before this XID, and would pass for its cure.
                self._histories[uuid] = replace(history, counters=None)
                self.watchers.check_now()

    def _concerned(self, xid: LoggedXid, uuids: dict[str | None, str], scan: Scan) -> list[str]:
        if xid.pci_bus_id != NVSWITCHES:
            return [uuids[xid.pci_bus_id]]
        at, clears = clock.after_boot(xid.seconds_after_boot), self._overrides.latest.clears
        # In MIG mode a GPU uses no NVLinks.
        switched = (usable.gpu.uuid for usable in scan.gpus if usable.gpu.has_nvswitch and not usable.gpu.mig.enabled)
        return [uuid for uuid in switched if clears.get(uuid, 0) / 1000 < at]

    def _apply_event(self, uuid: str, event: Event) -> None:
        if finding := self._settings.xids.judge(event):
            key = uuid if event.instance is None else instance_key(uuid, event.instance)
            history = in_boot(self._history(key), self._boot_id)
            self._histories[key] = after_event(history, finding, clock.now(), self._settings.settle_seconds)
        elif event.kind == EventKind.MIG_CHANGED:
            self._scanner.look_again()
        elif event.kind in (EventKind.XID, EventKind.SXID):
            kind = "XID" if event.kind == EventKind.XID else "SXid"
            state_log = self._state_logs.setdefault(f"{uuid} {event.number}", ChangeLogger(log))
            state_log.say(f"{kind} {event.number} on {uuid} does not count against the GPU", logging.INFO)

    def _apply_reading(self, uuid: str, reading: Reading) -> None:
        settle = self._settings.settle_seconds
        expected, history = (
            Expected(self._nvlinks_of_same_model(uuid), self._settings.fabric_seconds),
            self._history(uuid),
        )
        if gpu := self._gpus.get(uuid):
            history = replace(
                history,
                pci_bus_id=gpu.pci_bus_id,
                most_lanes=history.most_lanes if gpu.pci_bus_id == history.pci_bus_id else 0,
                product=gpu.product or history.product,
                serial=gpu.serial or history.serial,
                mig=gpu.mig if gpu.is_described else history.mig,
            )
        self._histories[uuid] = after_reading(history, reading, self._boot_id, clock.now(), settle, expected)
        if reading.failure is None:
            if self._mig_instances.setdefault(uuid, reading.mig_instances) != reading.mig_instances:
                self._mig_instances[uuid] = reading.mig_instances
                self._scanner.look_again()
            present = {instance_key(uuid, instance) for instance in reading.mig_instances or ()}
            for key in self._instances_of(uuid):
                history = self._histories.pop(key)
                if key in present:
                    # Of its GPU's reading, only the signs of a reset concern an instance.
                    counters = Reading(energy=reading.energy, is_persistent=reading.is_persistent)
                    self._histories[key] = after_reading(history, counters, self._boot_id, clock.now(), settle)

    def _nvlinks_of_same_model(self, uuid: str) -> int:
        """Only NVSwitches give each GPU as many. In a mesh, or with bridges, one rightly has fewer than another."""
        if (gpu := self._gpus.get(uuid)) is None or not gpu.has_nvswitch:
            return 0
        return max(
            self._history(other.uuid).most_nvlinks for other in self._gpus.values() if other.product == gpu.product
        )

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
            if verdicts is not None:
                # A reboot may have cured a fault, which shows only once NVML answers.
                judged = {key: each for key, each in self._histories.items() if key in verdicts}
                of_this_boot = {key: each for key, each in judged.items() if each.boot_id == self._boot_id}
                outages = {key: outage for key, history in of_this_boot.items() if (outage := history.outage)}
                identities = {key: history.identity for key, history in judged.items()}
                prohibited = frozenset(u for u, mode in self.compute_modes.items() if mode == ComputeMode.PROHIBITED)
                health = HealthSnapshot(scan, overrides, self._damper.damped(verdicts), outages, identities, prohibited)
                if health != before:
                    self.latest = health
        if self.latest is not before:
            self.changed.notify()

    def _step(self) -> float:
        self._update()
        # This comes last, so that a fault is reported even if the disk is full.
        self._save()
        # Each reading wakes this loop. Waiting a little longer than a poll spares a second wake-up beside it.
        return min(self._settings.poll_seconds * 1.1, _GRACE_SECONDS)

    def _save(self) -> None:
        with self._saving:
            with self._lock:
                histories, cleared = dict(self._histories), self._cleared_up_to
                bookmark = Bookmark(self._boot_id, self._kernel_log.position, tuple(self._kernel_log.backlog))
            self._store.save(histories, cleared, bookmark)

    def _apply_clears(self, overrides: Overrides) -> None:
        for uuid, serial in overrides.clears.items():
            if serial > self._cleared_up_to:
                log.info("forgetting the past of %s, as the operator asked", uuid)
                for key in (uuid, *self._instances_of(uuid)):
                    self._histories.pop(key, None)
                    self._damper.forget(key)
                self._kernel_log.take([self._addresses.get(uuid)], before=serial / 1000 - clock.after_boot(0))
                self._was_read.discard(uuid)
                self._evidence.pop(uuid, None)
                self.watchers.check_now()
        self._cleared_up_to = max(self._cleared_up_to, *overrides.clears.values(), 0)

    def _judge(self, scan: Scan) -> dict[str, Finding] | None:
        """None while a first reading is still to come."""
        self._gpus = {usable.gpu.uuid: usable.gpu for usable in scan.gpus}
        present, passed_over = self._gpus.keys(), self._passed_over(scan)
        for uuid in passed_over:
            # A fault is kept for the day that the GPU is ours again.
            if not (in_boot(self._histories[uuid], self._boot_id).fault or self._histories[uuid].suspicion):
                del self._histories[uuid]
        now, settle = clock.now(), self._settings.settle_seconds
        verdicts = {key: verdict(history, None, now, settle) for key, history in self._histories.items() if "/" in key}
        for uuid in (present | self._histories.keys()) - verdicts.keys() - passed_over:
            silence = None
            if uuid in present and self._gpus[uuid].minor not in self._stalls.minors:
                first_due = (time.monotonic() + self._settings.poll_seconds + _GRACE_SECONDS, _SILENT)
                until, reason = self._evidence.setdefault(uuid, first_due)
                silence = reason if time.monotonic() > until else None
                if not silence and uuid not in self._was_read:
                    return None
            else:
                self._was_read.discard(uuid)
                self._evidence.pop(uuid, None)
                self.usage.forget(uuid)
                if not scan.driver_version:
                    silence = "; ".join(scan.troubles)
                elif not (silence := scan.set_up_fault(uuid, self._history(uuid).pci_bus_id)):
                    self._apply_reading(uuid, Reading(failure=Failure.LOST))
            if silence:
                self._histories[uuid] = after_silence(self._history(uuid))
            verdicts[uuid] = verdict(self._history(uuid), silence, now, settle)
        return verdicts

    def _passed_over(self, scan: Scan) -> set[str]:
        absent = self._histories.keys() - self._gpus.keys()
        return {uuid for uuid in absent if scan.passed_over.keys() & {uuid, self._histories[uuid].pci_bus_id}}

    def _assignment(self, scan: Scan, overrides: Overrides) -> Assignment:
        # A cordon is how an operator gets any GPU free for a reset.
        def is_closed(usable: UsableGpu) -> bool:
            return usable.gpu.uuid in overrides.cordons or self._history(usable.gpu.uuid).needs_reset

        # A change of MIG instances needs no new listener.
        gpus = [replace(usable, gpu=replace(usable.gpu, mig=MigState())) for usable in scan.gpus]
        gpus = [usable for usable in gpus if usable.gpu.minor not in self._stalls.minors]
        listened_to, closed = tuple(filterfalse(is_closed, gpus)), tuple(filter(is_closed, gpus))
        libcuda = None if self._settings.fabric_seconds is None else scan.libcuda
        return Assignment(scan.library, listened_to, closed, libcuda=libcuda)
