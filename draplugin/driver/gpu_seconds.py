"""Adds up each namespace's allocated and busy GPU-seconds. A scrape only reads the sums."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.claims.records import Record
from draplugin.driver.devices import Device, gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.snapshot import NodeSnapshot
from draplugin.driver.state import NodeState
from draplugin.loops import UNTIL_WOKEN

# A namespace that has had no GPU for this long loses its series.
_KEEP_SECONDS = 86400


class Totals(NamedTuple):
    allocated: float = 0
    busy: float = 0
    counted_at: float = 0


@dataclass(frozen=True)
class _Use:
    namespace: str
    device: str
    # Of the device. Where those of one device add up to more than all of it, they are scaled down.
    part: float
    since: float


class GpuSeconds:
    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._state = state
        self._observer = observer
        self._is_on = bool(state.context.settings.metrics_port)
        # It is replaced and never modified, so any thread may read it.
        self.by_namespace: dict[str, Totals] = {}
        self._counted_at = time.monotonic()
        # By claim, or by device plugin's pod and device.
        self._uses: dict[str, list[_Use]] = {}
        self._prepared: deque[tuple[Record, float]] = deque()
        # It keeps those that NVML no longer lists, as during a pause.
        self._devices: dict[str, Device] = {}

    def note_prepared(self, claim: Claim) -> None:
        """A claim may come and go between two steps."""
        if self._is_on and (record := self._state.reservations.record(claim.uid)):
            self._prepared.append((record, time.monotonic()))

    def step(self) -> float:
        """It runs whenever a pod changes, so a use that has ended is counted until now."""
        if not self._is_on or (snapshot := self._observer.snapshot()) is None:
            return UNTIL_WOKEN
        self._devices |= snapshot.catalog.devices
        prepared = [self._prepared.popleft() for _ in range(len(self._prepared))]
        now, current = time.monotonic(), dict(self._current(snapshot))
        uses = current | {record.claim.uid: self._of_claim(record, at) for record, at in prepared} | self._uses
        self._count([use for its in uses.values() for use in its], now)
        self._uses, self._counted_at = current, now
        return self._state.context.health.poll_seconds if current else UNTIL_WOKEN

    def _count(self, uses: Iterable[_Use], now: float) -> None:
        elapsed = now - self._counted_at
        seconds = [(use, use.part * max(0, min(elapsed, now - use.since))) for use in uses]
        per_device: dict[str, float] = defaultdict(float)
        for use, its in seconds:
            per_device[use.device] += its
        totals = {name: each for name, each in self.by_namespace.items() if now - each.counted_at < _KEEP_SECONDS}
        for use, its in seconds:
            allocated = its and its * self._size(use.device) * min(1, elapsed / per_device[use.device])
            before = totals.get(use.namespace, Totals())
            busy = allocated * self._utilization(use.device)
            totals[use.namespace] = Totals(before.allocated + allocated, before.busy + busy, now)
        self.by_namespace = totals

    def _current(self, snapshot: NodeSnapshot) -> Iterator[tuple[str, list[_Use]]]:
        reservations = self._state.reservations
        for record in reservations.records():
            uid = record.claim.uid
            if (since := reservations.reserved_at(uid)) and self._state.checkpoint.holds.has(uid):
                yield uid, self._of_claim(record, since)
        for device, taken in snapshot.taken.items():
            for pod in taken.pods:
                since = time.monotonic() - (time.time() - (pod.started_at or time.time()))
                yield f"{pod.uid}/{device}", [_Use(pod.namespace, device, 1, since)]

    def _of_claim(self, record: Record, since: float) -> list[_Use]:
        return [_Use(record.claim.namespace, held.device, self._part(held), since) for held in record.held_devices]

    def _part(self, allocated: AllocatedDevice) -> float:
        """The larger of its parts of the shares and of the memory. One that books neither counts as all."""
        shares, device = self._state.context.sharing.shares, self._devices.get(allocated.device)
        memory = device and (device.profile.capacities["memory"] if device.profile else device.usable.gpu.memory_bytes)
        of_shares = allocated.shares / shares if isinstance(shares, int) else 0
        return max(of_shares, allocated.memory / memory if memory else 0) or 1

    def _size(self, name: str) -> float:
        """A MIG instance is its part of the GPU's compute slices."""
        if (device := self._devices.get(name)) is None or device.profile is None:
            return gpu_of(name) == name
        slices = device.static[1].compute_slices if device.static else device.profile.compute_slices
        return slices / max(profile.compute_slices for profile in device.usable.gpu.mig_profiles)

    def _utilization(self, name: str) -> float:
        """NVML has it only for a whole GPU that is not in MIG mode."""
        seen = (device := self._devices.get(name)) and self._state.monitor.usage.current(device.usable.gpu.uuid)
        return (seen.usage.utilization or 0) / 100 if seen else 0
