"""Finds the devices whose memory is in use although nobody has been given them, and keeps new claims off them.

The memory in use decides, and not a list of processes: in a pod NVML may list none, and memory can outlive its process.
"""

import logging
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import msgspec

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.records import REBUILT, Record
from draplugin.cluster.informer import NodeCache
from draplugin.driver.conflicts import Conflicts
from draplugin.driver.devices import Catalog, Device, DeviceNames, gpu_of
from draplugin.driver.mps.daemons import MpsDaemons
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.prepare.reservations import Reservations
from draplugin.driver.rivals import Rival
from draplugin.errors import DeviceDirty
from draplugin.gpu.client import Memory, process_has_open
from draplugin.gpu.model import Usage
from draplugin.gpu.reset import NVIDIAS_DAEMONS
from draplugin.gpu.scanner import GpuScanner, Machine, Scan
from draplugin.health.resets import ResetStore
from draplugin.health.timeline import Happening, Timeline
from draplugin.health.usage import UsageTracker
from draplugin.loops import Signal
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import wait_until

log = logging.getLogger(__name__)

# A monitor's CUDA context takes about half of this.
_DIRTY_BYTES = 1 << 30
_CLEAN_BYTES = 768 << 20
# A tenant that is exiting has this many polls to let go.
_GRACE_POLLS = 2
_ANSWER_SECONDS = 1
_NAMES_SECONDS = 30
_MOST_NAMES = 3
_POD_UID = re.compile(r"pod([0-9a-f_-]{32,36})")


@dataclass(frozen=True)
class Dirt:
    # Of the GPU, and of the device itself.
    gpu_uuid: str
    uuid: str
    holder: str
    gibibytes: int

    def __str__(self) -> str:
        return f"{self.holder}, with {self.gibibytes} GiB of memory outside any claim"


def is_too_much(used_bytes: int, *, was_dirty: bool) -> bool:
    """Two limits, so that a figure near one does not make the slices flap."""
    return used_bytes > (_CLEAN_BYTES if was_dirty else _DIRTY_BYTES)


def holder_of(by_nvml: Sequence[str], having_it_open: Sequence[str]) -> str:
    """A monitor has the GPU open too, so only NVML's word makes a process the holder."""
    if by_nvml:
        return " and ".join(by_nvml[:_MOST_NAMES])
    if having_it_open:
        return f"{', '.join(having_it_open[:_MOST_NAMES])} or another process (NVML does not say which)"
    return "no process that can be seen (a reset frees it)"


