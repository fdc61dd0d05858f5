"""Every device that a claim could be given on this node: whole GPUs, the admin's MIG instances, and possible ones."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from draplugin.gpu.inventory import ComputeInstance, Gpu, MigInstance, MigProfile
from draplugin.gpu.scanner import UsableGpu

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
        """A GPU's double, for admin access alone.

        The scheduler makes an admin claim pay counters too (kubernetes#140729), so it could not have a GPU that is
        partitioned and in use. The double has none.
        """
        return self.name.endswith(_MONITOR)

    @property
    def is_dynamic(self) -> bool:
        return self.profile is not None and self.static is None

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
    is_part = compute is not None and compute.compute_slices < profile.compute_slices
    return f"{compute.compute_slices}c.{profile.name}" if compute and is_part else profile.name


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
