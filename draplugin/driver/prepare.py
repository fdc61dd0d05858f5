"""Prepares one claim: learn its devices, reserve them, record that, set up the hardware, and write the CDI spec.

A release can come at any moment, from another process, and waits for nothing. So a prepare keeps its hold
open and looks at it last: if the hold has gone, the prepare takes back all that it wrote.
"""

import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from draplugin.claims.cdi import spec_names
from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.holds import OpenHold, Released
from draplugin.claims.model import Claim, Grant, PreparedDevice
from draplugin.claims.records import PIECED_TOGETHER, Record
from draplugin.cluster.api import ApiError
from draplugin.cluster.claims import Allocation
from draplugin.driver.catalog import Catalog, gpu_of
from draplugin.driver.config import configured
from draplugin.driver.devices import capacities_of
from draplugin.driver.hardware import Hardware
from draplugin.driver.holders import Holders, Room
from draplugin.driver.stragglers import Stragglers
from draplugin.errors import Busy, NotActive, Problem
from draplugin.gpu.edits import device_edits
from draplugin.gpu.scanner import Scan
from draplugin.paths import unwritable
from draplugin.timing import Backoff, Deadline

log = logging.getLogger(__name__)

_API_SECONDS = 5
# With a record to fall back on, the API server gets one short chance to say that something has changed.
_RECHECK_SECONDS = 1


