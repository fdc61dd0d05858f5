"""Tells the cluster of each GPU's health. It compares what is with what was told, so a failed write is made again."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from draplugin.claims.model import Claim
from draplugin.cluster.api import Object
from draplugin.cluster.notices import News, Notices
from draplugin.cluster.view import NodeView
from draplugin.driver.board import Board, DeviceState, Mode, unhealthy_ones
from draplugin.driver.catalog import gpu_of
from draplugin.driver.holders import Holders
from draplugin.errors import Problem
from draplugin.health.findings import Health
from draplugin.timing import Loop

NODE_CONDITION = "GPUUnhealthy"
_ROUND_SECONDS = 2
_BURST = 5
_SECONDS_PER_EVENT = 60


@dataclass
class _Topic:
    """The Events about one thing. Past a burst they come once a minute, and always end on the latest state."""

    told: object
    allowance: float = _BURST
    counted_at: float = field(default_factory=time.monotonic)
    due: tuple[object, News] | None = None

    def tell(self, state: object, reason: str, message: str, is_warning: bool, send: Callable[[News], None]) -> None:
        now = time.monotonic()
        self.allowance = min(_BURST, self.allowance + (now - self.counted_at) / _SECONDS_PER_EVENT)
        self.counted_at = now
        if state != self.told and self.allowance >= 1:
            if self.due is None or self.due[0] != state:
                self.due = (state, News(reason, message, is_warning, time.time()))
            send(self.due[1])
            self.told, self.due, self.allowance = state, None, self.allowance - 1


class Announcer:
    def __init__(
        self,
        notices: Notices,
        view: NodeView,
        holders: Holders,
        board: Callable[[], Board | None],
        node_condition: bool,
    ) -> None:
        self._notices = notices
        self._view = view
        self._holders = holders
        self._board = board
        self._node_condition = node_condition
        self._mode = _Topic(Mode.NORMAL)
        self._gpus: dict[str, _Topic] = {}
        # The conditions written to each claim, by UID and hold.
        self._written: dict[tuple[str, int], dict[str, Object]] = {}
        self._told: object = None
        self._told_at = 0.0
        self.loop = Loop("reporting health to the API server", self._round)

    def _round(self) -> float:
        board, failures = self._board(), []
        seen = (board, self._holders.version, self._view.node)
        if seen == self._told and time.monotonic() < self._told_at + _SECONDS_PER_EVENT / 2:
            return _ROUND_SECONDS
        # One write that fails must not keep the others back.
        for write in self._writes(board) if board and board.mode != Mode.NO_API_SERVER else ():
            try:
                write()
            except Problem as problem:
                failures.append(problem)
        if failures:
            raise failures[0]
        self._told, self._told_at = seen, time.monotonic()
        return _ROUND_SECONDS

    def _writes(self, board: Board) -> Iterator[Callable[[], None]]:
        in_use = list(filter(None, map(board.find, self._holders.devices())))
        conditions = {device.name: _device_condition(device) for device in in_use}
        records = {(record.claim.uid, record.hold): record for record in self._holders.records() if record.claim.name}
        self._written = {key: written for key, written in self._written.items() if key in records}
        for key, record in records.items():
            wanted = {name: conditions[name] for name in record.devices if name in conditions}
            if wanted != self._written.get(key, {}):
                yield partial(self._write_conditions, key, record.claim, wanted)
        if self._node_condition and (node := self._view.node):
            yield partial(self._notices.node_condition, node, _node_condition(board))
        for gpu in board.gpus:
            yield partial(self._tell_of_gpu, gpu)
        # An instance's own trouble, and the end of it. What it has from its GPU is told above.
        for name in board.instances.keys() | {name for name in self._gpus if gpu_of(name) != name}:
            if (instance := board.find(name)) and (
                name in board.instances or instance.verdict.health == Health.HEALTHY
            ):
                yield partial(self._tell_of_gpu, instance)
        # Partial is told GPU by GPU.
        mode = Mode.NORMAL if board.mode == Mode.PARTIAL else board.mode
        message = "the driver is back in service" if mode == Mode.NORMAL else f"mode {mode}: {board.why}"
        yield partial(self._mode.tell, mode, f"GPUDriver{mode}", message, mode != Mode.NORMAL, self._notices.node_event)

    def _write_conditions(self, key: tuple[str, int], claim: Claim, wanted: dict[str, Object]) -> None:
        self._notices.claim_conditions(claim, wanted)
        self._written[key] = wanted

    def _tell_of_gpu(self, gpu: DeviceState) -> None:
        def send(news: News) -> None:
            self._notices.node_event(news)
            for record in self._holders.records():
                if gpu.name in {*record.devices, *map(gpu_of, record.devices)} and record.claim.name:
                    self._notices.pod_events(record.claim, news)

        verdict = gpu.verdict
        topic = self._gpus.setdefault(gpu.name, _Topic((Health.HEALTHY, "")))
        message = f"{gpu.name} ({gpu.uuid}) is {verdict.health}" + (f": {verdict.reason}" if verdict.reason else "")
        # Waiting for the fabric after a boot is no news.
        state = (verdict.health, "" if verdict.health == Health.HEALTHY else verdict.code)
        topic.tell(state, f"GPU{verdict.health}", message, verdict.health != Health.HEALTHY, send)


def _device_condition(gpu: DeviceState) -> Object:
    status = {Health.UNHEALTHY: "False", Health.UNKNOWN: "Unknown"}.get(gpu.verdict.health, "True")
    return {"type": "Healthy", "status": status, "reason": str(gpu.verdict.health), "message": gpu.verdict.reason}


def _node_condition(board: Board) -> Object:
    def condition(status: str, reason: str, message: str) -> Object:
        return {"type": NODE_CONDITION, "status": status, "reason": reason, "message": message}

    if bad := unhealthy_ones([*board.gpus, *board.instances.values()]):
        return condition("True", "GPUUnhealthy", "; ".join(bad))
    if board.mode in (Mode.PAUSED, Mode.NO_GPUS, Mode.BLIND):
        return condition("Unknown", str(board.mode), board.why)
    return condition("False", "GPUsHealthy", "no GPU is unhealthy")
