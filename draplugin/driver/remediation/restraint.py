"""What keeps this node from evicting and resetting: the fleet's brake, PodDisruptionBudgets, and a dry run.

Callers ask again every second for as long as they want to act. What nobody has asked for lately is forgotten.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from draplugin.cluster.api import ApiError, unless_gone
from draplugin.cluster.brake import LABEL, REQUEST, BrakeName, NodeLease, Request
from draplugin.cluster.events import Event, EventRecorder
from draplugin.cluster.informer import NodeCache
from draplugin.cluster.pods import PodName
from draplugin.driver.device_state import DeviceState
from draplugin.driver.devices import gpu_of
from draplugin.health.timeline import Happening, Timeline
from draplugin.loops import UNTIL_WOKEN, Loop, Signal
from draplugin.plugin.settings import NodeSettings
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import Backoff, Deadline

log = logging.getLogger(__name__)

# An answer usually takes less, so nobody is told of a shorter wait.
_BRAKED_SECONDS, _KEPT_SECONDS = 5, 15
_LONGEST_POLL_SECONDS = 30
_BRAKED = "its healing waits for the fleet's brake: see 'draplugin brake'"
_Key = TypeVar("_Key")


class _Wishes(Generic[_Key]):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # When each was first and last made.
        self._times: dict[_Key, tuple[float, float]] = {}
        self._lock = threading.Lock()

    def add(self, key: _Key) -> bool:
        """Whether it is new."""
        with self._lock:
            now, earlier = time.monotonic(), self._times.get(key)
            self._times[key] = (earlier[0] if earlier else now, now)
        return not earlier

    def ages(self) -> dict[_Key, float]:
        with self._lock:
            now = time.monotonic()
            self._times = {key: times for key, times in self._times.items() if now < times[1] + self._seconds}
            return {key: now - first for key, (first, _) in self._times.items()}


@dataclass(frozen=True, order=True)
class _Gpu:
    uuid: str
    name: str


class Restraint:
    def __init__(
        self, *, settings: NodeSettings, is_dry_run: bool, cache: NodeCache, recorder: EventRecorder, timeline: Timeline
    ) -> None:
        self.is_dry_run = is_dry_run
        self._settings = settings
        self._brake = BrakeName(*settings.brake) if settings.brake else None
        self._cache = cache
        self._recorder = recorder
        self._timeline = timeline
        self._failed, self._evictions = _Wishes[_Gpu](15), _Wishes[tuple[PodName, _Gpu]](3)
        self._rehearsed = _Wishes[tuple[str, str]](15)
        self._gpu_count = 0
        # None if it is not known what the Lease says, since an earlier driver may have left one.
        self._sent: Request | None = None
        self._granted: frozenset[str] = frozenset()
        # A grant outlives the driver, or each upgrade would make all the fleet's old failures count as new.
        self._file = ChecksummedFile(SafeDir(settings.paths.state), "brake.json")
        self._granted_before: frozenset[str] = frozenset()
        with suppress(msgspec.ValidationError):
            self._granted_before = msgspec.convert(self._file.read().get("granted", []), frozenset[str])
        self._recovered: frozenset[str] = frozenset()
        self._polls, self._next_poll = Backoff(_LONGEST_POLL_SECONDS), Deadline(0)
        # These three are replaced and never modified: UUIDs, the pods that their budgets keep, and by UUID what to
        # show beside its verdict.
        self.braked: frozenset[str] = frozenset()
        self.kept: frozenset[PodName] = frozenset()
        self.remarks: dict[str, str] = {}
        # What a dry run has left undone, by GPU and action.
        self.counts: Counter[tuple[str, str]] = Counter()
        self.changed = Signal()
        self.loop = Loop("asking the fleet's brake", self._step, longest_retry=5)

    def allows(self, device: DeviceState, gpu_count: int) -> bool:
        """False until the brake has answered yes."""
        self._gpu_count = gpu_count
        if self._brake and self._failed.add(_Gpu(device.uuid, gpu_of(device.name))):
            self.loop.wake()
        return self.has_allowed(device.uuid)

    def has_allowed(self, uuid: str) -> bool:
        return self._brake is None or uuid in self._granted

    def note_recovered(self, uuids: Iterable[str]) -> None:
        """The next failure of one of these has to be granted anew."""
        self._recovered = frozenset(uuids)
        if self._recovered & self._granted_before:
            self.loop.wake()

    def evict_within_budget(self, pod: PodName, device: DeviceState) -> None:
        """It may come about later, or never."""
        if self._evictions.add((pod, _Gpu(device.uuid, device.name))):
            self.loop.wake()
        if self._brake is None:
            pod.evict(self._cache.api)

    def rehearse(self, device: DeviceState, action: str, what: str, pods: Iterable[PodName] = ()) -> None:
        """For a dry run. `what` continues "it would"."""
        if self._rehearsed.add((device.uuid, what)):
            self.loop.wake()
            self.counts[gpu_of(device.name), action] += 1
            message = f"dry run: the driver would {what}, since {device.name} has {device.verdict.without_advice}"
            self._tell(_Gpu(device.uuid, device.name), Happening.DRY_RUN, "GPUHealingDryRun", message, pods)

    def _tell(self, gpu: _Gpu, happening: Happening, reason: str, message: str, pods: Iterable[PodName] = ()) -> None:
        log.warning("%s", message)
        self._timeline.add(gpu.uuid, happening, gpu.name, message)
        with suppress(ApiError):
            self._recorder.node_event(event := Event(reason, message, True, time.time()))
            for pod in pods:
                self._recorder.pod_event(pod, event)

    def _step(self) -> float:
        failed, rehearsed, evictions = self._failed.ages(), self._rehearsed.ages(), self._evictions.ages()
        uuids, pods = tuple(sorted(gpu.uuid for gpu in failed)), tuple(sorted(pod for pod, _ in evictions))
        try:
            if self._brake:
                before = tuple(sorted(self._granted_before.intersection(uuids) - self._granted))
                self._ask(self._brake, Request(self._gpu_count, uuids, pods, before) if uuids else Request())
        finally:
            self._remember((self._granted_before | self._granted) - self._recovered)
            braked = [gpu for gpu, age in failed.items() if age > _BRAKED_SECONDS and gpu.uuid not in self._granted]
            self._remark(braked, dict(wish for wish, age in evictions.items() if age > _KEPT_SECONDS), rehearsed)
        if self._granted.issuperset(uuids):
            return 1 if failed or rehearsed or evictions else UNTIL_WOKEN
        return min(self._next_poll.remaining(), 1)

    def _remember(self, granted: frozenset[str]) -> None:
        if granted != self._granted_before:
            self._granted_before = granted
            with suppress(OSError):  # Healing goes on with a full disk.
                self._file.update(granted=sorted(granted))

    def _ask(self, brake: BrakeName, request: Request) -> None:
        api, name, lease = self._cache.api, brake.lease_name(self._settings.node_name), None
        path = f"{brake.leases}/{name}"
        if request == self._sent and (self._granted.issuperset(request.failed) or self._next_poll.remaining()):
            return
        if not request.failed:
            api.delete(path)
        elif request == self._sent:
            lease = api.find(path)
        else:
            self._polls.reset()
        if request.failed and lease is None:
            metadata = {"name": name, "labels": {LABEL: brake.name}, "ownerReferences": self._as_owner()}
            body = {"metadata": metadata | {"annotations": {REQUEST: msgspec.json.encode(request).decode()}}}
            with unless_gone():
                lease = api.request("PATCH", path, body)
            lease = lease or api.request("POST", brake.leases, body)
        self._sent, self._next_poll = request, Deadline(self._polls.next())
        granted = NodeLease.of(brake, lease).granted.intersection(request.failed) if lease else frozenset()
        if granted != self._granted:
            self._granted = granted
            self.changed.notify()

    def _as_owner(self) -> list[dict[str, str]]:
        """So that the Lease goes with an uninstall, or with its node."""
        ours = (pod for pod in self._cache.pods if pod.uid == self._settings.pod_uid)
        return [{"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid} for pod in ours]

    def _remark(self, braked: list[_Gpu], kept: dict[PodName, _Gpu], rehearsed: Iterable[tuple[str, str]]) -> None:
        newly_braked = [gpu for gpu in braked if gpu.uuid not in self.braked]
        newly_kept = kept.keys() - self.kept
        self.braked, self.kept = frozenset(gpu.uuid for gpu in braked), frozenset(kept)
        remarks = dict.fromkeys(self.braked, _BRAKED) | {gpu.uuid: _waits(pod) for pod, gpu in sorted(kept.items())}
        for uuid, what in sorted(rehearsed):
            remarks[uuid] = (
                f"{remarks[uuid]}, and {what}" if uuid in remarks.keys() - self.braked else f"dry run: would {what}"
            )
        if remarks != self.remarks:
            self.remarks = remarks
            self.changed.notify()
        for gpu in newly_braked:
            self._tell(gpu, Happening.BRAKED, "GPUHealingBraked", f"{gpu.name} has failed, and {_BRAKED}")
        for pod in newly_kept:
            message = f"{kept[pod].name} has failed, and {_waits(pod)}"
            self._tell(kept[pod], Happening.EVICTION_WAITS, "GPUEvictionWaits", message, [pod])


def _waits(pod: PodName) -> str:
    return f"the eviction of pod {pod.namespace}/{pod.name} waits: see its PodDisruptionBudget, or delete it"