@dataclass(frozen=True)
class Preparer:
    checkpoint: Checkpoint
    holders: Holders
    stragglers: Stragglers
    hardware: Hardware
    node_name: str
    boot_id: str
    read_allocation: Callable[[Claim, float], Allocation]
    scan: Callable[[Deadline], Scan]
    catalog: Callable[[Scan], Catalog]
    rival: Callable[[Scan], str | None]
    # Raises if one of the GPUs is too unhealthy for this claim, or is not ready yet.
    check_health: Callable[[Allocation, Deadline], None]
    # How many shares each device has, if they are counted.
    shares: int | None = None
    # Set when another driver takes over: prepares that are waiting give up, and are passed on to it.
    closing: threading.Event = field(default_factory=threading.Event)
    # By GPU UUID, who holds it through another install.
    held_elsewhere: Callable[[], Mapping[str, str]] = dict

    def prepare(self, claim: Claim, deadline: Deadline) -> tuple[PreparedDevice, ...]:
        claim.check()
        with (
            self.holders.only_one_on(claim.uid, deadline.remaining()),
            self.checkpoint.holds.opened(claim.uid) as hold,
        ):
            earlier = self.holders.record(claim.uid)
            # A record from under another hold may be of an allocation that has since been released.
            trusted = earlier if earlier and earlier.hold == hold.stamp else None
            allocation = self._allocation(claim, trusted, hold, deadline)
            if earlier and earlier.devices != {grant.device for grant in allocation.grants}:
                self.holders.forget(claim.uid)
            grants = configured(allocation)
            scan = self.scan(deadline)
            self._once_free(claim, partial(self.check_health, allocation, deadline), 0.5, hold, deadline)
            self._check_known(grants, scan)
            if trusted and trusted.grants == grants:
                # The sweep writes down the new boot ID, so that a full disk cannot keep a pod from restarting.
                self.holders.update(dataclasses.replace(trusted, boot_id=self.boot_id))
                self._equip(claim, grants, scan, hold, deadline)
            elif rival := self.rival(scan):
                raise Problem(rival)
            else:
                self._prepare_anew(record := Record(claim, grants, self.boot_id, hold.stamp), scan, hold, deadline)
                self.stragglers.note(record, allocation.pods.keys())
        log.info("prepared claim %s with %s", claim, ", ".join(grant.device for grant in grants))
        names = spec_names(grants)
        return tuple(self._answer(claim, grant, names[grant]) for grant in grants)

    def restore(self, uid: str, scan: Scan) -> None:
        """Put a prepared claim's files right: a container restarts from its spec, with no new prepare."""
        with self.holders.only_one_on(uid, 0), self.checkpoint.holds.opened(uid) as hold:
            record = self.holders.record(uid)
            if record and record.hold in (hold.stamp, PIECED_TOGETHER):
                if not self.checkpoint.records.matches(record):
                    self._write_record(record)
                if not self._is_anothers_now(record, scan):
                    self._write_spec(uid, self._spec(uid, record.grants, scan), hold)
                elif self.checkpoint.specs.has(uid):
                    self.checkpoint.specs.remove(uid)
                    log.warning("claim %s has lost its device, so its containers cannot restart", record.claim)

    def secure_hooks(self, uid: str) -> None:
        """Unlike `restore`, this works with NVML down or the claim's GPU lost."""
        with self.holders.only_one_on(uid, 0), self.checkpoint.holds.opened(uid) as hold:
            if spec := self.checkpoint.specs.with_hook_env(uid):
                self._write_spec(uid, spec, hold)

    def _prepare_anew(self, record: Record, scan: Scan, hold: OpenHold, deadline: Deadline) -> None:
        uid, catalog = record.claim.uid, self.catalog(scan)

        def room(device: str) -> Room:
            return Room(capacities_of(catalog.devices[device]).get("memory", math.inf), self.shares or math.inf)

        may_be_in_use = self.holders.record(uid) is not None
        # After a force-deletion the scheduler reallocates a GPU while the old container still runs.
        self._once_free(
            record.claim, lambda: self.holders.take(record, catalog.overlapping, room), 0.05, hold, deadline
        )
        try:
            held = [grant.device for grant in record.grants if not grant.admin_access]
            in_the_way = [other for device in held for other in (device, *catalog.overlapping(device))]
            self._once_free(record.claim, partial(self.stragglers.check, record.claim, in_the_way), 0.5, hold, deadline)
            self._write_record(record)
            # After the record, so that of two installs that prepare at once, at least one sees the other.
            self._once_free(record.claim, partial(self._check_not_held_elsewhere, held, catalog), 0.5, hold, deadline)
            self._equip(record.claim, record.grants, scan, hold, deadline)
        except Problem:
            if not may_be_in_use:
                self.holders.forget(uid)
                with suppress(Problem):  # It is tried again in the background.
                    self.hardware.undo_unwanted(scan, catalog)
            raise

    def _equip(self, claim: Claim, grants: tuple[Grant, ...], scan: Scan, hold: OpenHold, deadline: Deadline) -> None:
        catalog, was_changed = self.catalog(scan), bool(self.hardware.changes())
        for grant in grants:
            self._once_free(
                claim,
                partial(self.hardware.set_up, scan, catalog, grant, deadline.remaining() / 2, hold),
                0.5,
                hold,
                deadline,
            )
        if was_changed or self.hardware.changes():
            scan = self.scan(deadline)  # A change of MIG mode can change the GPU's minor.
            self._restore_neighbours(claim.uid, grants, scan)
        self._write_spec(claim.uid, self._spec(claim.uid, grants, scan), hold)

    def _check_not_held_elsewhere(self, devices: list[str], catalog: Catalog) -> None:
        others = self.held_elsewhere()
        for device in devices:
            if holder := others.get(catalog.devices[device].usable.gpu.uuid):
                raise Busy(f"{gpu_of(device)} is still held by {holder}: it is free once its pods have stopped")

    def _is_anothers_now(self, record: Record, scan: Scan) -> bool:
        """Whether its spec, which cannot be renewed, may name a GPU or a MIG instance that is not the claim's."""
        catalog = self.catalog(scan)
        for grant in record.grants:
            if device := catalog.devices.get(grant.device):
                if device.is_dynamic and not grant.admin_access and not self.hardware.has_instance(device):
                    return True
            elif gpu_of(grant.device) in catalog.gpus and not grant.admin_access:
                return True  # The GPU has been partitioned anew.
        if record.devices <= catalog.devices.keys():
            return False
        own = set(map(gpu_of, record.devices))
        others = {f"/dev/{usable.node.name}" for name, usable in catalog.gpus.items() if name not in own}
        return not others.isdisjoint(self.checkpoint.specs.device_nodes(record.claim.uid))

    def _restore_neighbours(self, uid: str, grants: tuple[Grant, ...], scan: Scan) -> None:
        """A new MIG instance may have the ID of one that another claim lost in a reset."""
        gpus = {gpu_of(grant.device) for grant in grants if gpu_of(grant.device) != grant.device}
        for other in self.holders.records() if gpus else ():
            if other.claim.uid != uid and gpus & set(map(gpu_of, other.devices)):
                with suppress(Problem):
                    self.restore(other.claim.uid, scan)

    def _check_known(self, grants: tuple[Grant, ...], scan: Scan) -> None:
        catalog = self.catalog(scan)
        for grant in grants:
            if grant.device not in catalog.devices:
                raise Problem(_unknown_device(grant.device, catalog, scan))
            if catalog.devices[grant.device].is_monitor and not grant.admin_access:
                raise Problem(f"{grant.device} is only for monitoring: set adminAccess in the request")

    def _spec(self, uid: str, grants: tuple[Grant, ...], scan: Scan) -> bytes:
        self._check_known(grants, scan)
        devices = self.catalog(scan).devices
        edits = {grant: device_edits(self.hardware.nodes(devices[grant.device], grant), scan.hook) for grant in grants}
        return self.checkpoint.specs.render(uid, scan.common_edits, edits)

    def _allocation(self, claim: Claim, trusted: Record | None, hold: OpenHold, deadline: Deadline) -> Allocation:
        backoff = Backoff(2)
        while True:
            try:
                seconds = _RECHECK_SECONDS if trusted else min(_API_SECONDS, deadline.remaining() / 4)
                return self.read_allocation(claim, seconds)
            except ApiError as error:
                if trusted:
                    return Allocation(trusted.grants)
                self._wait(backoff.next(), hold, deadline, Problem(f"cannot read the claim: {error}"))

    def _once_free(
        self, claim: Claim, action: Callable[[], None], interval: float, hold: OpenHold, deadline: Deadline
    ) -> None:
        said = ""
        while True:
            try:
                return action()
            except Busy as busy:
                if said != (said := str(busy)):
                    log.info("claim %s is waiting: %s", claim, said)
                self._wait(interval, hold, deadline, busy)

    def _wait(self, seconds: float, hold: OpenHold, deadline: Deadline, otherwise: Problem) -> None:
        if not deadline.wait(seconds):
            raise otherwise
        if self.closing.is_set():
            raise NotActive
        if hold.is_gone():
            raise Released

    def _write_record(self, record: Record) -> None:
        try:
            self.checkpoint.records.write(record)
        except OSError as error:
            raise unwritable(self.checkpoint.folder.path, error, "--kubelet-dir") from error

    def _write_spec(self, uid: str, spec: bytes, hold: OpenHold) -> None:
        specs = self.checkpoint.specs
        try:
            specs.write(uid, spec)
        except OSError as error:
            raise unwritable(specs.folder.path, error, "--cdi-dir") from error
        if hold.is_gone():
            self.holders.forget(uid)
            raise Released

    def _answer(self, claim: Claim, grant: Grant, name_in_spec: str) -> PreparedDevice:
        # Pods name the request, never the subrequest that satisfied it.
        request = grant.request.partition("/")[0]
        cdi_id = self.checkpoint.specs.device_id(claim.uid, name_in_spec)
        return PreparedDevice((request,), self.node_name, grant.device, (cdi_id,), grant.share)


def _unknown_device(device: str, catalog: Catalog, scan: Scan) -> str:
    if scan.troubles:
        return f"{device!r} is not usable on this node: {'; '.join(scan.troubles)}"
    existing = (name for name, each in catalog.devices.items() if not (each.is_dynamic or each.is_monitor))
    return (
        f"this node has no device {device!r}, only {', '.join(existing)}: "
        "delete the pod, so that its claim is allocated again"
    )
