"""Keeps a current picture of the node's GPUs and driver files, so that a prepare makes no NVML call."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from draplugin.claims.cdi import Edits
from draplugin.errors import Problem
from draplugin.gpu.ailing import ailing_gpus, as_known, lacks_an_answer
from draplugin.gpu.cdi import common_edits
from draplugin.gpu.changes import NO_CHANGES, ChangeLog
from draplugin.gpu.client import NvmlClient, Wanted, WorkerUnresponsive
from draplugin.gpu.daemon_sockets import link_socket
from draplugin.gpu.fork_server import ForkServer
from draplugin.gpu.host_files.device_nodes import DeviceNode, make_on_host
from draplugin.gpu.host_files.finder import DriverFiles, FileFinder
from draplugin.gpu.host_files.hook import ShippedHook
from draplugin.gpu.host_files.root import Root, majors
from draplugin.gpu.host_files.search import stamp
from draplugin.gpu.indexes import Indexes
from draplugin.gpu.model import DAEMON_SOCKETS, UVM, Failure, Gpu, Inventory, Reading, identifiers
from draplugin.gpu.pci import ANY_GPU, Topology, find_absences, gpus_on_bus, has_nvswitch, host_memory, read_topology
from draplugin.gpu.stalls import Stalls
from draplugin.loops import Loop, Signal
from draplugin.reasons import Reason
from draplugin.timing import Backoff, Deadline

log = logging.getLogger(__name__)

_CHECK_FILES_SECONDS = 10
_INFORMATION_SECONDS = 10
# A full scan this often catches the changes that show neither in a file nor in the health monitor.
_RESCAN_SECONDS = 300
# Each MIG instance that we make or destroy asks for a scan too.
_BETWEEN_SCANS_SECONDS = 4


@dataclass(frozen=True)
class Machine:
    host: Root
    driver_root: str
    cdi_hook: str
    # Canonical identifiers of the GPUs in excludeGpus.
    excluded: frozenset[str]
    changes: ChangeLog
    new_worker: Callable[[], NvmlClient]
    # The real host's /proc, also when the GPUs are fake.
    processes: Path
    _workers: dict[str, NvmlClient] = field(default_factory=dict)
    shipped_hook: ShippedHook | None = None
    load_module: Callable[[str], None] | None = None
    # Where NVML opens GPUs.
    own_dev: Path = Path("/dev")
    # In a pod, where NVML makes its nodes in a /dev that is not the host's.
    makes_device_nodes: bool = False
    # Workers start from this while it runs.
    fork_server: ForkServer = field(default_factory=ForkServer)
    indexes: Indexes = field(default_factory=Indexes)
    # As GpuDirect.settings.
    gpu_direct: Mapping[str, bool | None] = field(default_factory=dict)

    @cached_property
    def stalls(self) -> Stalls:
        return Stalls(self.worker, self.own_dev)

    def worker(self, job: str) -> NvmlClient:
        """One for each job, so that a hang in one does not hold up another."""
        return self._workers.get(job) or self._workers.setdefault(job, self.new_worker())

    def put_on_host(self, nodes: Iterable[DeviceNode]) -> None:
        if self.makes_device_nodes:
            make_on_host(self.host, nodes)

    def nvml_is_open(self) -> bool:
        return any(worker.is_running() for worker in list(self._workers.values()))


@dataclass(frozen=True)
class UsableGpu:
    gpu: Gpu
    node: DeviceNode
    topology: Topology
    drm_nodes: tuple[DeviceNode, ...] = ()


@dataclass(frozen=True)
class Scan:
    """The GPUs and driver files. Our own MIG instances are left out, so it stays the same as claims come and go."""

    gpus: tuple[UsableGpu, ...] = ()
    driver_version: str = ""
    cuda_version: str = ""
    common_edits: Edits = field(default_factory=dict)
    # Why some GPUs, or all, are not among `gpus`.
    troubles: tuple[str, ...] = ()
    # By UUID or PCI address, why a GPU is not ours to offer.
    passed_over: dict[str, str] = field(default_factory=dict)
    # The IOMMU groups of those, by which a plugin that passes them through to virtual machines names them.
    other_iommu_groups: frozenset[str] = frozenset()
    library: Path = Path()
    libcuda: Path = Path()
    nvidia_smi: Path = Path()
    stamps: dict[str, tuple[int, ...]] = field(default_factory=dict, compare=False)
    paused: bool = False
    # By UUID or PCI address, why a GPU is not among `gpus` although nothing shows that it has failed.
    set_up_faults: dict[str, str] = field(default_factory=dict)
    # NVIDIA's nvidia-cdi-hook, on the host.
    hook: str | None = None
    why_no_hook: str = ""
    # The code of the trouble that leaves the node with no GPUs, if that has one.
    reason: Reason | None = None
    files: DriverFiles | None = None
    # The addresses of the GPUs on the PCI bus, without those that are passed over.
    on_bus: tuple[str, ...] = ()
    # How many of this node's are passed over. `passed_over` also has the excluded GPUs of other nodes.
    passed_over_count: int = 0

    def set_up_fault(self, uuid: str, bus_id: str | None) -> str | None:
        return next((self.set_up_faults[key] for key in (uuid, bus_id, ANY_GPU) if key in self.set_up_faults), None)

    def files_changed(self) -> bool:
        return any(stamp(path) != before for path, before in self.stamps.items())


_PAUSED = Scan(
    troubles=("the operator has paused NVML; 'draplugin gpu resume' ends that",), paused=True, reason=Reason.PAUSED
)


def scan(machine: Machine, wanted: Wanted, previous: Scan | None = None) -> Scan:
    changes = machine.changes
    version, before = changes.version(), {uuid: changes.read(uuid) for uuid in changes.uuids()}
    known = {usable.gpu.uuid: usable.gpu.mig for usable in previous.gpus} if previous else {}

    def as_the_admin_has_it(gpu: Gpu) -> Gpu:
        if gpu.uuid in known and changes.version() != version:
            # An instance of ours may have come and gone meanwhile, and would be mistaken for the admin's.
            return replace(gpu, mig=known[gpu.uuid])
        return replace(gpu, mig=changes.read(gpu.uuid).taken_from(before.get(gpu.uuid, NO_CHANGES).taken_from(gpu.mig)))

    finder = FileFinder(machine.host, machine.driver_root)
    try:
        library, inventory = _start_nvml(machine, finder, wanted)
        if machine.load_module and _lacks_uvm_module(machine.host):
            machine.load_module(UVM)
        files = finder.files(inventory.driver_version, machine.cdi_hook, machine.shipped_hook)
    except (Problem, OSError) as problem:
        if isinstance(problem, WorkerUnresponsive) and previous and previous.gpus and not previous.files_changed():
            return replace(previous, troubles=(str(problem),))
        reason = problem.reason if isinstance(problem, Problem) else None
        return Scan(troubles=(str(problem),), stamps=finder.stamps, reason=reason)
    for path in DAEMON_SOCKETS:
        link_socket(finder.daemon_socket(path), Path(path))
    bus, information = gpus_on_bus(machine.host), partial(_information, machine)
    earlier = [usable.gpu for usable in previous.gpus] if previous else []
    ailing = ailing_gpus(inventory, earlier, bus, information, partial(_read, machine, library))
    inventory = replace(inventory, gpus=(*(as_known(gpu, earlier) for gpu in inventory.gpus), *ailing))
    cards = machine.indexes.update(inventory.gpus, bus)
    indexes = {name: index for index, card in cards.items() for name in (card.uuid, card.address)}
    inventory = replace(inventory, gpus=tuple(replace(gpu, index=indexes[gpu.uuid]) for gpu in inventory.gpus))
    if machine.stalls.minors:
        inventory = replace(inventory, denied=(), left_out=())  # NVML tells the same of the GPUs that we hide from it.
    absent = find_absences(inventory, bus, indexes, machine.excluded, machine.own_dev, information)
    absent.troubles.extend(f"NVML's calls for /dev/nvidia{minor} stall" for minor in sorted(machine.stalls.minors))
    gpus, troubles, passed_over, set_up_faults = [], absent.troubles, absent.passed_over, absent.set_up_faults
    is_switched = has_nvswitch(machine.host)
    for gpu in map(as_the_admin_has_it, inventory.gpus):
        if identifiers(gpu) & machine.excluded:
            passed_over[gpu.uuid] = f"{gpu.uuid} is excluded"
            continue
        try:
            gpus.append(_usable(replace(gpu, has_nvswitch=gpu.has_nvswitch or is_switched), finder, machine.host))
            if any(gpu.uuid == each.uuid for each in ailing):
                troubles.append(f"{gpu.uuid} answers NVML with an error")
        except Problem as problem:
            set_up_faults[gpu.uuid] = str(problem)
            troubles.append(str(problem))
    machine.put_on_host([*files.nodes, *(usable.node for usable in gpus)])
    if not gpus and not troubles:
        troubles += passed_over.values()
    if not inventory.gpus and not inventory.left_out:
        troubles.insert(0, "NVML finds no GPU on this node")
    not_ours = {*passed_over, *(gpu.pci_bus_id for gpu in inventory.gpus if gpu.uuid in passed_over)}
    return Scan(
        gpus=tuple(sorted(gpus, key=lambda usable: usable.gpu.index)),
        driver_version=inventory.driver_version,
        cuda_version=inventory.cuda_version,
        common_edits=common_edits(files),
        troubles=tuple(troubles),
        passed_over=passed_over,
        other_iommu_groups=frozenset(gpu.iommu_group for gpu in bus if gpu.iommu_group and gpu.address in passed_over),
        library=library,
        libcuda=machine.host.local(files.libcuda),
        nvidia_smi=finder.nvidia_smi(),
        stamps=finder.stamps,
        set_up_faults=set_up_faults,
        hook=files.hook,
        why_no_hook=files.why_no_hook,
        files=files,
        on_bus=tuple(gpu.address for gpu in bus if gpu.address not in not_ours),
        passed_over_count=sum(gpu.address in not_ours for gpu in bus) if bus else len(passed_over),
    )


def _start_nvml(machine: Machine, finder: FileFinder, wanted: Wanted) -> tuple[Path, Inventory]:
    """The first copy of NVML that works, and what it lists. An older driver may have left another."""
    candidates, problems = finder.nvml_candidates(), []
    # A driver container loads the main module itself, with parameters of its own.
    if machine.load_module and machine.driver_root == "/" and _lacks_main_module(machine.host):
        try:
            machine.load_module("nvidia")
        except Problem as problem:
            problems.append(problem)
    if machine.load_module and _lacks_uvm_module(machine.host):
        with suppress(Problem):  # NVML needs it only to tell the addressing mode, so NVML's own trouble comes first.
            machine.load_module(UVM)
    for library in candidates:
        try:
            return library, machine.stalls.inventory(library, wanted)
        except WorkerUnresponsive:
            raise
        except Problem as problem:
            problems.append(problem)
    raise problems[0]


def _read(machine: Machine, library: Path, gpu: Gpu) -> Reading:
    if gpu.minor in machine.stalls.minors:
        return Reading(failure=Failure.LOST)
    try:
        return machine.worker("discover").read(library, gpu)
    except Problem as problem:
        return Reading(failure=str(problem))


def _information(machine: Machine, address: str) -> str:
    """Reading this file takes the kernel module's locks, which a failed GPU may hold for ever."""
    file = machine.host.local(f"/proc/driver/nvidia/gpus/{address}/information")
    try:
        return machine.worker("read information").run_program("cat", ["cat", str(file)], {}, _INFORMATION_SECONDS)
    except Problem:
        return ""


