"""Reads each GPU in a thread of its own, so that one whose calls stall holds up neither the others nor their events."""

import threading
import time
from collections.abc import Callable, Iterable

from draplugin.gpu.model import Failure, Reading

_LAST_CHANCE_SECONDS = 0.5


class _Call(threading.Thread):
    def __init__(self, read: Callable[[str], Reading], uuid: str) -> None:
        super().__init__(daemon=True)
        self._read, self._uuid = read, uuid
        self.began = time.monotonic()
        self.reading: Reading | None = None
        self.start()

    def run(self) -> None:
        self.reading = self._read(self._uuid)


class Poller:
    def __init__(self, read: Callable[[str], Reading], *, wait_seconds: float, stall_seconds: float) -> None:
        self._read = read
        self._wait_seconds = wait_seconds
        self._stall_seconds = stall_seconds
        self._calls: dict[str, _Call] = {}

    def poll(self, uuids: Iterable[str]) -> dict[str, Reading]:
        """One that is late comes with a later poll. If none answers it is NVML that hangs, and no GPU is blamed."""
        nvml_answers = False
        for uuid in [uuid for uuid in uuids if uuid not in self._calls]:
            self._calls[uuid] = call = _Call(self._read, uuid)
            call.join(self._wait_seconds)
            nvml_answers |= call.reading is not None
        readings = {}
        for uuid, call in list(self._calls.items()):
            if may_have_stalled := nvml_answers and time.monotonic() >= call.began + self._stall_seconds:
                call.join(_LAST_CHANCE_SECONDS)
            if not call.is_alive() and (reading := self._calls.pop(uuid).reading):
                readings[uuid] = reading
            elif may_have_stalled:
                readings[uuid] = Reading(began=time.monotonic(), ended=time.monotonic(), failure=Failure.STALLED)
        return readings
