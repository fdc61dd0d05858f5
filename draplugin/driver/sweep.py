"""Compares what the node remembers with the truth, again and again, so that a lost call or write heals."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from draplugin.claims.holds import Released
from draplugin.claims.model import Claim
from draplugin.claims.records import PIECED_TOGETHER, Record
from draplugin.cluster.api import ApiError
from draplugin.cluster.claims import NotAllocated
from draplugin.driver.prepare import Preparer
from draplugin.errors import Busy, Problem
from draplugin.gpu.scanner import Scan
from draplugin.kubelet.ledger import read_ledger
from draplugin.kubelet.server import CALL_SECONDS
from draplugin.logs import Notice
from draplugin.paths import NodePaths
from draplugin.timing import Due, Loop

log = logging.getLogger(__name__)

_FULL_SWEEP_SECONDS = 30
_API_SECONDS = 5


class Sweeper:
    def __init__(self, paths: NodePaths, preparer: Preparer, latest_scan: Callable[[], Scan | None]) -> None:
        self._paths = paths
        self._preparer = preparer
        self._checkpoint = preparer.checkpoint
        self._holders = preparer.holders
        self._latest_scan = latest_scan
        self._swept_with: Scan | None = None
        self._next_full_sweep = 0.0
        self._notice = Notice(log)
        self._corrected: set[str] = set()
        self._unsecured = Notice(log)
        self._due = Due(_FULL_SWEEP_SECONDS, paths.claims)
        self.loop = Loop("sweeping", self._round)

    def _round(self) -> float:
        scan = self._latest_scan()
        if scan is not self._swept_with or time.monotonic() > self._next_full_sweep:
            self._swept_with, self._next_full_sweep = scan, time.monotonic() + _FULL_SWEEP_SECONDS
            self.secure_hooks()
            self.free_abandoned(self._checkpoint.holds.uids())
            self._note_pods()
            self._correct_adopted()
            if scan:
                self.restore_held(scan)
        elif contested := set(self._holders.contested):
            self._holders.contested -= contested
            self.free_abandoned(contested, contested=True)
            self._correct_adopted()
        self._preparer.stragglers.save()
        if self._due.is_due():
            self.forget_released()
            self._due.done()
        return 1

    def _note_pods(self) -> None:
        """For pods that joined a claim after its prepare, or under an earlier driver."""
        for uid, entry in (read_ledger(self._paths) or {}).items():
            if entry.grants and (record := self._holders.record(uid)):
                self._preparer.stragglers.note(record, entry.pod_uids)

    def _correct_adopted(self) -> None:
        """The kubelet's file does not say which devices are admin access, and those must block nobody."""
        adopted = {record.claim.uid for record in self._holders.records() if record.hold == PIECED_TOGETHER}
        self._corrected &= adopted
        for uid in adopted - self._corrected:
            with suppress(Problem), self._holders.only_one_on(uid, 0):
                if (record := self._holders.record(uid)) and record.claim.name and record.hold == PIECED_TOGETHER:
                    grants = self._preparer.read_allocation(record.claim, _API_SECONDS).grants
                    admin = {grant.device for grant in grants} - {g.device for g in grants if not g.admin_access}
                    marked = (replace(g, admin_access=g.admin_access or g.device in admin) for g in record.grants)
                    self._holders.correct(replace(record, grants=tuple(marked)))
                    self._corrected.add(uid)

    def forget_released(self) -> None:
        for uid in self._checkpoint.unheld() | (self._holders.uids() - self._checkpoint.holds.uids()):
            with suppress(Busy), self._holders.only_one_on(uid, 0):
                if not self._holders.has_hold(uid):
                    self._holders.forget(uid)

    def secure_hooks(self) -> None:
        """Gives an environment to the hooks in specs that an earlier release wrote."""
        specs = self._checkpoint.specs
        self._unsecured.say(_renew(filter(specs.with_hook_env, specs.uids()), self._preparer.secure_hooks))

    def restore_held(self, scan: Scan) -> None:
        self._notice.say(_renew(self._holders.uids(), partial(self._preparer.restore, scan=scan)))

    def free_abandoned(self, uids: set[str], *, contested: bool = False) -> None:
        """Release claims whose unprepare will never come. An outage of the API server frees nothing."""
        for uid in self._not_owed(uids):
            with suppress(Busy, ApiError), self._holders.only_one_on(uid, 0):
                # The ledger is read again last: the kubelet lists a claim there before it asks for it.
                if self._is_abandoned(uid, contested) and self._not_owed({uid}):
                    self._checkpoint.release(uid)
                    log.warning("released claim %s, which the kubelet and the API no longer have here", Claim(uid))

    def _not_owed(self, uids: set[str]) -> set[str]:
        ledger = read_ledger(self._paths) if uids else None
        return set() if ledger is None else uids - ledger.keys()

    def _is_abandoned(self, uid: str, contested: bool) -> bool:
        record, stamp = self._holders.record(uid), self._checkpoint.holds.stamp(uid)
        if stamp is None:
            return False
        if record is None:
            # It holds no GPU, and its prepare is long over.
            return time.time() - stamp / 1e9 > 2 * CALL_SECONDS
        if not record.claim.name:
            # It cannot be looked up, but the API has spoken if it gave the GPU to another claim.
            return contested
        return not self._still_allocated(record)

    def _still_allocated(self, record: Record) -> bool:
        try:
            allocation = self._preparer.read_allocation(record.claim, _API_SECONDS)
        except NotAllocated:
            return False
        return {grant.device for grant in allocation.grants} == record.devices


def _renew(uids: Iterable[str], renew: Callable[[str], None]) -> str:
    """Goes on past a claim that fails, and returns what failed."""
    failures = []
    for uid in sorted(uids):
        try:
            with suppress(Busy, Released):
                renew(uid)
        except Problem as problem:
            failures.append(f"cannot renew the files of claim {uid}: {problem}")
    return "; ".join(failures)