def _lacks_main_module(host: Root) -> bool:
    return "nvidia" not in majors(host) and any(gpu.driver is None for gpu in gpus_on_bus(host))


def _lacks_uvm_module(host: Root) -> bool:
    # A sandbox lists neither.
    return majors(host).keys() & {"nvidia", UVM} == {"nvidia"}


def _usable(gpu: Gpu, finder: FileFinder, host: Root) -> UsableGpu:
    if gpu.has_no_memory and gpu.addressing_mode == "ATS":
        # A GPU such as the GB10 has no memory of its own, and addresses the host's.
        gpu = replace(gpu, memory_bytes=host_memory(host.local("proc")))
    topology = read_topology(host.local("sys"), gpu.pci_bus_id)
    return UsableGpu(gpu, finder.gpu_node(gpu.minor), topology, finder.drm_nodes(gpu.pci_bus_id))


class GpuScanner:
    def __init__(self, *, machine: Machine, paused: bool) -> None:
        self._machine = machine
        self._paused = paused
        self._stopped = False
        self.changed = Signal()
        self.latest: Scan | None = None
        self._scanned_at = self._next_scan = 0.0
        # Calls to `look_again`, by number: the last one, the last urgent one, and the last before `latest` began.
        self._asked = self._needed = self._answered = 0
        self._retries = Backoff(30, first=2)
        self.loop = Loop("looking for GPUs", self._step)

    def stop(self) -> None:
        self._stopped = True
        self._machine.worker("discover").reconsider()
        self.loop.stop()

    def pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._machine.worker("discover").reconsider()
            self.loop.wake()

    def look_again(self, *, urgently: bool = False) -> None:
        """For a change that no file shows. If it is urgent, prepares wait for the new scan."""
        self._asked += 1
        if urgently:
            self._needed = self._asked
        self.loop.wake()

    def fresh(self, deadline: Deadline) -> Scan:
        """The latest scan, unless the driver's files have changed since: then the next."""
        while True:
            is_current, latest = self._answered >= self._needed, self.latest
            if is_current and latest and not latest.files_changed():
                return latest
            self.loop.wake()
            if not deadline.wait(0.02):
                raise Problem("NVML has not answered yet: see whether nvidia-smi works on the node")

    def _step(self) -> float:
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
        is_unsettled = latest.troubles or any(lacks_an_answer(usable.gpu) for usable in latest.gpus)
        if paused or not is_unsettled:
            self._retries.reset()
        self._scanned_at = time.monotonic()
        self._next_scan = self._scanned_at + (self._retries.next() if is_unsettled else _RESCAN_SECONDS)
        # An equal scan does not replace the old one, since several caches are keyed by the object's identity.
        if before is None or latest != before or latest.stamps != before.stamps:
            self.latest = latest
        self._answered = asked
        if latest != before:
            self._report(latest)
            self.changed.notify()
        return self._delay()

    def _delay(self) -> float:
        due_at = self._scanned_at + _BETWEEN_SCANS_SECONDS if self._asked != self._answered else self._next_scan
        return min(_CHECK_FILES_SECONDS, max(0, due_at - time.monotonic()))

    def _report(self, latest: Scan) -> None:
        if latest.gpus:
            log.info("found %d GPUs, with NVIDIA driver %s", len(latest.gpus), latest.driver_version)
            for trouble in (*latest.troubles, *latest.passed_over.values()):
                log.warning("leaving out a GPU: %s", trouble)
