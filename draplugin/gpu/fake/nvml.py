"""An object with `pynvml`'s functions and errors, over fake hardware. A handle is the GPU's index."""

import time
from typing import Any

import pynvml

from draplugin.gpu.fake.hardware import FakeGpu, FakeHardware, FakeState
from draplugin.gpu.fake.models import MODELS, Model


class FakeNvml:
    def __init__(self, hardware: FakeHardware) -> None:
        self._hardware = hardware
        self._initialised = False

    def _state(self) -> FakeState:
        if not self._initialised:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        while (state := self._hardware.read()).hangs:
            time.sleep(0.1)
        return state

    def _gpu(self, handle: int) -> FakeGpu:
        gpus = self._state().gpus
        if not 0 <= handle < len(gpus):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        if gpus[handle].lost:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return gpus[handle]

    def _model(self, handle: int) -> Model:
        return MODELS[self._gpu(handle).model]

    def nvmlInit(self) -> None:
        if not self._hardware.read().driver_loaded:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        self._initialised = True

    def nvmlShutdown(self) -> None:
        self._initialised = False

    def nvmlSystemGetDriverVersion(self) -> str:
        return self._state().driver_version

    def nvmlSystemGetCudaDriverVersion(self) -> int:
        return self._state().cuda_version

    def nvmlDeviceGetCount(self) -> int:
        return len(self._state().gpus)

    def nvmlDeviceGetHandleByIndex(self, index: int) -> int:
        self._gpu(index)
        return index

    def nvmlDeviceGetUUID(self, handle: int) -> str:
        return self._gpu(handle).uuid

    def nvmlDeviceGetMinorNumber(self, handle: int) -> int:
        return self._gpu(handle).minor

    def nvmlDeviceGetName(self, handle: int) -> str:
        return self._model(handle).product

    def nvmlDeviceGetBrand(self, handle: int) -> Any:
        self._gpu(handle)
        return pynvml.NVML_BRAND_NVIDIA

    def nvmlDeviceGetArchitecture(self, device: int) -> Any:
        return getattr(pynvml, f"NVML_DEVICE_ARCH_{self._model(device).architecture}")

    def nvmlDeviceGetCudaComputeCapability(self, handle: int) -> tuple[int, int]:
        return self._model(handle).compute_capability

    def nvmlDeviceGetMemoryInfo(self, handle: int) -> Any:
        total = self._model(handle).memory_mib << 20
        return pynvml.c_nvmlMemory_t(total=total, free=total, used=0)

    def nvmlDeviceGetPciInfo(self, handle: int) -> Any:
        bus = self._gpu(handle).bus
        return pynvml.nvmlPciInfo_t(bus=bus, busId=f"00000000:{bus:02X}:00.0")

    def nvmlDeviceGetAddressingMode(self, device: int) -> Any:
        self._gpu(device)
        return pynvml.NVML_DEVICE_ADDRESSING_MODE_HMM

    def nvmlDeviceGetMigMode(self, device: int) -> list[int]:
        if not self._model(device).has_mig:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [int(self._gpu(device).mig_mode)] * 2
