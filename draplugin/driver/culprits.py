"""Finds the pod behind an XID, notes it in the GPU's history, and tells a workload that fails wherever it runs."""

import logging
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field

from draplugin.cluster.events import Event
from draplugin.cluster.pods import NodePod
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.snapshot import NodeSnapshot, instance_ids
from draplugin.driver.state import NodeState
from draplugin.errors import Problem
from draplugin.health.intake import Sighting
from draplugin.health.timeline import Happening
from draplugin.health.xids import PROGRAM_ERRORS
from draplugin.loops import UNTIL_WOKEN, Signal
from draplugin.names import FAULTY_WORKLOAD, PROGRAM_ERROR
from draplugin.storage import clock

log = logging.getLogger(__name__)

# After this, a PID may be another process's.
_PID_SECONDS = 30
_REPEAT_SECONDS = 600
_BURST = 16
_SECONDS_PER_REPORT = 60


@dataclass
class _Budget:
    """Allows a burst of reports and then one a minute, and none that repeats a recent one."""

    allowance: float = _BURST
    counted_at: float = 0
    made_at: dict[object, float] = field(default_factory=dict)

    def allows(self, report: object, now: float) -> bool:
        self.allowance = min(_BURST, self.allowance + (now - self.counted_at) / _SECONDS_PER_REPORT)
        self.counted_at = now
        self.made_at = {made: at for made, at in self.made_at.items() if now - at < _REPEAT_SECONDS}
        if report in self.made_at or self.allowance < 1:
            return False
        self.made_at[report], self.allowance = now, self.allowance - 1
        return True


def _workload(pod: NodePod) -> str:
    return pod.workload or pod.uid


class Culprits:
    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._state, self._observer = state, observer
        self._entries = _Budget()
        self._budgets = {PROGRAM_ERROR: _Budget(), FAULTY_WORKLOAD: _Budget()}
        self._events: deque[tuple[NodePod, Event]] = deque(maxlen=2 * _BURST)
        self.has_events = Signal()
        # The program errors, by GPU and by whether their workload is to blame.
        self.counts: Counter[tuple[str, str]] = Counter()

    def step(self) -> float:
        sightings = self._state.monitor.sightings
        while sightings and (snapshot := self._observer.snapshot()):
            self._trace(sightings.popleft(), snapshot)
        return UNTIL_WOKEN

    def send_events(self) -> float:
        while self._events:
            pod, event = self._events.popleft()
            with suppress(Problem):
                self._state.recorder.pod_event(pod, event)
        return UNTIL_WOKEN

    def _trace(self, xid: Sighting, snapshot: NodeSnapshot) -> None:
        names = {gpu.uuid: gpu.name for gpu in snapshot.gpus}
        if (name := names.get(xid.uuid)) is None:
            return
        number, pods = xid.event.number, self._pods_by_pid(xid)
        pods = self._holders(xid, name, snapshot) if pods is None else pods
        workloads = set(map(_workload, pods))
        pods = pods if len(workloads) == 1 else []
        process = f" in process {xid.pid}" + (f" ({xid.process!r})" if xid.process else "") if xid.pid else ""
        what = f"XID {number} on {name} ({xid.uuid}){process}"
        if self._entries.allows((xid.uuid, number, *(pod.uid for pod in pods)), clock.now()):
            log.info("%s%s", what, "".join(f", pod {pod}" for pod in pods))
            self._state.timeline.add(xid.uuid, Happening.XID, name, what, code=f"xid-{number}", pods=map(str, pods))
        if not pods or number not in PROGRAM_ERRORS:
            return
        (workload,) = workloads
        gpus = sorted(names.get(uuid, uuid) for uuid in self._state.monitor.note_program_error(xid.uuid, workload))
        self.counts[name, "workload" if len(gpus) > 1 else "unknown"] += 1
        # `why` joins these across nodes, by the workload at the start.
        self._tell(pods, PROGRAM_ERROR, f"Workload {workload}: {what}, which usually means a bad memory access", name)
        if len(gpus) > 1:
            message = f"Its workload has caused XID 13 or 31 on {', '.join(gpus)}, so the fault is in its program"
            siblings = [pod for pod in self._state.context.cache.pods if _workload(pod) == workload]
            self._tell([*pods, *siblings], FAULTY_WORKLOAD, message)

    def _tell(self, pods: list[NodePod], reason: str, message: str, gpu: str = "") -> None:
        for pod in pods:
            if pod.name and self._budgets[reason].allows((pod.uid, gpu), clock.now()):
                self._events.append((pod, Event(reason, message, True, time.time())))
                self.has_events.notify()

    def _pods_by_pid(self, xid: Sighting) -> list[NodePod] | None:
        """None if the process has gone, as one that crashes soon has."""
        if xid.pid and clock.now() - xid.at < _PID_SECONDS:
            with suppress(OSError):
                # The systemd cgroup driver spells a UID with underscores.
                cgroup = (self._state.context.machine.processes / f"{xid.pid}/cgroup").read_bytes().replace(b"_", b"-")
                return [pod for pod in self._state.context.cache.pods if f"pod{pod.kubelet_uid}".encode() in cgroup]
        return None

    def _holders(self, xid: Sighting, name: str, snapshot: NodeSnapshot) -> list[NodePod]:
        """Those that had the GPU, or its MIG instance, when the XID came. Admin access does not count."""
        gpu, reservations = snapshot.find(name), self._state.reservations
        instances = instance_ids(gpu, snapshot.catalog, snapshot.changes) if gpu else {}

        def is_meant(device: str) -> bool:
            return gpu_of(device) == name and xid.event.instance in (None, instances.get(device, xid.event.instance))

        claims = {
            (record.claim.namespace, record.claim.name)
            for record in reservations.records()
            if any(is_meant(held.device) for held in record.held_devices)
            and record.hold / 1e9 <= xid.at
            and reservations.is_prepared(record.claim.uid)
        }
        pods = [pod for pod in self._state.context.cache.pods if claims & pod.read_only.claims and not pod.has_ended]
        since = xid.at + clock.behind_wall() + 1
        return pods + [
            pod for device, pod in snapshot.plugin_pods(name) if is_meant(device) and (pod.started_at or 0) <= since
        ]
