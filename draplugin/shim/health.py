"""Passes the driver's health stream on to the kubelet.

The kubelet forgets every device's health when a stream ends. So its stream is not the driver's: this repeats the
last word while a driver restarts, and says Unknown once none has spoken for too long.
"""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from draplugin.claims.model import DeviceHealth
from draplugin.errors import NoAnswer
from draplugin.kubelet.server import HEALTH_REPEAT_SECONDS, repeating
from draplugin.kubelet.siblings import Siblings
from draplugin.timing import Loop

_NO_DRIVER = "the driver is not running, so nobody is watching this GPU"


class HealthRelay:
    def __init__(self, siblings: Siblings, patience: float) -> None:
        self._siblings = siblings
        self._patience = patience + HEALTH_REPEAT_SECONDS
        self._last_word: tuple[float, Sequence[DeviceHealth]] | None = None
        self._news = threading.Condition()
        self._loop: Loop | None = None

    def stream(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        with self._news:
            # Most kubelets never ask, so the driver is not asked before one does.
            if self._loop is None:
                self._loop = Loop("passing on the GPUs' health", self._listen)
                self._loop.start()
        return repeating(self._current, self._news, listening)

    def _current(self) -> Sequence[DeviceHealth] | None:
        if self._last_word is None:
            return None
        heard_at, devices = self._last_word
        if time.monotonic() - heard_at < self._patience:
            return devices
        # A broken GPU has not mended just because nobody is watching.
        return [dataclasses.replace(d, healthy=None, message=_NO_DRIVER) if d.healthy else d for d in devices]

    def _listen(self) -> float:
        if driver := self._siblings.active_driver():
            with suppress(NoAnswer):
                for devices in self._siblings.caller(driver).health():
                    with self._news:
                        self._last_word = (time.monotonic(), devices)
                        self._news.notify_all()
        return 0.1 if driver else 0.5
