"""The GPUs that can be faked, with the figures that the real ones report."""

from dataclasses import dataclass

MAX_FAKE_GPUS = 64


@dataclass(frozen=True)
class Model:
    product: str
    memory_mib: int
    # As in NVML's constant: NVML_DEVICE_ARCH_<architecture>.
    architecture: str
    compute_capability: tuple[int, int]
    has_mig: bool


MODELS = {
    "t4": Model("Tesla T4", 15360, "TURING", (7, 5), has_mig=False),
    "l4": Model("NVIDIA L4", 23034, "ADA", (8, 9), has_mig=False),
    "a100-40": Model("NVIDIA A100-SXM4-40GB", 40960, "AMPERE", (8, 0), has_mig=True),
    "a100-80": Model("NVIDIA A100-SXM4-80GB", 81920, "AMPERE", (8, 0), has_mig=True),
    "h100": Model("NVIDIA H100 80GB HBM3", 81559, "HOPPER", (9, 0), has_mig=True),
    "h200": Model("NVIDIA H200", 143771, "HOPPER", (9, 0), has_mig=True),
    "b200": Model("NVIDIA B200", 183359, "BLACKWELL", (10, 0), has_mig=True),
}
