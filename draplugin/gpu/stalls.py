"""Keeps NVML away from GPUs whose calls stall. It opens every GPU as it starts, so one would hang it for all."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from draplugin.errors import Problem
from draplugin.gpu.client import NvmlClient, Wanted, WorkerUnresponsive
from draplugin.gpu.model import Inventory

log = logging.getLogger(__name__)

# These jobs open several GPUs.
_SHARED_JOBS = ("discover", "check", "listen", "listen too")


class Stalls:
    def __init__(self, worker: Callable[[str], NvmlClient], own_dev: Path) -> None:
        self._worker = worker
        self._own_dev = own_dev
        # It is replaced and never modified, so any thread may read it.
        self.minors: frozenset[int] = frozenset()
        self._probes: dict[int, threading.Thread] = {}
        self._answered: set[int] = set()

    def add(self, minor: int) -> None:
        if minor not in self.minors:
            log.warning("keeping NVML away from /dev/nvidia%d, whose calls stall", minor)
            self.minors |= {minor}
            for job in _SHARED_JOBS:
                self._worker(job).excuse()

    def inventory(self, library: Path, wanted: Wanted) -> Inventory:
        """Of the other GPUs. If NVML hangs, each GPU is tried alone, to learn whether only some are the cause."""
        self.minors, self._answered = self.minors - self._answered, set()
        for minor in self.minors:
            self._probe(library, minor, wanted)
        others = {int(node.name[6:]) for node in self._own_dev.glob("nvidia*") if node.name[6:].isdecimal()}
        others -= self.minors
        try:
            return self._worker("discover").inventory(library, wanted, others if self.minors else None)
        except WorkerUnresponsive:
            for probe in [self._probe(library, minor, wanted) for minor in others if len(others) > 1]:
                probe.join()
            if not (working := others & self._answered):
                raise
        for minor in others - working:
            self.add(minor)
        self._answered -= working
        return self._worker("discover").inventory(library, wanted, working)

    def _probe(self, library: Path, minor: int, wanted: Wanted) -> threading.Thread:
        def ask() -> None:
            try:
                self._worker(f"probe {minor}").inventory(library, wanted, [minor])
            except WorkerUnresponsive:
                return
            except Problem:
                pass  # An error is an answer too.
            if wanted():
                self._answered.add(minor)

        if not ((probe := self._probes.get(minor)) and probe.is_alive()):
            self._probes[minor] = probe = threading.Thread(target=ask, name=f"probing nvidia{minor}", daemon=True)
            probe.start()
        return probe
