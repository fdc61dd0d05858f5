"""Adds each change of a GPU's verdict to its history, with the pods that had the GPU at the time."""

import time
from contextlib import suppress
from datetime import datetime

from draplugin.driver.device_state import DeviceState
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.snapshot import NodeSnapshot
from draplugin.driver.state import NodeState
from draplugin.errors import Problem
from draplugin.health.model import Health
from draplugin.health.timeline import Happening
from draplugin.loops import UNTIL_WOKEN
from draplugin.storage import clock

_DAY = 24 * 3600
# For the names of all pods in one step.
_API_SECONDS = 2
_VERDICTS = (Happening.HEALTHY, Happening.DEGRADED, Happening.UNHEALTHY)


class HistoryWriter:
    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._observer = observer
        self._reservations = state.reservations
        self._claims = state.claims
        self._timeline = state.timeline
        # By UUID and then by device, the health and code that its history ends with.
        self._last: dict[str, dict[str, tuple[str, str]]] = {}
        # By device, when the outage that was last seen began; 0 if it has ended.
        self._outages: dict[str, float] = {}
        # By UUID, when it failed.
        self._failures: dict[str, list[float]] = {}
        self._asks_until = 0.0

    def failures_in_a_day(self, uuid: str) -> int:
        return sum(clock.now() - at < _DAY for at in self._failures.get(uuid, []))

    def step(self) -> float:
        self._asks_until = time.monotonic() + _API_SECONDS
        if snapshot := self._observer.snapshot():
            for gpu in snapshot.gpus:
                if gpu.uuid not in self._last:
                    self._load(gpu.uuid)
                self._record(gpu, snapshot)
                # A MIG instance has entries of its own only while it is worse off than its GPU.
                for name in self._last[gpu.uuid].keys() - snapshot.instances.keys() - {gpu.name}:
                    del self._last[gpu.uuid][name]
            for instance in snapshot.instances.values():
                self._record(instance, snapshot)
        return UNTIL_WOKEN

    def _load(self, uuid: str) -> None:
        last, failures = {}, []
        with suppress(OSError):
            for entry in (each for each in self._timeline.entries(uuid) if each.event in _VERDICTS):
                last[entry.device] = (entry.event, entry.code)
                with suppress(ValueError):
                    if _is_failure(entry.event, entry.code):
                        failures.append(datetime.fromisoformat(entry.time).timestamp() - clock.behind_wall())
        self._last[uuid], self._failures[uuid] = last, failures

    def _record(self, device: DeviceState, snapshot: NodeSnapshot) -> None:
        health, last = device.verdict.health, self._last[device.uuid]
        current = (health, "" if health == Health.HEALTHY else device.verdict.code)
        since = device.outage.since if device.outage else 0
        # A GPU that fails again while it settles keeps its verdict.
        is_relapse = bool(since) and self._outages.get(device.name, since) != since
        self._outages[device.name] = since
        if health == Health.UNKNOWN or (device.is_resetting and not is_relapse):
            return
        if is_relapse or current != last.get(device.name, (Health.HEALTHY, "")):
            last[device.name] = current
            message, pods = (
                ("", []) if health == Health.HEALTHY else (device.verdict.reason, self._pods_on(device, snapshot))
            )
            self._timeline.add(device.uuid, Happening(health), device.name, message, code=current[1], pods=pods)
            if _is_failure(*current):
                recent = [at for at in self._failures[device.uuid] if clock.now() - at < _DAY]
                self._failures[device.uuid] = [*recent, clock.now()]

    def _pods_on(self, device: DeviceState, snapshot: NodeSnapshot) -> list[str]:
        """A claim stands for its pods if the API server does not tell them."""
        pods = [str(pod) for _, pod in snapshot.plugin_pods(device.name)]
        for record in self._reservations.records():
            held = [allocated.device for allocated in record.held_devices]
            if device.name in {*held, *map(gpu_of, held)}:
                claim, names = record.claim, []
                if (seconds := self._asks_until - time.monotonic()) > 0:
                    with suppress(Problem):
                        names = list(self._claims.allocation(claim, seconds).pods.values())
                pods += [f"{claim.namespace}/{name}" for name in names or [f"claim:{claim.name or claim.uid}"]]
        return pods


def _is_failure(health: str, code: str) -> bool:
    """What a reset has made of a fault is not another fault."""
    return health == Health.UNHEALTHY and code not in ("reboot", "replace", "reset-failed")
