"""The devices that a claim can be given on this node, and their names: whole GPUs and MIG instances."""

import itertools
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from draplugin.gpu.model import ComputeInstance, Gpu, MigInstance, MigProfile
from draplugin.gpu.scanner import Scan, UsableGpu
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir

_MONITOR = "-monitor"


def gpu_of(device: str) -> str:
    return device.partition("-mig-")[0].removesuffix(_MONITOR)


@dataclass(frozen=True)
class Device:
    name: str
    usable: UsableGpu
    # None for a whole GPU.
    profile: MigProfile | None = None
    start: int = 0
    # Set if the admin has made it.
    static: tuple[MigInstance, ComputeInstance] | None = None

    @property
    def is_monitor(self) -> bool:
        """A second device for the same GPU, which only admin access can use.

        The scheduler charges counters to admin claims too (kubernetes#140729), so they could not have a GPU that is
        partitioned and in use. This device consumes no counters.
        """
        return self.name.endswith(_MONITOR)

    @property
    def is_dynamic(self) -> bool:
        return self.profile is not None and self.static is None

    @property
    def profile_name(self) -> str | None:
        return profile_name(self.profile, self.static[1] if self.static else None) if self.profile else None

    @property
    def memory_slices(self) -> range:
        return range(self.start, self.start + self.profile.size) if self.profile else range(0)


class Catalog:
    def __init__(self, gpus: Mapping[str, UsableGpu]) -> None:
        self.gpus = gpus
        self.by_gpu = {name: list(_devices(name, usable)) for name, usable in gpus.items()}
        self.monitors = [Device(name + _MONITOR, usable) for name, usable in gpus.items()]
        self.devices = {device.name: device for devices in (*self.by_gpu.values(), self.monitors) for device in devices}

    def overlapping(self, name: str) -> list[str]:
        """The other devices that cannot be in use at the same time."""
        device = self.devices[name]

        def overlaps(other: Device) -> bool:
            if device.static or other.static:
                return False
            return not (device.profile and other.profile) or bool({*device.memory_slices} & {*other.memory_slices})

        return [other.name for other in self.by_gpu[gpu_of(name)] if other is not device and overlaps(other)]


def why_not_offered(gpu: Gpu, *, dynamic_mig: bool) -> str:
    """Empty unless MIG mode leaves the GPU, or one of its instances, with no device."""
    if not gpu.mig.enabled:
        return ""
    places = {(profile.id, start) for profile in gpu.mig_profiles for start in profile.starts}
    if not places or any((each.profile, each.start) not in places for each in gpu.mig.instances):
        return "it is in MIG mode, and NVML does not describe its profiles; see 'nvidia-smi mig -lgip' on the node"
    if empty := [str(each.id) for each in gpu.mig.instances if not each.computes]:
        return f"its GPU instance {', '.join(empty)} has no compute instance; make one with 'nvidia-smi mig -cci'"
    if gpu.mig.instances or (dynamic_mig and gpu.can_be_partitioned):
        return ""
    fix = "see to it on the hypervisor" if gpu.is_vgpu else "make some, turn MIG mode off, or use dynamicMig"
    return f"it is in MIG mode and has no instance; {fix}"


def profile_name(profile: MigProfile, compute: ComputeInstance | None) -> str:
    is_split = compute is not None and compute.compute_slices < profile.compute_slices
    return f"{compute.compute_slices}c.{profile.name}" if compute and is_split else profile.name


def _devices(name: str, usable: UsableGpu) -> Iterator[Device]:
    def named(profile: MigProfile, start: int, compute: ComputeInstance | None = None) -> str:
        spelled = profile_name(profile, compute)
        label = re.sub(r"[^a-z0-9]+", "-", spelled.lower().replace(".", ""))
        # Several compute instances can split one GPU instance.
        return f"{name}-mig-{label}-{profile.id}-{start}" + (
            f"-{compute.id}" if compute and spelled != profile.name else ""
        )

    gpu = usable.gpu
    if not gpu.mig.enabled:
        yield Device(name, usable)
    for profile in gpu.mig_profiles:
        for start in profile.starts:
            if instance := gpu.mig.at(profile.id, start):
                for compute in instance.computes:
                    yield Device(named(profile, start, compute), usable, profile, start, (instance, compute))
            elif gpu.can_be_partitioned and not any(each.overlaps(start, profile.size) for each in gpu.mig.instances):
                yield Device(named(profile, start), usable, profile, start)


_NAME = re.compile(r"gpu-\d{1,4}")


def assign(known: Mapping[str, str], present: Iterable[Gpu]) -> dict[str, str]:
    """UUIDs by name. An absent GPU keeps its name until a new one, its replacement, arrives with that minor."""
    minors = {gpu.uuid: gpu.minor for gpu in present}
    names = dict(known)
    for uuid, minor in minors.items():
        if uuid not in names.values() and names.get(f"gpu-{minor}") not in minors:
            names[f"gpu-{minor}"] = uuid
    for uuid in minors:
        if uuid not in names.values():
            names[next(name for n in itertools.count() if names.get(name := f"gpu-{n}") not in minors)] = uuid
    return names


class DeviceNames:
    def __init__(self, folder: SafeDir) -> None:
        self._file = ChecksummedFile(folder, "names.json")
        self._lock = threading.Lock()
        self._latest: tuple[Scan, dict[str, str], Catalog] | None = None
        stored = self._file.read().get("gpus")
        pairs = stored.items() if isinstance(stored, dict) else ()
        self._names = {name: str(uuid) for name, uuid in pairs if _NAME.fullmatch(name)}

    def uuids(self, scan: Scan) -> dict[str, str]:
        """By name and in order, absent GPUs included."""
        return self._named(scan)[1]

    def catalog(self, scan: Scan) -> Catalog:
        return self._named(scan)[2]

    def _named(self, scan: Scan) -> tuple[Scan, dict[str, str], Catalog]:
        with self._lock:
            if self._latest is None or self._latest[0] is not scan:
                self._names = names = assign(self._names, (usable.gpu for usable in scan.gpus))
                uuids = {name: names[name] for name in sorted(names, key=lambda name: (len(name), name))}
                present = {usable.gpu.uuid: usable for usable in scan.gpus}
                self._latest = (
                    scan,
                    uuids,
                    Catalog({n: present[uuid] for n, uuid in uuids.items() if uuid in present}),
                )
            return self._latest

    def save(self) -> None:
        """Call before the names are published."""
        self._file.update(gpus=self._names)


@dataclass(frozen=True)
class Sharing:
    dynamic_mig: bool = False
    # A number of shares for each device, "memory", "unlimited", or None for one claim at a time.
    shares: int | str | None = None
