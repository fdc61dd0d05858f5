"""Prepares one claim: read it, check its devices, reserve them, configure them, and write the CDI spec.

An unprepare can come at any moment, in another process, and does not wait for us. So a prepare keeps the claim's hold
open and checks it last: if the hold has been removed, the prepare removes all that it wrote.
"""

import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from draplugin.claims.cdi import spec_names
from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.holds import OpenHold, Unprepared
from draplugin.claims.model import AllocatedDevice, Claim, PreparedDevice
from draplugin.claims.records import REBUILT, Record
from draplugin.cluster.api import ApiError
from draplugin.cluster.claims import Allocation, ClaimReader
from draplugin.cluster.events import Event
from draplugin.cluster.informer import NodeCache
from draplugin.driver.conflicts import Conflicts
from draplugin.driver.devices import Catalog, DeviceNames, gpu_of
from draplugin.driver.mps.config import MpsSettings, under_settings
from draplugin.driver.mps.daemons import MpsDaemons
from draplugin.driver.mps.requests import RequestBuilder, homes_of
from draplugin.driver.prepare.checks import HealthCheck, check_distinct, unshared_memory
from draplugin.driver.prepare.config import configured, with_gpu_direct
from draplugin.driver.prepare.hardware import Hardware
from draplugin.driver.prepare.metadata import pod_claim_name
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.prepare.reservations import Capacity, Reservations
from draplugin.driver.prepare.spec import SpecBuilder
from draplugin.driver.prepare.waiting import PrepareCall
from draplugin.driver.publish.attributes import capacities_of
from draplugin.errors import DeviceHeld, Problem
from draplugin.gpu.direct import GpuDirect
from draplugin.gpu.scanner import GpuScanner, Scan
from draplugin.mps.daemon_dir import DaemonDir, Request
from draplugin.paths import unwritable
from draplugin.reasons import Reason, tagged
from draplugin.timing import Backoff, Deadline, wait_until

log = logging.getLogger(__name__)

