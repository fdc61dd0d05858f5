"""Who has which GPU: the active driver's copy of the records, and the locks that keep it true.

Releases happen behind its back, in any process. So an entry counts only while its hold exists.
"""

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import Claim, Grant, is_uid
from draplugin.claims.records import PIECED_TOGETHER, Record
from draplugin.claims.sealed import Damaged
from draplugin.errors import Busy, Problem
from draplugin.kubelet.ledger import Entry

log = logging.getLogger(__name__)


# On what terms a claim has a device: None for itself alone, else shared with this time slice.
_Terms = int | None


class Room(NamedTuple):
    """How much of a device there is to share."""

    memory: float
    shares: float


def _terms(grant: Grant) -> _Terms:
    return grant.time_slice if grant.share else None


def _holding(record: Record) -> list[Grant]:
    return [grant for grant in record.grants if not grant.admin_access]


class Holders:
    def __init__(
        self, checkpoint: Checkpoint, ledger: dict[str, Entry], restore_hold: Callable[[str], bool] = lambda uid: False
    ) -> None:
        """`restore_hold` is asked about a claim whose hold has gone, and says whether it is held all the same."""
        self._checkpoint = checkpoint
        self._restore_hold = restore_hold
        self._records: dict[str, Record] = {}
        self._by_device: dict[str, dict[_Terms, set[str]]] = {}
        self._grants: Counter[str] = Counter()
        self._booked: Counter[tuple[str, str]] = Counter()
        # Held claims that stood in another's way.
        self.contested: set[str] = set()
        # Grows with each change of the records.
        self.version = 0
        self._lock = threading.Lock()
        self._claim_locks: weakref.WeakValueDictionary[str, threading.Semaphore] = weakref.WeakValueDictionary()
        for uid, entry in ledger.items():
            # The kubelet says that it is prepared: by a predecessor, or under a hold that has been lost.
            # If it was in fact released this instant, the sweep releases it again.
            if entry.grants and is_uid(uid):
                with suppress(Problem):
                    checkpoint.hold(uid)
        for uid in checkpoint.holds.uids():
            if record := self._read(uid) or self._piece_together(uid, ledger.get(uid)):
                self._add(record)

    @contextmanager
    def only_one_on(self, uid: str, seconds: float) -> Iterator[None]:
        """Whoever writes or removes a claim's record or spec does so in here."""
        with self._lock:
            lock = self._claim_locks.setdefault(uid, threading.Semaphore())
        if not lock.acquire(timeout=seconds):
            raise Busy("an earlier prepare of this claim is still running")
        try:
            yield
        finally:
            lock.release()

    def record(self, uid: str) -> Record | None:
        return self._records.get(uid)

    def uids(self) -> set[str]:
        with self._lock:
            return set(self._records)

    def records(self) -> list[Record]:
        with self._lock:
            return list(self._records.values())

    def devices(self) -> list[str]:
        """Those that some claim has, or has just had."""
        with self._lock:
            return sorted(name for name, count in self._grants.items() if count)

    def is_held(self, device: str) -> bool:
        with self._lock:
            return any(self._has_hold(uid) for uids in self._by_device.get(device, {}).values() for uid in uids)

    def has_hold(self, uid: str) -> bool:
        with self._lock:
            return self._has_hold(uid)

    def _has_hold(self, uid: str) -> bool:
        if self._checkpoint.holds.has(uid):
            return True
        if not self._restore_hold(uid):
            return False
        if (record := self._records.get(uid)) and (stamp := self._checkpoint.holds.stamp(uid)):
            log.warning("the hold of claim %s was removed, and the kubelet still has it prepared", record.claim)
            self._records[uid] = replace(record, hold=record.hold and stamp)
        return True

    def correct(self, record: Record) -> None:
        """For what the API says of a claim that was pieced together."""
        with self._lock:
            self._drop(record.claim.uid)
            self._add(record)

    def take(self, record: Record, overlapping: Callable[[str], list[str]], room: Callable[[str], Room]) -> None:
        """Reserve all of the record's devices, or none."""
        with self._lock:
            for grant in _holding(record):
                for device in (grant.device, *overlapping(grant.device)):
                    for terms, uids in self._by_device.get(device, {}).items():
                        if not (device == grant.device and grant.share and terms == grant.time_slice):
                            for uid in uids - {record.claim.uid}:
                                self._make_way(uid, device, terms, grant)
                if grant.memory or grant.shares:
                    self._make_room(record.claim.uid, grant, room(grant.device))
            self._drop(record.claim.uid)
            self._add(record)

    def update(self, record: Record) -> None:
        """For a change that leaves the GPUs as they are."""
        with self._lock:
            if record.claim.uid in self._records:
                self._records[record.claim.uid] = record

    def forget(self, uid: str) -> None:
        with self._lock:
            self._forget(uid)

    def _forget(self, uid: str) -> None:
        self._drop(uid)
        # What cannot be removed now belongs to no hold, and the sweep tries again.
        with suppress(OSError):
            self._checkpoint.forget(uid)

    def _make_way(self, uid: str, device: str, terms: _Terms, grant: Grant) -> None:
        if not self._has_hold(uid):
            self._forget(uid)
            return
        self.contested.add(uid)
        holder = self._records[uid].claim
        if device == grant.device and grant.share and terms is not None:
            raise Busy(
                f"{device} is shared with claim {holder}, which has another time slice: give both the same config"
            )
        what = device if device == grant.device else f"{grant.device} overlaps {device}, which"
        raise Busy(f"{what} is still held by claim {holder}: it is free once the pods of that claim have stopped")

    def _make_room(self, uid: str, grant: Grant, room: Room) -> None:
        """The scheduler has counted too, but can lose count when it places pods together, or after a force-deletion."""

        def fits() -> bool:
            own = (
                [each for each in _holding(self._records[uid]) if each.device == grant.device]
                if uid in self._records
                else []
            )
            memory = self._booked[grant.device, "memory"] - sum(each.memory for each in own)
            shares = self._booked[grant.device, "shares"] - sum(each.shares for each in own)
            return memory + grant.memory <= room.memory and shares + grant.shares <= room.shares

        if fits():
            return
        others = set().union(*self._by_device.get(grant.device, {}).values()) - {uid}
        for released in (other for other in others if not self._has_hold(other)):
            self._forget(released)
        if (others := others & self._records.keys()) and not fits():
            self.contested |= others
            holder = self._records[min(others)].claim
            raise Busy(f"too much of {grant.device} is still held by claim {holder} and any others that share it")

    def _book(self, grant: Grant, sign: int) -> None:
        self._booked[grant.device, "memory"] += sign * grant.memory
        self._booked[grant.device, "shares"] += sign * grant.shares

    def _add(self, record: Record) -> None:
        self._records[record.claim.uid] = record
        self.version += 1
        self._grants.update(record.devices)
        for grant in _holding(record):
            self._by_device.setdefault(grant.device, {}).setdefault(_terms(grant), set()).add(record.claim.uid)
            self._book(grant, 1)

    def _drop(self, uid: str) -> None:
        self.contested.discard(uid)
        if record := self._records.pop(uid, None):
            self._grants.subtract(record.devices)
            for grant in _holding(record):
                self._by_device[grant.device][_terms(grant)].discard(uid)
                self._book(grant, -1)

    def _read(self, uid: str) -> Record | None:
        try:
            return self._checkpoint.records.read(uid)
        except Damaged as damage:
            log.warning("setting aside the record of claim %s: %s", Claim(uid), damage)
            with suppress(OSError):
                self._checkpoint.records.set_aside(uid)
            return None

    def _piece_together(self, uid: str, entry: Entry | None) -> Record | None:
        """A container can only have what the spec or the kubelet says. The next prepare asks the API."""
        grants = self._checkpoint.specs.grants(uid) or (entry.grants if entry else ())
        return Record(entry.claim if entry else Claim(uid), grants, "", PIECED_TOGETHER) if grants else None
