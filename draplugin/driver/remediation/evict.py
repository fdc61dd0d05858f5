"""Evicts the pods of a GPU that has failed, as Kubernetes does for a NoExecute taint but with no feature gate."""

import logging
import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

from draplugin.claims.model import Claim
from draplugin.cluster.api import ApiError
from draplugin.cluster.claims import Allocation, NotAllocated
from draplugin.cluster.events import Event, timestamp
from draplugin.cluster.pods import PodName
from draplugin.cluster.types import ObjectReference, Pod
from draplugin.driver.device_state import DeviceState
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.remediation.node_taint import EvictingTaint
from draplugin.driver.snapshot import NodeSnapshot
from draplugin.driver.state import NodeState
from draplugin.driver.taints import seconds_by_annotation, seconds_by_toleration
from draplugin.errors import Problem
from draplugin.health.model import REMAP_PENDING
from draplugin.health.timeline import Happening
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.logs import ChangeLogger
from draplugin.loops import UNTIL_WOKEN, Loop, Signal
from draplugin.storage import clock

log = logging.getLogger(__name__)

REASON = "EvictionByGPUFailure"
_API_SECONDS = 5
_REREAD_SECONDS = 30
# What only polling has found must last this many polls before a pod is evicted for it.
_POLLS_TO_CONFIRM = 2
# Pods that keep landing on one failed device are evicted at intervals that grow from the first of these to the second.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 600


@dataclass
class _Watched:
    """A claim that has, or may have, a failed device."""

    claim: Claim
    first_seen: float
    # As the kubelet lists them. The claim is read again when they change.
    pod_uids: tuple[str, ...] = ()
    # None if it has no device here.
    allocation: Allocation | None = None
    read_at: float = -math.inf
    evicted: set[str] = field(default_factory=set)
    # Those whose eviction has been asked for, and waits for their budget. Each with its failed device.
    asked: dict[PodName, DeviceState] = field(default_factory=dict)
    # Whether the node is to be tainted until it has left its device.
    is_moving: bool = False
    # Whether Kubernetes would do with its pods just what we do.
    suits_kubernetes: bool = False
    complaint: ChangeLogger = field(default_factory=lambda: ChangeLogger(log))


