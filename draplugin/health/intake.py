"""Takes in events, such as XIDs, from NVML and from the kernel's log, so that each counts once."""

import logging
import time
from collections import deque
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from draplugin.gpu.kernel_log import NVSWITCHES, KernelLog, LoggedXid
from draplugin.gpu.model import Event, EventKind
from draplugin.gpu.scanner import GpuScanner, Scan
from draplugin.health.histories import Histories
from draplugin.health.history import after_event
from draplugin.health.model import Health
from draplugin.health.xids import PROGRAM_ERRORS, SIDE_EFFECTS, XidPolicy
from draplugin.loops import Signal
from draplugin.storage import clock

log = logging.getLogger(__name__)

_ECHO_SECONDS = 30
_MOST_SIGHTINGS = 64


@dataclass(frozen=True)
class Sighting:
    """An XID that may be traced to a pod."""

    uuid: str
    event: Event
    # On the steady clock.
    at: float
    pid: int | None = None
    process: str = ""


class EventIntake:
    """One thread at a time may use it."""

    def __init__(self, histories: Histories, xids: XidPolicy, kernel_log: KernelLog, scanner: GpuScanner) -> None:
        self._histories = histories
        self._xids = xids
        self._kernel_log = kernel_log
        self._scanner = scanner
        # By UUID and XID, where each that has had no echo came from, and when.
        self._unmatched: dict[tuple[str, int], tuple[str, float]] = {}
        self._told_harmless: set[tuple[str, str, int]] = set()
        self.sightings: deque[Sighting] = deque(maxlen=_MOST_SIGHTINGS)
        self.sighted = Signal()

    def complete_first_release_histories(self) -> None:
        """It kept only a GPU's first fault. The later ones matter if that gets a new grade, and the log has them."""
        self._kernel_log.read()
        histories = self._histories
        uuids = {history.pci_bus_id: uuid for uuid, history in histories.by_key.items()}
        for xid in self._kernel_log.take({xid.pci_bus_id for xid in self._kernel_log.backlog}):
            history = histories.of(uuid := uuids.get(xid.pci_bus_id, ""))
            finding = self._xids.judge(xid.event) if xid.event.instance is None else None
            # A fault is noted a moment after it is logged.
            is_later = clock.after_boot(xid.seconds_after_boot) > history.failed_at - 1
            if history.fault and is_later and finding and finding.health == Health.UNHEALTHY:
                histories.by_key[uuid] = after_event(history, finding, clock.now(), histories.settle_seconds)

    def from_nvml(self, uuid: str, event: Event) -> None:
        if not self._is_echo("NVML", uuid, event):
            self._apply(uuid, event)
            if not self._kernel_log.is_open:
                self._sight(Sighting(uuid, event, clock.now()))

    def from_kernel_log(self, heard: Container[str], clears: Mapping[str, int]) -> bool:
        """`heard` are the UUIDs of the GPUs that NVML tells of. Returns whether another should be read at once."""
        if not ((scan := self._scanner.latest) and scan.driver_version):
            self._kernel_log.read()  # Which GPU has an address is known only once NVML answers.
            return False
        uuids = {history.pci_bus_id: uuid for uuid, history in self._histories.by_key.items()}
        uuids |= {usable.gpu.pci_bus_id: usable.gpu.uuid for usable in scan.gpus}
        needs_reading = False
        # The XIDs of any other address wait for a GPU to show up there, as one that stalls or is excluded may.
        for xid in self._kernel_log.take({*uuids, NVSWITCHES} if scan.gpus else uuids):
            for uuid in _concerned(xid, uuids, scan, clears):
                # The log's clock drifts, so it is used only for what may be old.
                at = clock.now() if uuid in heard else clock.after_boot(xid.seconds_after_boot)
                self._sight(Sighting(uuid, xid.event, at, xid.pid, xid.process))
                if self._is_echo("log", uuid, xid.event):
                    continue
                self._apply(uuid, xid.event)
                if uuid not in heard and (history := self._histories.of(uuid)).fault:
                    # A reset since the last reading may have come before this XID, and would pass for its cure.
                    self._histories.by_key[uuid] = replace(history, counters=None)
                    needs_reading = True
        return needs_reading

    def _is_echo(self, source: str, uuid: str, event: Event) -> bool:
        """An XID arrives twice, from NVML and from the kernel's log, in either order."""
        if event.kind != EventKind.XID:
            return False
        now = time.monotonic()
        first, at = self._unmatched.pop((uuid, event.number), (source, now))
        if first != source and now - at < _ECHO_SECONDS:
            return True
        self._unmatched[uuid, event.number] = (source, now)
        return False

    def _apply(self, uuid: str, event: Event) -> None:
        if finding := self._xids.judge(event):
            self._histories.apply_event(uuid, event.instance, finding)
        elif event.kind == EventKind.MIG_CHANGED:
            self._scanner.look_again()
        elif event.kind in (EventKind.XID, EventKind.SXID):
            kind = "XID" if event.kind == EventKind.XID else "SXid"
            if (uuid, kind, event.number) not in self._told_harmless:
                self._told_harmless.add((uuid, kind, event.number))
                log.info("%s %d on %s does not count against the GPU", kind, event.number, uuid)

    def _sight(self, sighting: Sighting) -> None:
        number = sighting.event.number if sighting.event.kind == EventKind.XID else None
        if number in PROGRAM_ERRORS or (sighting.pid and number not in SIDE_EFFECTS):
            self.sightings.append(sighting)
            self.sighted.notify()


def _concerned(xid: LoggedXid, uuids: Mapping[str | None, str], scan: Scan, clears: Mapping[str, int]) -> list[str]:
    if xid.pci_bus_id != NVSWITCHES:
        return [uuids[xid.pci_bus_id]]
    at = clock.after_boot(xid.seconds_after_boot)
    # In MIG mode a GPU uses no NVLinks.
    switched = (usable.gpu.uuid for usable in scan.gpus if usable.gpu.has_nvswitch and not usable.gpu.mig.enabled)
    return [uuid for uuid in switched if clears.get(uuid, 0) / 1000 < at]
