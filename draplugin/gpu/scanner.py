"""Keeps a current picture of the node's GPUs and driver files, so that a prepare makes no NVML call."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from draplugin.claims.cdi import Edits
from draplugin.errors import Problem
from draplugin.gpu.changes import NO_CHANGES, ChangeLog
from draplugin.gpu.edits import common_edits
from draplugin.gpu.files import DeviceNode, FileFinder, stamp
from draplugin.gpu.identifiers import identifiers
from draplugin.gpu.inventory import Gpu
from draplugin.gpu.nvml import Nvml, Silent, Wanted
from draplugin.gpu.root import Root
from draplugin.gpu.topology import Topology, read_topology
from draplugin.timing import Backoff, Deadline, Loop

log = logging.getLogger(__name__)

_CHECK_FILES_SECONDS = 10
# For what changes with neither a file nor the health monitor showing it.
_RESCAN_SECONDS = 300
# Each MIG instance that we make or destroy asks for a scan too.
_BETWEEN_SCANS_SECONDS = 4


@dataclass(frozen=True)
class Machine:
    host: Root
    driver_root: str
    cdi_hook: str
    # Canonical identifiers of the GPUs that are none of our business.
    excluded: frozenset[str]
    changes: ChangeLog
    new_worker: Callable[[], Nvml]
    # The real host's /proc, also when the GPUs are fake.
    processes: Path
    _workers: dict[str, Nvml] = field(default_factory=dict)

    def worker(self, job: str) -> Nvml:
        """One for each job, so that a hang in one does not hold up another."""
        return self._workers.get(job) or self._workers.setdefault(job, self.new_worker())

    def nvml_is_open(self) -> bool:
        return any(worker.is_running() for worker in list(self._workers.values()))


@dataclass(frozen=True)
class UsableGpu:
    gpu: Gpu
    node: DeviceNode
    topology: Topology


@dataclass(frozen=True)
class Scan:
    """The machine as it would be without our changes, so it stays the same while claims come and go."""

    gpus: tuple[UsableGpu, ...] = ()
    driver_version: str = ""
    cuda_version: str = ""
    common_edits: Edits = field(default_factory=dict)
    # Why some GPUs, or all, are not among `gpus`.
    troubles: tuple[str, ...] = ()
    # By UUID, why a GPU that works is not ours to offer.
    passed_over: dict[str, str] = field(default_factory=dict)
    library: Path = Path()
    nvidia_smi: Path = Path()
    stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict, compare=False)
    paused: bool = False

    def files_changed(self) -> bool:
        return any(stamp(path) != before for path, before in self.stamps.items())


_PAUSED = Scan(troubles=("the operator has paused NVML; 'draplugin gpu resume' ends that",), paused=True)


def scan(machine: Machine, wanted: Wanted, previous: Scan | None = None) -> Scan:
    changes = machine.changes
    version, before = changes.version(), {uuid: changes.read(uuid) for uuid in changes.uuids()}
    known = {usable.gpu.uuid: usable.gpu.mig for usable in previous.gpus} if previous else {}

    def as_the_admin_has_it(gpu: Gpu) -> Gpu:
        if gpu.uuid in known and changes.version() != version:
            # An instance of ours may have come and gone meanwhile, and would pass for the admin's.
            return replace(gpu, mig=known[gpu.uuid])
        return replace(gpu, mig=changes.read(gpu.uuid).taken_from(before.get(gpu.uuid, NO_CHANGES).taken_from(gpu.mig)))

    finder = FileFinder(machine.host, machine.driver_root)
    try:
        library = finder.nvml()
        inventory = machine.worker("discover").inventory(library, wanted)
        edits = common_edits(finder.files(inventory.driver_version, machine.cdi_hook))
    except (Problem, OSError) as problem:
        if isinstance(problem, Silent) and previous and previous.gpus and not previous.files_changed():
            return replace(previous, troubles=(str(problem),))
        return Scan(troubles=(str(problem),), stamps=finder.stamps)
    absent = machine.excluded.difference(*map(identifiers, inventory.gpus))
    # A GPU that does not answer cannot say which it is, but is likely one of the excluded that are absent.
    gpus, troubles = [], list(inventory.left_out) if len(inventory.left_out) > len(absent) else []
    passed_over = {uuid: f"{uuid} is excluded" for uuid in sorted(absent) if uuid.startswith("GPU-")}
    for gpu in map(as_the_admin_has_it, inventory.gpus):
        if identifiers(gpu) & machine.excluded:
            passed_over[gpu.uuid] = f"{gpu.uuid} is excluded"
        else:
            try:
                topology = read_topology(machine.host.local("sys"), gpu.pci_bus_id)
                gpus.append(UsableGpu(gpu, finder.gpu_node(gpu.minor), topology))
            except Problem as problem:
                troubles.append(str(problem))
    if not gpus and not troubles:
        troubles += passed_over.values() or ["NVML finds no GPU on this node"]
    versions = (inventory.driver_version, inventory.cuda_version)
    return Scan(
        tuple(gpus), *versions, edits, tuple(troubles), passed_over, library, finder.nvidia_smi(), finder.stamps
    )


class Scanner:
    def __init__(self, machine: Machine, paused: bool, on_change: Callable[[], None]) -> None:
        self._machine = machine
        self._paused = paused
        self._stopped = False
        self._on_change = on_change
        self.latest: Scan | None = None
        self._scanned_at = self._next_scan = 0.0
        # Counts of the calls to `look_again`: all, up to the last urgent one, and those that `latest` answers.
        self._asked = self._needed = self._answered = 0
        self._retries = Backoff(30, first=2)
        self._loop = Loop("looking for GPUs", self._round)

    def start(self) -> None:
        self._loop.start()

    def stop(self) -> None:
        self._stopped = True
        self._machine.worker("discover").reconsider()
        self._loop.stop()

    def pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._machine.worker("discover").reconsider()
            self._loop.wake()

    def look_again(self, *, urgently: bool = False) -> None:
        """For a change that no file shows. If it is urgent, prepares wait for the new scan."""
        self._asked += 1
        if urgently:
            self._needed = self._asked
        self._loop.wake()

    def fresh(self, deadline: Deadline) -> Scan:
        """The latest scan, unless the driver's files have changed since: then the next."""
        while True:
            is_current, latest = self._answered >= self._needed, self.latest
            if is_current and latest and not latest.files_changed():
                return latest
            self._loop.wake()
            if not deadline.wait(0.02):
                raise Problem("NVML has not answered yet: see whether nvidia-smi works on the node")

    def _round(self) -> float:
        before, paused, asked = self.latest, self._paused, self._asked
        is_due = self._needed > self._answered or self._delay() == 0
        if before and before.paused == paused and not is_due and not before.files_changed():
            return self._delay()
        version = self._machine.changes.version()
        latest = _PAUSED if paused else scan(self._machine, lambda: not (self._paused or self._stopped), before)
        if self._machine.changes.version() != version:
            self._asked += 1
        if self._stopped or paused != self._paused:
            return 0  # The scan may have been called off.
        if paused or not latest.troubles:
            self._retries.reset()
        self._scanned_at = time.monotonic()
        self._next_scan = self._scanned_at + (self._retries.next() if latest.troubles else _RESCAN_SECONDS)
        # An equal scan is not put in the old one's place, since much is cached by which one it is.
        if before is None or latest != before or latest.stamps != before.stamps:
            self.latest = latest
        self._answered = asked
        if latest != before:
            self._report(latest)
            self._on_change()
        return self._delay()

    def _delay(self) -> float:
        due_at = self._scanned_at + _BETWEEN_SCANS_SECONDS if self._asked != self._answered else self._next_scan
        return min(_CHECK_FILES_SECONDS, max(0, due_at - time.monotonic()))

    def _report(self, latest: Scan) -> None:
        if latest.gpus:
            log.info("found %d GPUs, with NVIDIA driver %s", len(latest.gpus), latest.driver_version)
            for trouble in (*latest.troubles, *latest.passed_over.values()):
                log.warning("leaving out a GPU: %s", trouble)