class Evictor:
    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._observer = observer
        self._settings = state.context.health
        self._paths = state.paths
        self._reservations = state.reservations
        self._claims = state.claims
        self._recorder = state.recorder
        self._timeline = state.timeline
        self._node_taint = EvictingTaint(settings=state.context.settings, cache=state.context.cache)
        self._restraint = state.restraint
        self._cache = state.context.cache
        self._started_at = clock.now()
        # By claim UID. It is replaced and never modified, so any thread may read it.
        self._watched: dict[str, _Watched] = {}
        # By device: when pods were last evicted from it, and how long the next must wait after that.
        self._pauses: dict[str, tuple[float, float]] = {}
        # Evicted pods, by GPU.
        self.counts: Counter[str] = Counter()
        self._spared: object = None
        # Notified when an answer of `only_we_evict` may have changed.
        self.changed = Signal()
        signals = [observer.changed, self._cache.pods_changed] if self._settings.evict else [observer.changed]
        self.loop = Loop("evicting the pods of failed GPUs", self._step, longest_retry=5, wake_on=signals)

    def only_we_evict(self, gpu: DeviceState) -> bool:
        """Kubernetes would evict admin access too, and never let a shared claim move.

        It would also overlook the brake, PodDisruptionBudgets and our annotation.
        """
        if not self._restraint.has_allowed(gpu.uuid):
            return True
        device = gpu.name
        uids = {record.claim.uid for record in self._reservations.records() if device in record.devices}
        watched = self._watched
        uids |= {uid for uid, each in watched.items() if device in _devices_of(each.allocation)}
        return not all(uid in watched and watched[uid].suits_kubernetes for uid in uids)

    def stop(self) -> None:
        self.loop.stop()
        with suppress(Problem, OSError):  # The next driver or the shim then does it.
            self._node_taint.remove()

    def _step(self) -> float:
        if (snapshot := self._observer.snapshot()) is None:
            return 1
        failed = [device for device in snapshot.devices if device.outage]
        has_outage = self._settings.evict and bool(failed)
        self._restraint.note_recovered(_recovered(snapshot))
        # A GPU with no pod counts for the brake too.
        for device in failed:
            if has_outage and clock.now() >= self._confirmed_at(device):
                self._restraint.allows(device, len(snapshot.gpus))
        self._watch(snapshot if has_outage else None)
        failures = []
        for watched in self._watched.values():
            try:
                self._handle(watched, snapshot)
            except ApiError as error:
                failures.append(error)  # One claim must not keep the others on their GPUs.
        if (spared := {uid: watched.suits_kubernetes for uid, watched in self._watched.items()}) != self._spared:
            self._spared = spared
            self.changed.notify()
        is_moving = any(watched.is_moving for watched in self._watched.values())
        if not is_moving or self._node_taint.has_expired():
            self._node_taint.remove()
            for watched in self._watched.values():
                watched.is_moving = False
        if failures:
            raise failures[0]
        return 0.3 if is_moving else 1 if self._watched or has_outage else UNTIL_WOKEN

    def _watch(self, snapshot: NodeSnapshot | None) -> None:
        """Those that we have prepared on a failed device, and those whose devices we have not learnt yet."""
        now = clock.now()
        watched = {uid: each for uid, each in self._watched.items() if each.is_moving or each.asked}
        if snapshot:
            listed = read_kubelet_checkpoint(self._paths) or {}
            claims = {uid: entry.claim for uid, entry in listed.items()}
            for record in self._reservations.records():
                if not any((device := snapshot.find(name)) and device.outage for name in record.devices):
                    claims.pop(record.claim.uid, None)
                elif record.claim.name:
                    claims[record.claim.uid] = record.claim
            for uid, claim in claims.items():
                watched[uid] = each = self._watched.get(uid) or _Watched(claim, now)
                if uid in listed and listed[uid].pod_uids != each.pod_uids:
                    each.pod_uids, each.read_at = listed[uid].pod_uids, -math.inf
        self._watched = watched

    def _handle(self, watched: _Watched, snapshot: NodeSnapshot) -> None:
        now = clock.now()
        self._follow_asked(watched, snapshot)
        if watched.is_moving or now > watched.read_at + _REREAD_SECONDS:
            self._read(watched)
        allocation = watched.allocation
        if allocation is None or not (failed := _failed_devices(allocation, snapshot)):
            watched.is_moving = False
            watched.suits_kubernetes = allocation is None
            return
        device = min(failed, key=partial(self._due_at, watched, allocation))
        due_at = self._due_at(watched, allocation, device)
        named = (PodName(watched.claim.namespace, name, uid) for uid, name in allocation.pods.items())
        staying = (pod for pod in named if pod.uid not in watched.evicted)
        pods = [pod for pod in staying if pod not in watched.asked or not self._can_run(pod, device)]
        kept = self._restraint.kept.intersection(watched.asked).difference(pods)
        if kept and allocation.is_shared_by_name:
            watched.is_moving = False  # It cannot move while one pod stays, so neither taint nor eviction would help.
        elif now >= due_at and pods and self._restraint.has_allowed(device.uuid):
            if self._restraint.is_dry_run:
                for pod in pods:
                    self._restraint.rehearse(device, "evict", f"evict pod {pod.namespace}/{pod.name}", [pod])
            else:
                self._evict_claim(watched, allocation, device, pods)
        watched.suits_kubernetes = self._suits_kubernetes(watched, allocation, failed, due_at)

    def _follow_asked(self, watched: _Watched, snapshot: NodeSnapshot) -> None:
        staying = {pod.uid for pod in self._cache.pods if not (pod.is_terminating or pod.has_ended)}
        for pod, device in list(watched.asked.items()):
            if pod.uid not in staying and self._cache.knows_all_pods:
                with suppress(ApiError):
                    self._mark(pod, device)
                self._note_eviction(watched, pod, device)
            elif (current := snapshot.find(device.name)) and current.outage:
                self._ask_for_eviction(pod, device)
            else:
                del watched.asked[pod]

    def _can_run(self, pod: PodName, device: DeviceState) -> bool:
        """If not, its PodDisruptionBudget has nothing left to protect."""
        is_dead = device.usable is None or (device.outage and device.outage.is_dead)
        return not (is_dead or any(own.uid == pod.uid and own.is_unready for own in self._cache.pods))

    def _ask_for_eviction(self, pod: PodName, device: DeviceState) -> None:
        try:
            self._restraint.evict_within_budget(pod, device)
        except ApiError as error:
            if error.status not in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.CONFLICT):
                raise

    def _read(self, watched: _Watched) -> None:
        try:
            watched.allocation = self._claims.allocation(watched.claim, _API_SECONDS)
        except NotAllocated:
            watched.allocation = None
        watched.read_at = clock.now()

    def _confirmed_at(self, device: DeviceState) -> float:
        assert device.outage
        if device.outage.is_from_event:
            return device.outage.since
        # After a boot a GPU may well be missing, or fail its queries, for a moment.
        lasted = device.outage.since + _POLLS_TO_CONFIRM * self._settings.poll_seconds
        return max(lasted, self._started_at + self._settings.settle_seconds)

    def _due_at(self, watched: _Watched, allocation: Allocation, device: DeviceState) -> float:
        assert device.outage
        try:
            annotated = seconds_by_annotation(allocation)
        except Problem as problem:
            watched.complaint.say(f"not evicting the pods of claim {watched.claim}: {problem}")
            return math.inf
        tolerated = self._tolerated(allocation, device)
        return max(self._confirmed_at(device), device.outage.since + max(annotated, tolerated))

    def _tolerated(self, allocation: Allocation, device: DeviceState) -> float:
        return seconds_by_toleration(allocation, device.name, self._paths.driver_name, device.verdict.code)

    def _suits_kubernetes(
        self, watched: _Watched, allocation: Allocation, failed: list[DeviceState], due_at: float
    ) -> bool:
        if any(allocated.admin_access for allocated in allocation.allocated_devices):
            return False
        if all(self._tolerated(allocation, device) == math.inf for device in failed):
            return True
        if allocation.is_shared_by_name and (allocation.pods or watched.evicted):
            return False
        return clock.now() >= due_at and allocation.pods.keys() <= watched.evicted

    def _evict_claim(self, watched: _Watched, allocation: Allocation, device: DeviceState, pods: list[PodName]) -> None:
        assert device.outage
        now = clock.now()
        last, pause = self._pauses.get(device.name, (0, 0))
        # Pods that were there before the last eviction are not replacements, and need not wait.
        is_replacement = last >= device.outage.since and (bool(watched.evicted) or watched.first_seen > last)
        if is_replacement and now < last + pause:
            return
        if allocation.is_shared_by_name:
            watched.is_moving = True
            if not self._node_taint.ensure():
                return
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if is_replacement else _FIRST_PAUSE_SECONDS
        for pod in pods:
            self._evict_pod(watched, pod, device)
        self._pauses[device.name] = (now, pause)

    def _evict_pod(self, watched: _Watched, pod: PodName, device: DeviceState) -> None:
        try:
            # An empty patch returns the pod. Unlike a read, the admission policy can confine it to this node.
            found: Pod = self._cache.api.request("PATCH", f"{pod.path}/status", {})
            has_ended = (found.get("status") or {}).get("phase") in ("Succeeded", "Failed")
            if found["metadata"]["uid"] != pod.uid or "deletionTimestamp" in found["metadata"] or has_ended:
                watched.evicted.add(pod.uid)
            elif not self._can_run(pod, device):
                self._mark(pod, device)
                self._cache.api.delete(pod.path, {"uid": pod.uid})
                self._note_eviction(watched, pod, device)
            else:
                watched.asked[pod] = device
                self._ask_for_eviction(pod, device)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
            watched.evicted.add(pod.uid)  # It has gone, or another pod has its name.

    def _why(self, device: DeviceState) -> str:
        return f"{device.name} ({device.uuid}) on {self._claims.node_name} is Unhealthy: {device.verdict.reason}"

    def _mark(self, pod: PodName, device: DeviceState) -> None:
        condition = {"type": "DisruptionTarget", "status": "True", "reason": REASON, "message": self._why(device)}
        status = {"conditions": [condition | {"lastTransitionTime": timestamp()}]}
        self._cache.api.request("PATCH", f"{pod.path}/status", {"metadata": {"uid": pod.uid}, "status": status})

    def _note_eviction(self, watched: _Watched, pod: PodName, device: DeviceState) -> None:
        watched.asked.pop(pod, None)
        watched.evicted.add(pod.uid)
        name = f"{pod.namespace}/{pod.name}"
        log.warning("evicted pod %s: %s", name, self._why(device))
        self.counts[gpu_of(device.name)] += 1
        self._timeline.add(device.uuid, Happening.EVICTED, device.name, device.verdict.reason, pods=[name])
        with suppress(ApiError):
            about = ObjectReference(kind="Pod", namespace=pod.namespace, name=pod.name, uid=pod.uid)
            self._recorder.event(about, Event(REASON, f"Evicted, since {self._why(device)}", True, time.time()))


def _recovered(snapshot: NodeSnapshot) -> set[str]:
    devices = snapshot.devices
    ailing = (
        device for device in devices if not device.verdict.health.is_usable or device.verdict.code == REMAP_PENDING
    )
    return {gpu.uuid for gpu in snapshot.gpus} - {device.uuid for device in ailing}


def _devices_of(allocation: Allocation | None) -> set[str]:
    return {allocated.device for allocated in allocation.allocated_devices} if allocation else set()


def _failed_devices(allocation: Allocation, snapshot: NodeSnapshot) -> list[DeviceState]:
    names = (allocated.device for allocated in allocation.allocated_devices if not allocated.admin_access)
    return [device for device in map(snapshot.find, names) if device and device.outage]
