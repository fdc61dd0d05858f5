"""Compares our checkpoint with the kubelet's and with the API server every so often, to mend a lost call or write."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from draplugin.claims.holds import Unprepared
from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.claims.records import REBUILT, Record
from draplugin.cluster.api import ApiError
from draplugin.cluster.claims import NotAllocated
from draplugin.cluster.pods import ReadOnlyMounts
from draplugin.driver.prepare.metadata import pod_claim_name
from draplugin.driver.prepare.prepare import Preparer
from draplugin.errors import Busy, Problem
from draplugin.gpu.scanner import GpuScanner, Scan
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.kubelet.protocol import CALL_SECONDS
from draplugin.logs import ChangeLogger
from draplugin.loops import DirtyCheck, Loop, Signal
from draplugin.storage import clock

log = logging.getLogger(__name__)

_FULL_PASS_SECONDS = 30
_API_SECONDS = 5


class Reconciler:
    def __init__(self, preparer: Preparer, scanner: GpuScanner, *, wake_on: Iterable[Signal]) -> None:
        self._preparer = preparer
        self._checkpoint = preparer.checkpoint
        self._paths = paths = preparer.checkpoint.paths
        self._reservations = preparer.reservations
        self._scanner = scanner
        self._last_scan: Scan | None = None
        self._next_full_pass = 0.0
        self._read_only: set[ReadOnlyMounts] = set()
        self._state_log = ChangeLogger(log)
        self._corrected: set[str] = set()
        self._unsecured = ChangeLogger(log)
        self._dirty = DirtyCheck(_FULL_PASS_SECONDS, paths.claims)
        self.loop = Loop("reconciling claims", self._step, wake_on=wake_on)

    def _step(self) -> float:
        scan = self._scanner.latest
        # A pod that joins a shared claim causes no prepare, and may have volumes that the spec must allow for.
        read_only = self._preparer.cache.read_only_mounts() if self._preparer.cache else []
        has_new_volumes, self._read_only = not set(read_only) <= self._read_only, set(read_only)
        if scan is not self._last_scan or has_new_volumes or time.monotonic() > self._next_full_pass:
            self._last_scan, self._next_full_pass = scan, time.monotonic() + _FULL_PASS_SECONDS
            self.secure_hooks()
            self.free_abandoned(self._checkpoint.holds.uids())
            self._note_pods()
            self._correct_adopted()
            if scan:
                self.restore_held(scan)
        elif contested := set(self._reservations.contested):
            self._reservations.contested -= contested
            self.free_abandoned(contested, contested=True)
            self._correct_adopted()
        self._preparer.orphans.save()
        if self._dirty.is_dirty():
            self.forget_unprepared()
            self._dirty.done()
        return 1

    def _note_pods(self) -> None:
        """For pods that joined a claim after its prepare, or under an earlier driver."""
        for uid, entry in (read_kubelet_checkpoint(self._paths) or {}).items():
            if entry.allocated_devices and (record := self._reservations.record(uid)):
                self._preparer.orphans.note(record, entry.pod_uids)

    def _correct_adopted(self) -> None:
        """A rebuilt record may not show admin access, which must block no claim, nor where its metadata files go."""
        adopted = {record.claim.uid for record in self._reservations.records() if record.hold == REBUILT}
        self._corrected &= adopted
        for uid in adopted - self._corrected:
            with suppress(Problem), self._reservations.claim_lock(uid, 0):
                if (record := self._reservations.record(uid)) and record.claim.name and record.hold == REBUILT:
                    allocation = self._preparer.claims.allocation(record.claim, _API_SECONDS)
                    devices = tuple(_completed(each, allocation.allocated_devices) for each in record.allocated_devices)
                    name = pod_claim_name(allocation.annotations) if self._preparer.device_metadata else None
                    self._reservations.correct(replace(record, allocated_devices=devices, pod_claim_name=name))
                    self._corrected.add(uid)

    def forget_unprepared(self) -> None:
        for uid in self._checkpoint.unheld() | (self._reservations.uids() - self._checkpoint.holds.uids()):
            with suppress(Busy), self._reservations.claim_lock(uid, 0):
                self._reservations.restore_or_forget(uid)

    def secure_hooks(self) -> None:
        """Gives an environment to the hooks in specs that an earlier version wrote."""
        specs = self._checkpoint.specs
        self._unsecured.say(_renew(filter(specs.with_hook_env, specs.uids()), self._preparer.secure_hooks))

    def restore_held(self, scan: Scan) -> None:
        self._state_log.say(_renew(self._reservations.uids(), partial(self._preparer.restore, scan=scan)))

    def free_abandoned(self, uids: set[str], *, contested: bool = False) -> None:
        """Unprepare the claims that the kubelet has forgotten. While the API server is down, none is freed."""
        for uid in self._unknown_to_kubelet(uids):
            with suppress(Busy, ApiError), self._reservations.claim_lock(uid, 0):
                # The kubelet's checkpoint is read again last, since it lists a claim there before each prepare.
                if self._is_abandoned(uid, contested) and self._unknown_to_kubelet({uid}):
                    self._checkpoint.unprepare(uid)
                    log.warning("released claim %s, which the kubelet and the API no longer have here", Claim(uid))

    def _unknown_to_kubelet(self, uids: set[str]) -> set[str]:
        kubelet_claims = read_kubelet_checkpoint(self._paths) if uids else None
        return set() if kubelet_claims is None else uids - kubelet_claims.keys()

    def _is_abandoned(self, uid: str, contested: bool) -> bool:
        record, stamp = self._reservations.record(uid), self._checkpoint.holds.stamp(uid)
        if stamp is None:
            return False
        if record is None:
            # It holds no GPU, and its prepare is long over.
            return clock.now() - stamp / 1e9 > 2 * CALL_SECONDS
        if not record.claim.name:
            # With no name it cannot be looked up. But if another claim was allocated its GPU, its allocation has ended.
            return contested
        return not self._still_allocated(record)

    def _still_allocated(self, record: Record) -> bool:
        try:
            allocation = self._preparer.claims.allocation(record.claim, _API_SECONDS)
        except NotAllocated:
            return False
        return {allocated.device for allocated in allocation.allocated_devices} == record.devices


def _completed(rebuilt: AllocatedDevice, in_api: Iterable[AllocatedDevice]) -> AllocatedDevice:
    if not (same := [each for each in in_api if each.device == rebuilt.device]):
        return rebuilt
    request = next((each for each in same if each.share == rebuilt.share), same[0]).request
    is_admin = rebuilt.admin_access or all(each.admin_access for each in same)
    return replace(rebuilt, request=rebuilt.request or request, admin_access=is_admin)


def _renew(uids: Iterable[str], renew: Callable[[str], None]) -> str:
    """Goes on past a claim that fails, and returns what failed."""
    failures = []
    for uid in sorted(uids):
        try:
            with suppress(Busy, Unprepared):
                renew(uid)
        except Problem as problem:
            failures.append(f"cannot renew the files of claim {uid}: {problem}")
    return "; ".join(failures)
