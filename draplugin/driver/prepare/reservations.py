"""Which claim has which device: the active driver's in-memory copy of the records, and the locks that guard it.

Any process can unprepare a claim without telling the driver. So a reservation counts only while its hold exists.

The driver's locks are taken in this order: a claim's, one GPU's, the health monitor's, and last any object's own, such
as `Reservations._lock`. Only a prepare waits for a claim's lock, and only for that of its own claim. Everyone else
tries it once, which is why they may do so while they hold another.

A record is removed only under the active lock and, while prepares can run, under its claim's lock too. Otherwise the
removal could take a record that a new prepare of that claim has just written.
"""

import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import AllocatedDevice, Claim, is_uid
from draplugin.claims.records import REBUILT, Record
from draplugin.errors import Busy, DeviceHeld, Problem
from draplugin.kubelet.checkpoint import KubeletClaim, is_still_prepared, restore_hold
from draplugin.storage.checksummed import Damaged

log = logging.getLogger(__name__)


# How a claim has a device: None if exclusively, and otherwise the time slice with which it shares it.
_Terms = int | None


class Capacity(NamedTuple):
    """How much of a device there is to share."""

    memory: float
    shares: float


def _terms(allocated: AllocatedDevice) -> _Terms:
    return allocated.time_slice if allocated.share else None


