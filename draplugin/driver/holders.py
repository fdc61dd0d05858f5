"""Who has which GPU: the active driver's copy of the records, and the locks that keep it true.

Releases happen behind its back, in any process. So an entry counts only while its hold exists.
"""

import logging
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import Claim, is_uid
from draplugin.claims.records import PIECED_TOGETHER, Record
from draplugin.claims.sealed import Damaged
from draplugin.errors import Problem
from draplugin.kubelet.ledger import Entry

log = logging.getLogger(__name__)


class Busy(Problem):
    pass


class Holders:
    def __init__(self, checkpoint: Checkpoint, ledger: dict[str, Entry]) -> None:
        self._checkpoint = checkpoint
        self._records: dict[str, Record] = {}
        self._by_device: dict[str, set[str]] = {}
        # Held claims that stood in another's way.
        self.contested: set[str] = set()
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

    def take(self, record: Record) -> None:
        """Reserve all of the record's GPUs, or none."""
        with self._lock:
            for device in sorted(record.exclusive_devices):
                for uid in self._by_device.get(device, set()) - {record.claim.uid}:
                    if self._checkpoint.holds.has(uid):
                        self.contested.add(uid)
                        raise Busy(
                            f"{device} is still held by claim {self._records[uid].claim}: "
                            "it is free once the pods of that claim have stopped"
                        )
                    self._forget(uid)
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

    def _add(self, record: Record) -> None:
        self._records[record.claim.uid] = record
        for device in record.exclusive_devices:
            self._by_device.setdefault(device, set()).add(record.claim.uid)

    def _drop(self, uid: str) -> None:
        self.contested.discard(uid)
        if record := self._records.pop(uid, None):
            for device in record.exclusive_devices:
                self._by_device[device].discard(uid)

    def _read(self, uid: str) -> Record | None:
        try:
            return self._checkpoint.records.read(uid)
        except Damaged as damage:
            log.warning("setting aside the record of claim %s: %s", uid, damage)
            with suppress(OSError):
                self._checkpoint.records.set_aside(uid)
            return None

    def _piece_together(self, uid: str, entry: Entry | None) -> Record | None:
        """A container can only have what the spec or the kubelet says. The next prepare asks the API."""
        grants = self._checkpoint.specs.grants(uid) or (entry.grants if entry else ())
        return Record(entry.claim if entry else Claim(uid), grants, "", PIECED_TOGETHER) if grants else None
