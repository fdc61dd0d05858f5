"""Reports each GPU's health to the cluster, in Events and conditions.

Each round compares the current state with what was last reported, so a write that failed is made again.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from draplugin.claims.model import Claim
from draplugin.cluster.events import Event
from draplugin.cluster.types import Condition, Node
from draplugin.driver.device_state import DeviceState, for_the_claim
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.snapshot import Mode, NodeSnapshot, unhealthy_ones
from draplugin.driver.state import NodeState
from draplugin.errors import Problem
from draplugin.health.model import Cure, Health
from draplugin.loops import Signal
from draplugin.names import NODE_CONDITION

# Gravest first.
_REPAIR_REASONS = {Cure.REPLACE: "GPUNeedsReplacement", Cure.REBOOT: "GPUNeedsReboot"}
_UNKNOWING_MODES = (Mode.PAUSED, Mode.NO_GPUS, Mode.BLIND)
_OUR_REASONS = ("GPUUnhealthy", "GPUsHealthy", "GPUsMissing", *_REPAIR_REASONS.values(), *_UNKNOWING_MODES)
_ROUND_SECONDS = 2
_BURST = 5
_MOST_WARNINGS = 256
_SECONDS_PER_EVENT = 60
_SETTLING_TIMES_FOR_NVML = 15


@dataclass
class _EventLimiter:
    """Limits the Events about one thing to a burst and then one a minute. The last always shows the latest state."""

    reported: object
    allowance: float = _BURST
    counted_at: float = field(default_factory=time.monotonic)
    due: tuple[object, Event] | None = None

    def report(self, state: object, reason: str, message: str, is_warning: bool, send: Callable[[Event], None]) -> None:
        now = time.monotonic()
        self.allowance = min(_BURST, self.allowance + (now - self.counted_at) / _SECONDS_PER_EVENT)
        self.counted_at = now
        if state != self.reported and self.allowance >= 1:
            if self.due is None or self.due[0] != state:
                self.due = (state, Event(reason, message, is_warning, time.time()))
            send(self.due[1])
            self.reported, self.due, self.allowance = state, None, self.allowance - 1


class HealthReporter:
    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._observer = observer
        self._recorder = state.recorder
        self._cache = state.context.cache
        self._reservations = state.reservations
        self._node_condition = state.context.health.node_condition
        self._nvml_seconds = _SETTLING_TIMES_FOR_NVML * state.context.health.settle_seconds
        self._had_nvml_at = time.monotonic()
        self._mode = _EventLimiter(Mode.NORMAL)
        self._gpus: dict[str, _EventLimiter] = {}
        # The conditions written to each claim, by UID and hold.
        self._written: dict[tuple[str, int], dict[str, Condition]] = {}
        self._warnings: deque[tuple[Claim, Event]] = deque(maxlen=_MOST_WARNINGS)
        self._has_removed_condition = False
        self._reported: object = None
        self._reported_at = 0.0
        self.warned = Signal()

    def warn(self, claim: Claim, event: Event) -> None:
        """For its pods."""
        self._warnings.append((claim, event))
        self.warned.notify()

    def step(self) -> float:
        while self._warnings:
            with suppress(Problem):
                self._recorder.pod_events(*self._warnings.popleft())
        snapshot, failures = self._observer.snapshot(), []
        seen = (snapshot, self._reservations.version, self._cache.node)
        if seen == self._reported and time.monotonic() < self._reported_at + _SECONDS_PER_EVENT / 2:
            return _ROUND_SECONDS
        # One write that fails must not keep the others back.
        for write in self._writes(snapshot) if snapshot and snapshot.mode != Mode.NO_API_SERVER else ():
            try:
                write()
            except Problem as problem:
                failures.append(problem)
        if failures:
            raise failures[0]
        self._reported, self._reported_at = seen, time.monotonic()
        return _ROUND_SECONDS

    def _writes(self, snapshot: NodeSnapshot) -> Iterator[Callable[[], None]]:
        in_use = list(filter(None, map(snapshot.find, self._reservations.devices())))
        conditions = {device.name: for_the_claim(device) for device in in_use}
        records = {
            (record.claim.uid, record.hold): record for record in self._reservations.records() if record.claim.name
        }
        self._written = {key: written for key, written in self._written.items() if key in records}
        for key, record in records.items():
            wanted = {name: conditions[name] for name in record.devices if name in conditions}
            if trouble := snapshot.mps_troubles.get(record.claim):
                down = Condition(type="Healthy", status="False", reason="MPSDaemonDown", message=trouble)
                wanted = {name: each if each["status"] == "False" else down for name, each in wanted.items()}
            if wanted != self._written.get(key, {}):
                yield partial(self._write_conditions, key, record.claim, wanted)
        if self._node_condition and (node := self._cache.node):
            condition = _node_condition(snapshot, awaits_nvml=self._awaits_nvml(snapshot, node))
            yield partial(self._recorder.node_condition, node, condition)
        elif not self._has_removed_condition and (node := self._cache.node):
            yield partial(self._remove_condition, node)
        for gpu in snapshot.gpus:
            yield partial(self._report_gpu, gpu, snapshot)
        # These cover an instance's own fault and its recovery. A fault of its whole GPU is reported above.
        for name in snapshot.instances.keys() | {name for name in self._gpus if gpu_of(name) != name}:
            if (instance := snapshot.find(name)) and (
                name in snapshot.instances or instance.verdict.health == Health.HEALTHY
            ):
                yield partial(self._report_gpu, instance, snapshot)
        # Partial gets no Event of its own, since each failed GPU has one.
        mode = Mode.NORMAL if snapshot.mode == Mode.PARTIAL else snapshot.mode
        message = "the driver is back in service" if mode == Mode.NORMAL else f"mode {mode}: {snapshot.why}"
        yield partial(
            self._mode.report, mode, f"GPUDriver{mode}", message, mode != Mode.NORMAL, self._recorder.node_event
        )

    def _awaits_nvml(self, snapshot: NodeSnapshot, node: Node) -> bool:
        """Auto-repair must not replace a node whose NVIDIA driver is only being installed or upgraded."""
        if snapshot.scan.driver_version or snapshot.scan.paused:
            self._had_nvml_at = time.monotonic()
            return False
        conditions = (node.get("status") or {}).get("conditions") or []
        was_told = any(c["status"] == "True" and c.get("reason") == Mode.NO_GPUS for c in conditions)
        return not was_told and time.monotonic() < self._had_nvml_at + self._nvml_seconds

    def _remove_condition(self, node: Node) -> None:
        """Only once, since another release on this node may keep one. Other programs have reasons of their own."""
        self._recorder.remove_node_condition(node, NODE_CONDITION, _OUR_REASONS)
        self._has_removed_condition = True

    def _write_conditions(self, key: tuple[str, int], claim: Claim, wanted: dict[str, Condition]) -> None:
        self._recorder.claim_conditions(claim, wanted)
        self._written[key] = wanted

    def _report_gpu(self, gpu: DeviceState, snapshot: NodeSnapshot) -> None:
        def send(event: Event) -> None:
            self._recorder.node_event(event)
            for record in self._reservations.records():
                if gpu.name in {*record.devices, *map(gpu_of, record.devices)} and record.claim.name:
                    self._recorder.pod_events(record.claim, event)
            for _, pod in snapshot.plugin_pods(gpu.name):
                if pod.name:
                    self._recorder.pod_event(pod, event)

        verdict = gpu.verdict
        limiter = self._gpus.setdefault(gpu.name, _EventLimiter((Health.HEALTHY, "")))
        message = f"{gpu.name} ({gpu.uuid}) is {verdict.health}" + (f": {verdict.reason}" if verdict.reason else "")
        # A healthy GPU that waits for its fabric after a boot gets no Event.
        state = (verdict.health, "" if verdict.health == Health.HEALTHY else verdict.code)
        limiter.report(state, f"GPU{verdict.health}", message, verdict.health != Health.HEALTHY, send)


def _node_condition(snapshot: NodeSnapshot, *, awaits_nvml: bool) -> Condition:
    def condition(status: str, reason: str, message: str) -> Condition:
        return {"type": NODE_CONDITION, "status": status, "reason": reason, "message": message}

    scan, unusable = snapshot.scan, snapshot.unusable()
    wanted = {gpu.name for gpu in snapshot.gpus if gpu.cordon is None} | set(unusable)
    usable = wanted - {*unusable, *(gpu.name for gpu in snapshot.gpus if gpu.verdict.health == Health.UNHEALTHY)}
    count = f"only {len(usable)} of {len(wanted)} GPUs usable" if usable else "no usable GPU"
    if bad := unhealthy_ones(snapshot.devices):
        needs = {gpu.needs for gpu in snapshot.gpus}
        reason = next((reason for cure, reason in _REPAIR_REASONS.items() if cure in needs), "GPUUnhealthy")
        return condition("True", reason, "; ".join([count, *bad] if usable != wanted and not scan.paused else bad))
    is_all_passed_over = scan.passed_over_count and not scan.on_bus
    if snapshot.mode == Mode.NO_GPUS and not (is_all_passed_over or awaits_nvml):
        return condition("True", str(snapshot.mode), f"no usable GPU: {snapshot.why}")
    if unusable and scan.gpus:
        reasons = (f"{gpu.name}: {gpu.reason}" for gpu in snapshot.gpus if gpu.name in unusable and gpu.usable)
        return condition("True", "GPUsMissing", "; ".join([count, *scan.troubles, *reasons]))
    if snapshot.mode in _UNKNOWING_MODES:
        return condition("Unknown", str(snapshot.mode), snapshot.why)
    return condition("False", "GPUsHealthy", "no GPU is unhealthy")
