"""What NVML says is in the machine."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    minor: int
    product: str
    brand: str
    architecture: str
    compute_capability: str
    memory_bytes: int
    pci_bus_id: str | None
    addressing_mode: str | None
    in_mig_mode: bool


@dataclass(frozen=True)
class Inventory:
    # As the driver spells it, which is how its files are named: 580.65.06.
    driver_version: str
    cuda_version: str
    gpus: tuple[Gpu, ...]
    # One line for each GPU that is there but does not answer.
    left_out: tuple[str, ...]

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        gpus = tuple(Gpu(**gpu) for gpu in body["gpus"])
        return cls(body["driver_version"], body["cuda_version"], gpus, tuple(body["left_out"]))