@dataclass(kw_only=True, eq=False)
class DirtyDevices:
    machine: Machine
    scanner: GpuScanner
    cache: NodeCache
    checkpoint: Checkpoint
    names: DeviceNames
    reservations: Reservations
    orphans: OrphanContainers
    conflicts: Conflicts
    mps: MpsDaemons
    resets: ResetStore
    usage: UsageTracker
    timeline: Timeline
    poll_seconds: float

    def __post_init__(self) -> None:
        self.changed = Signal()
        # It is stored, so that a new driver does not offer them for a moment.
        self._file = ChecksummedFile(SafeDir(self.checkpoint.paths.state), "dirty.json")
        # By device. It is replaced and never modified, so any thread may read it.
        self.latest: dict[str, Dirt] = {}
        with suppress(msgspec.ValidationError):
            self.latest = msgspec.convert(self._file.read().get("devices", {}), dict[str, Dirt])
        # By device: since when its memory has been nobody's, and who was last found to hold it and when.
        self._since: dict[str, float] = {}
        self._holders: dict[str, tuple[str | None, float]] = {}
        self._listeners = [self.machine.worker(job) for job in ("listen", "listen too")]

    @property
    def rivals(self) -> tuple[Rival, ...]:
        return tuple(Rival(str(dirt), frozenset([dirt.uuid])) for dirt in self.latest.values())

    def step(self) -> float:
        if (scan := self.scanner.latest) and scan.gpus:
            devices = (device for its in self.names.catalog(scan).by_gpu.values() for device in its)
            taken = cache(partial(self.conflicts.taken, scan))
            judged = ((device.name, self._judge(device, scan, taken)) for device in devices if not device.is_dynamic)
            found = {name: dirt for name, dirt in judged if dirt}
            if found != self.latest:
                self._publish(found)
        return self.poll_seconds * (1 if self._since or self.latest else _GRACE_POLLS)

    def check(self, record: Record, scan: Scan) -> None:
        """For a new claim. NVML is asked only about a device that was last seen with memory in use."""
        catalog = self.names.catalog(scan)
        for name in {held.device for held in record.held_devices}:
            device = catalog.devices[name]
            # An instance that is made on demand is new, but its GPU has to be free to enter MIG mode.
            device = catalog.devices.get(gpu_of(name), device) if device.is_dynamic else device
            if not device.is_dynamic and self.has_much_in_use(device) and not self._has_user(device, scan):
                self._check_afresh(device)
            self._since.pop(name, None)

    def _check_afresh(self, device: Device) -> None:
        """The last poll may be from the time of the last tenant. With no answer, that poll counts for nothing."""
        asked_at = self._ask()

        def is_fresh() -> bool:
            return (seen := self._used(device)) is not None and seen[0] >= asked_at

        has_answered = wait_until(is_fresh, _ANSWER_SECONDS, interval=0.001)
        dirt = self._dirt(device) if has_answered else self.latest.get(device.name)
        if dirt:
            raise DeviceDirty(f"{device.name} is held by {dirt}: end that, or delete the pod to get another GPU")

    def has_much_in_use(self, device: Device) -> bool:
        seen = self._used(device)
        return seen is not None and is_too_much(seen[1], was_dirty=device.name in self.latest)

    def _judge(self, device: Device, scan: Scan, taken: Callable[[], Collection[str]]) -> Dirt | None:
        before, seen = self.latest.get(device.name), self._used(device)
        if seen is None:
            self._since.pop(device.name, None)
            # With no figure nothing changes, unless the device has been handed on all the same.
            return None if before and self._has_user(device, scan, taken) else before
        if not is_too_much(seen[1], was_dirty=bool(before)) or self._has_user(device, scan, taken):
            self._since.pop(device.name, None)
            self._holders.pop(device.name, None)
            return None
        since = self._since.setdefault(device.name, time.monotonic())
        if time.monotonic() > max(memory.read_at for memory in self._answers(device)) + self.poll_seconds:
            self._ask()  # For its processes, and so that the next prepare need not ask.
        has_lasted = time.monotonic() >= since + _GRACE_POLLS * self.poll_seconds
        if not (before or (has_lasted and seen[0] >= since + self.poll_seconds)):
            return None
        dirt = self._dirt(device)
        # Each new wording is a write to the API server, and the amount alone is not worth one.
        return before if before and dirt and before.holder == dirt.holder else dirt

    def _ask(self) -> float:
        now = time.monotonic()
        for listener in self._listeners:
            listener.ask_for_memory()
        return now

    def _answers(self, device: Device) -> Iterator[Memory]:
        return (listener.memory.get(device.usable.gpu.uuid, Memory()) for listener in self._listeners)

    def _used(self, device: Device) -> tuple[float, int] | None:
        """When it was last read, and the bytes in use."""
        uuid, instance = device.usable.gpu.uuid, device.static[0].id if device.static else None
        if (polled := self.usage.current(uuid)) is None:
            return None
        asked = (memory for memory in self._answers(device) if not self.usage.is_ours(uuid, memory.read_at))
        readings: list[Usage | Memory] = [polled.usage, *asked]
        usage = max(readings, key=lambda reading: reading.read_at)
        if instance is None:
            used = usage.memory_used_bytes
        else:
            used = next((each.used_bytes for each in usage.instances if each.instance == instance), None)
        return None if used is None else (usage.read_at, used)

    def _has_user(self, device: Device, scan: Scan, taken: Callable[[], Collection[str]] = tuple) -> bool:
        """Whether the memory may be that of someone who has been given it, or of the test after a reset."""
        sharing = _sharing_memory(device, self.names.catalog(scan))
        reset = self.resets.get(device.usable.gpu.uuid)
        return (
            any(self._runs_on(record, sharing) for record in self.reservations.records())
            or bool(reset.to_restore or reset.failed_test)
            or not {*sharing, gpu_of(device.name)}.isdisjoint(taken())
            or any(map(self.mps.uses, sharing))
            or self.orphans.uses_any(sharing.__contains__)
        )

    def _runs_on(self, record: Record, devices: set[str]) -> bool:
        """A claim whose first prepare is still waiting has no container."""
        uid = record.claim.uid
        return (
            any(held.device in devices for held in record.held_devices)
            and self.reservations.is_prepared(uid)
            and (record.hold == REBUILT or self.checkpoint.specs.has(uid))
        )

    def _dirt(self, device: Device) -> Dirt | None:
        if not ((seen := self._used(device)) and is_too_much(seen[1], was_dirty=device.name in self.latest)):
            return None
        holder, found_at = self._holders.get(device.name, (None, -_NAMES_SECONDS))
        if time.monotonic() > found_at + _NAMES_SECONDS:
            self._holders[device.name] = (holder := self._find_holder(device), time.monotonic())
        gpu_uuid = device.usable.gpu.uuid
        uuid = device.static[1].uuid if device.static else gpu_uuid
        return Dirt(gpu_uuid, uuid, holder, round(seen[1] / 2**30)) if holder else None

    def _find_holder(self, device: Device) -> str | None:
        gpu, instance = device.usable.gpu, device.static[0].id if device.static else None
        processes = max(self._answers(device), key=lambda memory: memory.read_at).processes
        sizes = {str(pid): size for pid, size, its in processes if instance in (None, its)}
        # A PID of NVML's may be from another namespace, so it counts only if that process has the GPU open.
        users = dict(self._users(f"nvidia{gpu.minor}"))
        largest_first = sorted(sizes.keys() & users.keys(), key=lambda pid: (-sizes[pid], pid))
        by_nvml = [users[pid] for pid in largest_first if sizes[pid] * 4 >= max(sizes.values())]
        # With a Grace CPU the kernel keeps its file cache in the GPU's memory, and gives that up when asked.
        if gpu.addressing_mode == "ATS" and sum(sizes.values()) <= _CLEAN_BYTES:
            return None
        return holder_of(by_nvml, sorted(users.values()))

    def _users(self, device_node: str) -> Iterator[tuple[str, str]]:
        for process in self.machine.processes.glob("[0-9]*"):
            with suppress(OSError):
                if process_has_open(process, device_node) and (name := self._name(process)):
                    yield process.name, name

    def _name(self, process: Path) -> str | None:
        name = re.sub(r"[^\w.:/+-]", "?", (process / "comm").read_text(errors="replace").strip())
        if name in NVIDIAS_DAEMONS or b"\0draplugin.gpu.worker\0" in (process / "cmdline").read_bytes():
            return None
        uids = [uid.replace("_", "-") for uid in _POD_UID.findall((process / "cgroup").read_text(errors="replace"))]
        pod = next((f" of pod {pod}" for pod in self.cache.pods if pod.kubelet_uid in uids), "")
        return f"{name} (PID {process.name}){pod}"

    def _publish(self, found: dict[str, Dirt]) -> None:
        before, self.latest = self.latest, found
        self.changed.notify()
        for name in found.keys() - before.keys():
            log.warning("withholding %s, which is held by %s", name, found[name])
            self.timeline.add(found[name].gpu_uuid, Happening.DIRTY, name, f"held by {found[name]}", code="dirty")
        for name in before.keys() - found.keys():
            log.info("%s is clean again", name)
            self.timeline.add(before[name].gpu_uuid, Happening.CLEAN, name)
        with suppress(OSError):
            self._file.update(devices=msgspec.to_builtins(found))


def _sharing_memory(device: Device, catalog: Catalog) -> set[str]:
    """The compute instances of one GPU instance have the same memory."""
    others = catalog.by_gpu[gpu_of(device.name)]
    return {each.name for each in others if not device.static or (each.static and each.static[0] == device.static[0])}
