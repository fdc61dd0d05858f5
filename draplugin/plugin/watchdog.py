"""Ends a process that only a restart can cure, so that the kubelet starts it again.

The liveness probe is not enough: after its own restart the kubelet runs the startup probe, which allows five minutes.
"""

import logging
import os
import time
from pathlib import Path
from typing import Protocol

from draplugin.timing import Loop

log = logging.getLogger(__name__)

_ROUND_SECONDS = 3
_FULL_CHECK_SECONDS = 30
_LOG_SECONDS = 0.5


class MountedDirectory:
    """A pod's mount stays with the directory that it was made from, even if the host removes that and makes another."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._original = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def why_stale(self) -> str | None:
        original = os.fstat(self._original)
        try:
            is_same = os.path.samestat(original, os.stat(self._path))
        except OSError:
            return None  # A restart helps only once there is a new one.
        # The new one may show through the read-only mount of its parent. Outside a pod it can simply be used.
        is_stale = original.st_nlink == 0 if is_same else not os.access(self._path, os.W_OK)
        return f"{self._path} was replaced, and this pod still has the old one" if is_stale else None


class WatchedProcess(Protocol):
    def why_unreachable(self) -> str | None:
        """A cheap check, made every few seconds."""

    def why_not_alive(self) -> str | None:
        """The full check, made less often."""

    def will_be_restarted(self) -> bool: ...


class Watchdog:
    def __init__(self, process: WatchedProcess) -> None:
        self._process = process
        self._next_full_check = time.monotonic() + _FULL_CHECK_SECONDS
        self._failed_before = False
        self.loop = Loop("checking on this process", self._step)

    def _step(self) -> float:
        if self._failed_before or time.monotonic() > self._next_full_check:
            trouble, self._next_full_check = self._process.why_not_alive(), time.monotonic() + _FULL_CHECK_SECONDS
        else:
            trouble = self._process.why_unreachable()
        # A single failure may come from a stall of the whole node, so it takes two in a row.
        if trouble and self._failed_before and self._process.will_be_restarted():
            log.error("exiting, to be restarted: %s", trouble)
            time.sleep(_LOG_SECONDS)
            os._exit(1)
        self._failed_before = bool(trouble)
        return _ROUND_SECONDS