_API_SECONDS = 5
# A repeated prepare can fall back on its record, so it waits only this long for the API server.
_RECHECK_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class Preparer:
    checkpoint: Checkpoint
    reservations: Reservations
    orphans: OrphanContainers
    hardware: Hardware
    claims: ClaimReader
    scanner: GpuScanner
    names: DeviceNames
    conflicts: Conflicts
    health: HealthCheck
    node_name: str
    boot_id: str
    # How many shares each device has, if they are counted.
    shares: int | None = None
    mps: MpsDaemons | None = None
    mps_settings: MpsSettings = field(default_factory=MpsSettings)
    device_metadata: bool = True
    gpu_direct: GpuDirect | None = None
    cache: NodeCache | None = None
    # Tells a claim's pods of something that does not keep them from starting. It must not wait.
    warn: Callable[[Claim, Event], None] = lambda claim, event: None
    # Raises Busy while memory of the claim's devices is in use outside any claim.
    check_clean: Callable[[Record, Scan], None] = lambda record, scan: None
    # Set when another driver takes over: prepares that are waiting give up, and are passed on to it.
    closing: threading.Event = field(default_factory=threading.Event)

    @property
    def _spec_builder(self) -> SpecBuilder:
        shm_dir, read_only = self.mps_settings.shm_dir, self.cache.read_only_mounts() if self.cache else []
        return SpecBuilder(
            self.checkpoint, self.hardware, self.names, self.node_name, shm_dir, read_only, self.gpu_direct
        )

    def prepare(self, claim: Claim, deadline: Deadline) -> tuple[PreparedDevice, ...]:
        claim.check()
        with (
            self.reservations.claim_lock(claim.uid, deadline.remaining()),
            self.checkpoint.holds.opened(claim.uid) as hold,
        ):
            call = PrepareCall(claim, hold, deadline, self.closing)
            allocation, allocated_devices, unchanged = self._read_claim(call)
            scan = self._check(call, allocation, allocated_devices)
            if unchanged:
                # The reconciler writes the new boot ID to disk, so that a full disk cannot keep a pod from restarting.
                self.reservations.update(dataclasses.replace(unchanged, boot_id=self.boot_id))
                self._configure_and_write(call, unchanged, scan)
                with suppress(OSError):  # The driver that began the record may have died before it had synced it.
                    self.checkpoint.records.finish(unchanged)
            else:
                record = self._new_record(call, allocation, allocated_devices)
                with self._reserved(call, record, scan):
                    self._configure_and_write(call, record, scan)
                self.orphans.note(record, allocation.pods.keys())
                for message in unshared_memory(allocation):
                    self.warn(claim, Event("GPUNotShared", message, True, time.time()))
        devices = ", ".join(allocated.device for allocated in allocated_devices)
        log.info("prepared claim %s with %s", claim, tagged(devices, Reason.PREPARED))
        names = spec_names(allocated_devices)
        return tuple(self._prepared_device(claim, allocated, names[allocated]) for allocated in allocated_devices)

    def _read_claim(self, call: PrepareCall) -> tuple[Allocation, tuple[AllocatedDevice, ...], Record | None]:
        """Its allocation, its devices with their configs, and its record if it is already prepared with just those."""
        earlier = self.reservations.record(call.claim.uid)
        # A record that was written under an earlier hold may describe an allocation that has ended since.
        trusted = earlier if earlier and earlier.hold == call.hold.stamp else None
        allocation = self._allocation(call, trusted)
        if earlier and earlier.devices != {allocated.device for allocated in allocation.allocated_devices}:
            self.reservations.forget(call.claim.uid)
        before = trusted.allocated_devices if trusted else ()
        allocation = with_gpu_direct(allocation, before, self.gpu_direct)
        allocated_devices = under_settings(configured(allocation), before, self.mps_settings)
        return allocation, allocated_devices, trusted if before == allocated_devices else None

    def _check(self, call: PrepareCall, allocation: Allocation, allocated_devices: tuple[AllocatedDevice, ...]) -> Scan:
        scan = self.scanner.fresh(call.deadline)
        call.retry_while_busy(self.health.check, allocation, call.deadline)
        self._spec_builder.check_known(allocated_devices, scan)
        if cache := self.cache:
            # The kubelet may have heard of the pod before we have. The spec depends on its volumes.
            wait_until(lambda: not cache.will_soon_have(allocation.pods), _RECHECK_SECONDS, interval=0.005)
        return scan

    def _new_record(
        self, call: PrepareCall, allocation: Allocation, allocated_devices: tuple[AllocatedDevice, ...]
    ) -> Record:
        if conflict := self.conflicts.under_our_name():
            raise Problem(conflict)
        check_distinct(allocation, self.checkpoint.paths.driver_name)
        name = pod_claim_name(allocation.annotations) if self.device_metadata else None
        return Record(call.claim, allocated_devices, self.boot_id, call.hold.stamp, pod_claim_name=name)

    @contextmanager
    def _reserved(self, call: PrepareCall, record: Record, scan: Scan) -> Iterator[None]:
        """Inside this the devices are the claim's, also on disk. A failure gives them back."""
        uid, catalog = record.claim.uid, self.names.catalog(scan)

        def capacity(device: str) -> Capacity:
            return Capacity(capacities_of(catalog.devices[device]).get("memory", math.inf), self.shares or math.inf)

        records, may_be_in_use = self.checkpoint.records, self.reservations.record(uid) is not None
        # This can wait: after a force-deletion the scheduler reallocates a GPU while the old container still runs.
        call.retry_while_busy(self.reservations.reserve, record, catalog.overlapping, capacity, interval=0.05)
        try:
            call.retry_while_busy(self._check_no_orphan, record, catalog, capacity)
            call.retry_while_busy(self._check_no_mps_daemon, record, catalog, interval=0.1)
            self._store(records.write if may_be_in_use else records.begin, record)
            # This comes after the record, so that of two installs that prepare at once, at least one sees the other.
            call.retry_while_busy(self._check_not_taken, record, scan)
            if not may_be_in_use:
                call.retry_while_busy(self.check_clean, record, scan, interval=0.2)
            yield
            self._store(records.finish, record)
            self._check_still_held(uid, call.hold)
        except Problem:
            if not may_be_in_use:
                self.reservations.forget(uid)
                with suppress(Problem):  # It is tried again in the background.
                    if self.mps:
                        self.mps.end(uid)
                    self.hardware.undo_unwanted(scan, catalog)
            raise

    def _configure_and_write(self, call: PrepareCall, record: Record, scan: Scan) -> None:
        """Change the GPUs as the claim needs, wait for any MPS control daemons, and write the CDI spec."""
        uid, catalog, was_changed = record.claim.uid, self.names.catalog(scan), bool(self.hardware.changes())
        for allocated in record.allocated_devices:
            seconds = call.deadline.remaining() / 2
            call.retry_while_busy(self.hardware.set_up, scan, catalog, allocated, seconds, call.hold)
        if was_changed or self.hardware.changes():
            scan = self.scanner.fresh(call.deadline)  # A change of MIG mode can change the GPU's minor.
            self._restore_neighbours(uid, record.allocated_devices, scan)
        if self.mps:
            call.retry_while_busy(self.mps.ensure, uid, self._mps_requests(record, scan), interval=0.05)
        self._write_spec(uid, self._spec_builder.render(record, scan), call.hold)

    def restore(self, uid: str, scan: Scan) -> None:
        """Rewrite a prepared claim's files. A container restarts from its spec, with no new prepare."""
        with self.reservations.claim_lock(uid, 0), self.checkpoint.holds.opened(uid) as hold:
            record = self.reservations.record(uid)
            if record and record.hold in (hold.stamp, REBUILT):
                if not self.checkpoint.records.matches(record):
                    self._store(self.checkpoint.records.write, record)
                if not self._spec_builder.may_name_another_device(record, scan):
                    self._write_spec(uid, self._spec_builder.render(record, scan), hold)
                    if self.mps and not all(home.request() for home in self._homes(record).values()):
                        self.mps.ensure(uid, self._mps_requests(record, scan))
                elif self.checkpoint.specs.has(uid):
                    self.checkpoint.specs.remove(uid)
                    log.warning("claim %s has lost its device, so its containers cannot restart", record.claim)

    def secure_hooks(self, uid: str) -> None:
        """Give the spec's hooks an environment. Unlike `restore`, this works with NVML down or the GPU lost."""
        with self.reservations.claim_lock(uid, 0), self.checkpoint.holds.opened(uid) as hold:
            if spec := self.checkpoint.specs.with_hook_env(uid):
                self._write_spec(uid, spec, hold)

    def _mps_requests(self, record: Record, scan: Scan) -> dict[DaemonDir, Request]:
        if not (homes := self._homes(record)):
            return {}
        self._spec_builder.check_known(record.allocated_devices, scan)
        return RequestBuilder(self.hardware, scan, self.names.catalog(scan)).requests(record.claim, homes)

    def _homes(self, record: Record) -> dict[AllocatedDevice, DaemonDir]:
        return homes_of(self.checkpoint.paths, record.claim.uid, record.allocated_devices)

    def _check_no_orphan(self, record: Record, catalog: Catalog, capacity: Callable[[str], Capacity]) -> None:
        for allocated in record.held_devices:
            device = allocated.device
            self.orphans.check(record.claim, catalog.overlapping(device))
            if not allocated.share:
                self.orphans.check(record.claim, [device])
            else:
                room = self.reservations.room(device, capacity(device))
                self.orphans.check_beside(device, room, is_booked=lambda uid: bool(self.reservations.record(uid)))

    def _check_no_mps_daemon(self, record: Record, catalog: Catalog) -> None:
        if self.mps:
            for allocated in record.held_devices:
                self.mps.check_free(record.claim, allocated, catalog)

    def _check_not_taken(self, record: Record, scan: Scan) -> None:
        if not (taken := self.conflicts.taken(scan)):
            return
        catalog = self.names.catalog(scan)
        for device in (held.device for held in record.held_devices):
            for name in taken.keys() & {device, gpu_of(device), *catalog.overlapping(device)}:
                if conflict := taken[name].conflict:
                    raise Problem(conflict)
                raise DeviceHeld(f"{name} is still held by {taken[name].holders}: it is free once that has ended")

    def _restore_neighbours(self, uid: str, allocated_devices: tuple[AllocatedDevice, ...], scan: Scan) -> None:
        """A new MIG instance may have the ID of one that another claim lost in a reset."""
        gpus = {
            gpu_of(allocated.device) for allocated in allocated_devices if gpu_of(allocated.device) != allocated.device
        }
        for other in self.reservations.records() if gpus else ():
            if other.claim.uid != uid and gpus & set(map(gpu_of, other.devices)):
                with suppress(Problem):
                    self.restore(other.claim.uid, scan)

    def _allocation(self, call: PrepareCall, trusted: Record | None) -> Allocation:
        backoff = Backoff(2)
        while True:
            try:
                seconds = _RECHECK_SECONDS if trusted else min(_API_SECONDS, call.deadline.remaining() / 4)
                return self.claims.allocation(call.claim, seconds)
            except ApiError as error:
                if trusted:
                    return Allocation(trusted.allocated_devices)
                call.wait(backoff.next(), otherwise=Problem(f"cannot read the claim: {error}"))

    def _store(self, step: Callable[[Record], None], record: Record) -> None:
        try:
            step(record)
        except OSError as error:
            raise unwritable(self.checkpoint.folder.path, error, "--kubelet-dir") from error

    def _write_spec(self, uid: str, spec: bytes, hold: OpenHold) -> None:
        specs = self.checkpoint.specs
        try:
            specs.write(uid, spec)
        except OSError as error:
            raise unwritable(specs.folder.path, error, "--cdi-dir") from error
        self._check_still_held(uid, hold)

    def _check_still_held(self, uid: str, hold: OpenHold) -> None:
        if hold.is_gone():
            self.reservations.forget(uid)
            raise Unprepared

    def _prepared_device(self, claim: Claim, allocated: AllocatedDevice, name_in_spec: str) -> PreparedDevice:
        # Pods name the request, never the subrequest that satisfied it.
        request = allocated.request.partition("/")[0]
        cdi_id = self.checkpoint.specs.device_id(claim.uid, name_in_spec)
        return PreparedDevice((request,), self.node_name, allocated.device, (cdi_id,), allocated.share)
