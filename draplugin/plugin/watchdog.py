"""Ends a process that only a restart can cure, so that the kubelet starts it again.

The liveness probe is not enough: after its own restart the kubelet runs the startup probe, which allows five minutes.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from draplugin.plugin.probes import Check

log = logging.getLogger(__name__)

_ROUND_SECONDS = 3
_FULL_CHECK_SECONDS = 30
_LOG_SECONDS = 0.5


class MountedDirectories:
    """A pod's mount stays with the directory that it was made from, even if the host removes or moves that one."""

    def __init__(self, *paths: Path) -> None:
        self._originals = {path: os.open(path, os.O_RDONLY | os.O_DIRECTORY) for path in paths}
        self._sources = self._read_sources()
        self._moved: list[Path] = []
        self._seen: object = None

    def why_stale(self) -> str | None:
        originals = {path: os.fstat(descriptor) for path, descriptor in self._originals.items()}
        # The mount table is slow to read, so we wait for the new ctime that a moved directory gets.
        # Moving one of its parents changes no ctime here, so we also read the table every so often.
        seen = [status.st_ctime_ns for status in originals.values()], time.monotonic() // _FULL_CHECK_SECONDS
        if seen != self._seen:
            self._moved = [path for path, source in self._read_sources().items() if source != self._sources.get(path)]
            self._seen = seen
        for path, original in originals.items():
            if path in self._moved or self._is_replaced(path, original):
                return f"{path} was replaced, and this pod still has the old one"
        return None

    def _is_replaced(self, path: Path, original: os.stat_result) -> bool:
        try:
            is_same = os.path.samestat(original, os.stat(path))
        except OSError:
            return False  # A restart helps only once there is a new one.
        # The new one may show through the read-only mount of its parent. Outside a pod it can simply be used.
        return original.st_nlink == 0 if is_same else not os.access(path, os.W_OK)

    def _read_sources(self) -> dict[Path, bytes]:
        """For those that are mount points, where their directories now are in the host's file system."""
        wanted = {bytes(path): path for path in self._originals}
        with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
            rows = (line.split(maxsplit=5)[3:5] for line in mounts)
            return {wanted[target]: source for source, target in rows if target in wanted}
        return {}


def is_in_pod() -> bool:
    """Outside one, nothing would start the process again."""
    return "KUBERNETES_SERVICE_HOST" in os.environ


class Watchdog:
    def __init__(self, cheap_check: Check, full_check: Check, will_be_restarted: Callable[[], bool]) -> None:
        self._cheap_check = cheap_check
        self._full_check = full_check
        self._will_be_restarted = will_be_restarted
        self._next_full_check = time.monotonic() + _FULL_CHECK_SECONDS
        self._failed_before = False

    def step(self) -> float:
        if self._failed_before or time.monotonic() > self._next_full_check:
            trouble, self._next_full_check = self._full_check(), time.monotonic() + _FULL_CHECK_SECONDS
        else:
            trouble = self._cheap_check()
        # A single failure may come from a stall of the whole node, so it takes two in a row.
        if trouble and self._failed_before and self._will_be_restarted():
            log.error("exiting, to be restarted: %s", trouble)
            time.sleep(_LOG_SECONDS)
            os._exit(1)
        self._failed_before = bool(trouble)
        return _ROUND_SECONDS
