"""Keeps a current picture of the node's GPUs and driver files, so that a prepare makes no NVML call."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from draplugin.claims.cdi import Edits
from draplugin.errors import Problem
from draplugin.gpu.edits import common_edits
from draplugin.gpu.files import DeviceNode, FileFinder, stamp
from draplugin.gpu.inventory import Gpu
from draplugin.gpu.nvml import Nvml
from draplugin.gpu.root import Root
from draplugin.gpu.topology import Topology, read_topology
from draplugin.timing import Backoff, Deadline, Loop

log = logging.getLogger(__name__)

_CHECK_FILES_SECONDS = 2
# For what changes with no file changing, such as MIG mode.
_RESCAN_SECONDS = 300


@dataclass(frozen=True)
class Machine:
    host: Root
    driver_root: str
    cdi_hook: str
    nvml: Nvml


@dataclass(frozen=True)
class UsableGpu:
    gpu: Gpu
    node: DeviceNode
    topology: Topology


@dataclass(frozen=True)
class Scan:
    gpus: tuple[UsableGpu, ...] = ()
    driver_version: str = ""
    cuda_version: str = ""
    common_edits: Edits = field(default_factory=dict)
    # Why some GPUs, or all, are not among `gpus`.
    troubles: tuple[str, ...] = ()
    stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict, compare=False)

    def files_changed(self) -> bool:
        return any(stamp(path) != before for path, before in self.stamps.items())


def scan(machine: Machine) -> Scan:
    finder = FileFinder(machine.host, machine.driver_root)
    try:
        inventory = machine.nvml.inventory(finder.nvml())
        edits = common_edits(finder.files(inventory.driver_version, machine.cdi_hook))
    except (Problem, OSError) as problem:
        return Scan(troubles=(str(problem),), stamps=finder.stamps)
    gpus, troubles = [], list(inventory.left_out)
    for gpu in inventory.gpus:
        try:
            topology = read_topology(machine.host.local("sys"), gpu.pci_bus_id)
            gpus.append(UsableGpu(gpu, finder.gpu_node(gpu.minor), topology))
        except Problem as problem:
            troubles.append(str(problem))
    if not gpus and not troubles:
        troubles.append("NVML finds no GPU on this node")
    return Scan(tuple(gpus), inventory.driver_version, inventory.cuda_version, edits, tuple(troubles), finder.stamps)


class Scanner:
    def __init__(self, machine: Machine, on_change: Callable[[], None]) -> None:
        self._machine = machine
        self._on_change = on_change
        self.latest: Scan | None = None
        self._next_scan = 0.0
        self._retries = Backoff(30, first=2)
        self._loop = Loop("looking for GPUs", self._round)

    def start(self) -> None:
        self._loop.start()

    def close(self) -> None:
        self._machine.nvml.close()

    def fresh(self, deadline: Deadline) -> Scan:
        """The latest scan, unless the driver's files have changed since: then the next."""
        while True:
            latest = self.latest
            if latest and not latest.files_changed():
                return latest
            self._loop.wake()
            if not deadline.wait(0.02):
                raise Problem("NVML has not answered yet: see whether nvidia-smi works on the node")

    def _round(self) -> float:
        before = self.latest
        if before is None or before.files_changed() or time.monotonic() > self._next_scan:
            self.latest = latest = scan(self._machine)
            if not latest.troubles:
                self._retries.reset()
            self._next_scan = time.monotonic() + (self._retries.next() if latest.troubles else _RESCAN_SECONDS)
            if latest != before:
                self._report(latest)
                self._on_change()
        return _CHECK_FILES_SECONDS

    def _report(self, latest: Scan) -> None:
        if latest.gpus:
            log.info("found %d GPUs, with NVIDIA driver %s", len(latest.gpus), latest.driver_version)
            for trouble in latest.troubles:
                log.warning("leaving out a GPU: %s", trouble)
