"""Asks NVML what GPUs there are.

Any of these calls can hang, so this runs only in the worker process.
"""

from typing import Any

import pynvml

from draplugin.gpu.model import UNKNOWN, Gpu, Inventory
from draplugin.gpu.worker import mig, nvlink
from draplugin.gpu.worker.calls import SET_UP_ERRORS, field_value, if_it_answers, initialised, optional

# Spelled as NVIDIA's DRA driver publishes them, since manifests select on these.
_BRANDS = {
    pynvml.NVML_BRAND_QUADRO: "Quadro",
    pynvml.NVML_BRAND_TESLA: "Tesla",
    pynvml.NVML_BRAND_NVS: "NVS",
    pynvml.NVML_BRAND_GRID: "Grid",
    pynvml.NVML_BRAND_GEFORCE: "GeForce",
    pynvml.NVML_BRAND_TITAN: "Titan",
    pynvml.NVML_BRAND_NVIDIA_VAPPS: "NvidiaVApps",
    pynvml.NVML_BRAND_NVIDIA_VPC: "NvidiaVPC",
    pynvml.NVML_BRAND_NVIDIA_VCS: "NvidiaVCS",
    pynvml.NVML_BRAND_NVIDIA_VWS: "NvidiaVWS",
    pynvml.NVML_BRAND_NVIDIA_CLOUD_GAMING: "NvidiaCloudGaming",
    pynvml.NVML_BRAND_QUADRO_RTX: "QuadroRTX",
    pynvml.NVML_BRAND_NVIDIA_RTX: "NvidiaRTX",
    pynvml.NVML_BRAND_NVIDIA: "Nvidia",
    pynvml.NVML_BRAND_GEFORCE_RTX: "GeForceRTX",
    pynvml.NVML_BRAND_TITAN_RTX: "TitanRTX",
}
_ARCHITECTURES = {
    pynvml.NVML_DEVICE_ARCH_KEPLER: "Kepler",
    pynvml.NVML_DEVICE_ARCH_MAXWELL: "Maxwell",
    pynvml.NVML_DEVICE_ARCH_PASCAL: "Pascal",
    pynvml.NVML_DEVICE_ARCH_VOLTA: "Volta",
    pynvml.NVML_DEVICE_ARCH_TURING: "Turing",
    pynvml.NVML_DEVICE_ARCH_AMPERE: "Ampere",
    pynvml.NVML_DEVICE_ARCH_ADA: "Ada Lovelace",
    pynvml.NVML_DEVICE_ARCH_HOPPER: "Hopper",
    pynvml.NVML_DEVICE_ARCH_BLACKWELL: "Blackwell",
    pynvml.NVML_DEVICE_ARCH_RUBIN: "Rubin",
}
_ADDRESSING_MODES = {
    pynvml.NVML_DEVICE_ADDRESSING_MODE_NONE: "None",
    pynvml.NVML_DEVICE_ADDRESSING_MODE_HMM: "HMM",
    pynvml.NVML_DEVICE_ADDRESSING_MODE_ATS: "ATS",
}


def discover(nvml: Any) -> Inventory:
    with initialised(nvml):
        return _inventory(nvml)


def _inventory(nvml: Any) -> Inventory:
    gpus, left_out, denied, ailing = [], [], [], []
    for index in range(count := nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            gpus.append(_describe(nvml, index, handle, is_alone=count == 1))
        except pynvml.NVMLError as error:
            left_out.append(f"the GPU at index {index} does not answer NVML ({error})")
            if error.value in SET_UP_ERRORS:
                denied.append(index)
            elif error.value != pynvml.NVML_ERROR_GPU_IS_LOST:
                ailing.append(index)
    cuda = nvml.nvmlSystemGetCudaDriverVersion()
    versions = nvml.nvmlSystemGetDriverVersion(), f"{cuda // 1000}.{cuda % 1000 // 10}"
    return Inventory(*versions, tuple(gpus), tuple(left_out), tuple(denied), tuple(ailing))


def _describe(nvml: Any, index: int, handle: object, *, is_alone: bool) -> Gpu:
    """Only its UUID, minor and MIG set-up are needed to hand it out. Any other query may fail by itself."""
    capability = if_it_answers(nvml.nvmlDeviceGetCudaComputeCapability, handle)
    pci = if_it_answers(nvml.nvmlDeviceGetPciInfo, handle)
    memory_bytes = if_it_answers(_memory_bytes, nvml, handle)
    has_nvswitch = bool(if_it_answers(field_value, nvml, handle, pynvml.NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT))
    peers = None if has_nvswitch or is_alone else if_it_answers(nvlink.remote_addresses, nvml, handle)
    return Gpu(
        index=index,
        uuid=nvml.nvmlDeviceGetUUID(handle),
        minor=nvml.nvmlDeviceGetMinorNumber(handle),
        product=if_it_answers(nvml.nvmlDeviceGetName, handle) or "",
        brand=_BRANDS.get(if_it_answers(nvml.nvmlDeviceGetBrand, handle), UNKNOWN),
        architecture=_ARCHITECTURES.get(if_it_answers(nvml.nvmlDeviceGetArchitecture, handle), UNKNOWN),
        compute_capability=".".join(map(str, capability or ())),
        memory_bytes=memory_bytes or 0,
        has_no_memory=memory_bytes == 0,
        pci_bus_id=_as_in_sysfs(pci.busId) if pci else None,
        addressing_mode=_ADDRESSING_MODES.get(if_it_answers(nvml.nvmlDeviceGetAddressingMode, handle)),
        mig=mig.state(nvml, handle),
        mig_profiles=mig.profiles(nvml, handle),
        is_vgpu=if_it_answers(nvml.nvmlDeviceGetVirtualizationMode, handle) == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
        serial=if_it_answers(nvml.nvmlDeviceGetSerial, handle),
        has_nvswitch=has_nvswitch,
        nvlink_peers=None if peers is None else tuple(filter(None, map(_as_in_sysfs, peers))),
        clique=if_it_answers(nvlink.clique, nvml, handle),
    )


def _memory_bytes(nvml: Any, handle: object) -> int:
    # GPUs that share the CPU's memory have none of their own.
    memory = optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    return int(memory.total) if memory else 0


def _as_in_sysfs(bus_id: str) -> str | None:
    """00000000:3B:00.0 becomes 0000:3b:00.0."""
    domain, colon, rest = bus_id.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}" if colon else None
