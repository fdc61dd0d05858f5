"""Passes the active driver's health stream on to the kubelet, and covers for the driver while it restarts."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from draplugin.claims.model import DeviceHealth
from draplugin.errors import NoAnswer
from draplugin.kubelet.services import HEALTH_REPEAT_SECONDS, health_updates
from draplugin.loops import UNTIL_WOKEN, Loop
from draplugin.plugin.peers import Peers

_NO_DRIVER = "the driver is not running, so nobody is watching this GPU"


class HealthRelay:
    def __init__(self, peers: Peers, patience: float) -> None:
        self._peers = peers
        self._patience = patience + HEALTH_REPEAT_SECONDS
        # The driver's latest update, and when it came.
        self._latest: tuple[float, Sequence[DeviceHealth]] | None = None
        self._updated = threading.Condition()
        self._was_asked = False
        self.loop = Loop("passing on the GPUs' health", self._listen)

    def stream(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        self._was_asked = True
        self.loop.wake()
        return health_updates(self._current, self._updated, listening)

    def _current(self) -> Sequence[DeviceHealth] | None:
        if self._latest is None:
            return None
        received_at, devices = self._latest
        if time.monotonic() - received_at < self._patience:
            return devices
        # With no driver, healthy GPUs become Unknown. Unhealthy ones stay so, since nothing shows a repair.
        return [dataclasses.replace(d, healthy=None, message=_NO_DRIVER) if d.healthy else d for d in devices]

    def _listen(self) -> float:
        # Most kubelets never ask for health, so the driver is not asked until one does.
        if not self._was_asked:
            return UNTIL_WOKEN
        if driver := self._peers.active_driver():
            with suppress(NoAnswer):
                for devices in self._peers.client(driver).health():
                    with self._updated:
                        self._latest = (time.monotonic(), devices)
                        self._updated.notify_all()
        return 0.1 if driver else 0.5
