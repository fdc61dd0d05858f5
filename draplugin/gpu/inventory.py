"""What NVML says is in the machine."""

from dataclasses import dataclass, replace
from typing import Any, Self


@dataclass(frozen=True)
class MigProfile:
    id: int
    # Such as 1g.10gb+me.
    name: str
    compute_slices: int
    # An instance takes `size` memory slices, from one of `starts`.
    size: int
    starts: tuple[int, ...]
    capacities: dict[str, int]

    @property
    def has_graphics(self) -> bool:
        return "+gfx" in self.name


@dataclass(frozen=True)
class ComputeInstance:
    id: int
    uuid: str
    compute_slices: int
    multiprocessors: int


@dataclass(frozen=True)
class MigInstance:
    id: int
    profile: int
    start: int
    size: int
    computes: tuple[ComputeInstance, ...]

    def overlaps(self, start: int, size: int) -> bool:
        return start < self.start + self.size and self.start < start + size


@dataclass(frozen=True)
class MigState:
    enabled: bool = False
    instances: tuple[MigInstance, ...] = ()

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        instances = (
            MigInstance(**each | {"computes": tuple(ComputeInstance(**compute) for compute in each["computes"])})
            for each in body["instances"]
        )
        return cls(body["enabled"], tuple(instances))

    def at(self, profile: int, start: int) -> MigInstance | None:
        return next((each for each in self.instances if (each.profile, each.start) == (profile, start)), None)


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    minor: int
    product: str
    brand: str
    architecture: str
    compute_capability: str
    # 0 if it is not known.
    memory_bytes: int
    pci_bus_id: str | None
    addressing_mode: str | None
    mig: MigState
    mig_profiles: tuple[MigProfile, ...]
    # A virtual machine's part of a GPU. It can read the MIG profiles, and only the hypervisor can apply them.
    is_vgpu: bool = False

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        profiles = tuple(MigProfile(**each | {"starts": tuple(each["starts"])}) for each in body["mig_profiles"])
        return replace(cls(**body), mig=MigState.from_json(body["mig"]), mig_profiles=profiles)

    @property
    def can_be_partitioned(self) -> bool:
        # Ampere changes its MIG mode only with a reset, which is not ours to do.
        return bool(self.mig_profiles) and not self.is_vgpu and (self.mig.enabled or self.architecture != "Ampere")


@dataclass(frozen=True)
class Inventory:
    # As the driver spells it, which is how its files are named: 580.65.06.
    driver_version: str
    cuda_version: str
    gpus: tuple[Gpu, ...]
    # One line for each GPU that is there but does not answer.
    left_out: tuple[str, ...]
    # The indices of those among them that this process may not open.
    denied: tuple[int, ...] = ()

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        gpus, denied = tuple(map(Gpu.from_json, body["gpus"])), tuple(body.get("denied", ()))
        return cls(body["driver_version"], body["cuda_version"], gpus, tuple(body["left_out"]), denied)