class Reservations:
    def __init__(self, checkpoint: Checkpoint, kubelet_claims: dict[str, KubeletClaim]) -> None:
        self._checkpoint = checkpoint
        self._records: dict[str, Record] = {}
        self._reserved_at: dict[str, float] = {}
        self._by_device: dict[str, dict[_Terms, set[str]]] = {}
        self._claims_per_device: Counter[str] = Counter()
        self._booked: Counter[tuple[str, str]] = Counter()
        # Claims that have blocked another's prepare. The reconciler checks whether they are abandoned.
        self.contested: set[str] = set()
        # Grows with each change of the records.
        self.version = 0
        self._lock = threading.Lock()
        self._claim_locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        for uid, entry in kubelet_claims.items():
            # The kubelet lists it as prepared, by another plugin before us or under a hold that has been lost.
            # If it was in fact unprepared just now, the reconciler unprepares it again.
            if entry.allocated_devices and is_uid(uid):
                with suppress(Problem):
                    checkpoint.hold(uid)
        for uid in checkpoint.holds.uids():
            if record := self._read(uid) or self._rebuild(uid, kubelet_claims.get(uid)):
                self._add(record)

    @contextmanager
    def claim_lock(self, uid: str, seconds: float) -> Iterator[None]:
        """Held to write or remove a claim's record, and to write its spec. An unprepare removes the spec without it."""
        with self._lock:
            lock = self._claim_locks.setdefault(uid, threading.Lock())
        if not lock.acquire(timeout=seconds):
            raise Busy("an earlier prepare of this claim is still running")
        try:
            yield
        finally:
            lock.release()

    def record(self, uid: str) -> Record | None:
        return self._records.get(uid)

    def reserved_at(self, uid: str) -> float | None:
        """When this driver gave the claim its devices, or found that it has them. On the monotonic clock."""
        return self._reserved_at.get(uid)

    def uids(self) -> set[str]:
        with self._lock:
            return set(self._records)

    def records(self) -> list[Record]:
        with self._lock:
            return list(self._records.values())

    def devices(self) -> list[str]:
        """Those that some claim has, or has just had."""
        with self._lock:
            return sorted(name for name, count in self._claims_per_device.items() if count)

    def is_held(self, device: str) -> bool:
        with self._lock:
            return any(self.is_prepared(uid) for uids in self._by_device.get(device, {}).values() for uid in uids)

    def is_prepared(self, uid: str) -> bool:
        """Or being prepared."""
        return self._checkpoint.holds.has(uid) or is_still_prepared(self._checkpoint, uid)

    def restore_or_forget(self, uid: str) -> None:
        """For a claim that may have no hold. The caller has the claim's lock."""
        if self._checkpoint.holds.has(uid):
            return
        if not restore_hold(self._checkpoint, uid):
            self.forget(uid)
            return
        with self._lock:
            if (record := self._records.get(uid)) and (stamp := self._checkpoint.holds.stamp(uid)):
                log.warning("the hold of claim %s was removed, and the kubelet still has it prepared", record.claim)
                self._records[uid] = replace(record, hold=record.hold and stamp)

    def correct(self, record: Record) -> None:
        """Replace a rebuilt record by one that has been completed from the API."""
        with self._lock:
            self._drop(record.claim.uid)
            self._add(record)

    def reserve(
        self, record: Record, overlapping: Callable[[str], list[str]], capacity: Callable[[str], Capacity]
    ) -> None:
        """Reserve all of the record's devices, or none."""
        with self._lock:
            for allocated in record.held_devices:
                for device in (allocated.device, *overlapping(allocated.device)):
                    for terms, uids in self._by_device.get(device, {}).items():
                        if not (device == allocated.device and allocated.share and terms == allocated.time_slice):
                            for uid in uids - {record.claim.uid}:
                                self._make_way(uid, device, terms, allocated)
                if allocated.memory or allocated.shares:
                    self._make_room(record.claim.uid, allocated, capacity(allocated.device))
            self._drop(record.claim.uid)
            self._add(record)

    def room(self, device: str, capacity: Capacity) -> Capacity:
        """What is not booked."""
        with self._lock:
            memory, shares = self._booked[device, "memory"], self._booked[device, "shares"]
        return Capacity(capacity.memory - memory, capacity.shares - shares)

    def update(self, record: Record) -> None:
        """For a change that leaves the GPUs as they are."""
        with self._lock:
            if record.claim.uid in self._records:
                self._records[record.claim.uid] = record

    def forget(self, uid: str) -> None:
        """Drop a claim's reservation, record and spec. The caller holds the claim's lock."""
        with self._lock:
            self._drop(uid)
        # The reconciler tries again to remove any file that is left.
        with suppress(OSError):
            self._checkpoint.forget(uid)

    def _make_way(self, uid: str, device: str, terms: _Terms, allocated: AllocatedDevice) -> None:
        if not self.is_prepared(uid):
            self._drop(uid)  # Its files are left to the reconciler, since removing a synced one takes long.
            return
        self.contested.add(uid)
        holder = self._records[uid].claim
        if device == allocated.device and allocated.share and terms is not None:
            raise Busy(
                f"{device} is shared with claim {holder}, which has another time slice: give both the same config"
            )
        what = device if device == allocated.device else f"{allocated.device} overlaps {device}, which"
        raise DeviceHeld(f"{what} is still held by claim {holder}: it is free once the pods of that claim have stopped")

    def _make_room(self, uid: str, allocated: AllocatedDevice, capacity: Capacity) -> None:
        """The scheduler can overbook a device when it places pods together, or after a force-deletion."""

        def fits() -> bool:
            earlier = self._records[uid].held_devices if uid in self._records else []
            own = [held for held in earlier if held.device == allocated.device]
            memory = self._booked[allocated.device, "memory"] - sum(held.memory for held in own)
            shares = self._booked[allocated.device, "shares"] - sum(held.shares for held in own)
            return memory + allocated.memory <= capacity.memory and shares + allocated.shares <= capacity.shares

        if fits():
            return
        others = set().union(*self._by_device.get(allocated.device, {}).values()) - {uid}
        for unprepared in (other for other in others if not self.is_prepared(other)):
            self._drop(unprepared)
        if (others := others & self._records.keys()) and not fits():
            self.contested |= others
            holder = self._records[min(others)].claim
            raise DeviceHeld(
                f"too much of {allocated.device} is still held by claim {holder} and any others that share it"
            )

    def _book(self, allocated: AllocatedDevice, sign: int) -> None:
        self._booked[allocated.device, "memory"] += sign * allocated.memory
        self._booked[allocated.device, "shares"] += sign * allocated.shares

    def _add(self, record: Record) -> None:
        self._records[record.claim.uid] = record
        self._reserved_at[record.claim.uid] = time.monotonic()
        self.version += 1
        self._claims_per_device.update(record.devices)
        for allocated in record.held_devices:
            self._by_device.setdefault(allocated.device, {}).setdefault(_terms(allocated), set()).add(record.claim.uid)
            self._book(allocated, 1)

    def _drop(self, uid: str) -> None:
        self.contested.discard(uid)
        self._reserved_at.pop(uid, None)
        if record := self._records.pop(uid, None):
            self._claims_per_device.subtract(record.devices)
            for allocated in record.held_devices:
                self._by_device[allocated.device][_terms(allocated)].discard(uid)
                self._book(allocated, -1)

    def _read(self, uid: str) -> Record | None:
        try:
            return self._checkpoint.records.read(uid)
        except Damaged as damage:
            log.warning("setting aside the record of claim %s: %s", Claim(uid), damage)
            with suppress(OSError):
                self._checkpoint.records.set_aside(uid)
            return None

    def _rebuild(self, uid: str, entry: KubeletClaim | None) -> Record | None:
        """A record made from the spec, or else from the kubelet's checkpoint. The next prepare completes it."""
        allocated_devices = self._checkpoint.specs.allocated_devices(uid) or (entry.allocated_devices if entry else ())
        return (
            Record(entry.claim if entry else Claim(uid), allocated_devices, "", REBUILT) if allocated_devices else None
        )
