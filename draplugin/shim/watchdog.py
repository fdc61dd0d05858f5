"""Ends a process that only a restart can cure, so that the kubelet starts it again.

The liveness probe is not enough: after its own restart the kubelet runs the startup probe, which allows five minutes.
"""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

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


class Watchdog:
    def __init__(
        self,
        *,
        quick_check: Callable[[], str | None],
        full_check: Callable[[], str | None],
        may_exit: Callable[[], bool],
    ) -> None:
        """Each check returns what is wrong, if anything is."""
        self._quick_check = quick_check
        self._full_check = full_check
        self._may_exit = may_exit
        self._next_full_check = time.monotonic() + _FULL_CHECK_SECONDS
        self._failed_before = False
        self.loop = Loop("checking on this process", self._round)

    def _round(self) -> float:
        if self._failed_before or time.monotonic() > self._next_full_check:
            trouble, self._next_full_check = self._full_check(), time.monotonic() + _FULL_CHECK_SECONDS
        else:
            trouble = self._quick_check()
        # Once may be a stall of the whole node.
        if trouble and self._failed_before and self._may_exit():
            log.error("exiting, to be restarted: %s", trouble)
            time.sleep(_LOG_SECONDS)
            os._exit(1)
        self._failed_before = bool(trouble)
        return _ROUND_SECONDS
