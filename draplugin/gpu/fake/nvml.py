"""An object with `pynvml`'s functions and errors, over fake hardware. A handle is the GPU's index."""

import fcntl
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import pynvml

from draplugin.gpu.fake.hardware import FakeGpu, FakeHardware, FakeState
from draplugin.gpu.fake.models import MODELS, Model

_SLOWDOWNS = {
    "thermal": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power-brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}
_EVENT_TYPES = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
_NVLINKS = 12


@dataclass
class _EventSet:
    # By handle, the time of the last event that was delivered. Earlier ones are lost, as real ones are.
    delivered: dict[int, float] = field(default_factory=dict)


class FakeNvml:
    def __init__(self, hardware: FakeHardware) -> None:
        self._hardware = hardware
        self._initialised = False
        self._opened: set[int] = set()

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
        if "failing-queries" in gpus[handle].faults:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        if "reset-required" in gpus[handle].faults:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_RESET_REQUIRED)
        return gpus[handle]

    def _open(self, handle: int) -> int:
        if handle not in self._opened:
            self._opened.add(handle)
            fcntl.flock(self._hardware.open_device(self._state().gpus[handle]), fcntl.LOCK_SH)
        return handle

    def _has(self, handle: int, fault: str, *, supported: bool = True) -> bool:
        if not supported:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return fault in self._gpu(handle).faults

    def _model(self, handle: int) -> Model:
        return MODELS[self._gpu(handle).model]

    def nvmlInit(self) -> None:
        if code := self._hardware.read().init_error:
            raise pynvml.NVMLError(code)
        self._initialised = True
        state = self._state()
        for handle in range(len(state.gpus)) if state.opens_all else ():
            self._open(handle)

    def nvmlShutdown(self) -> None:
        self._initialised = False

    def nvmlSystemGetDriverVersion(self) -> str:
        return self._state().driver_version

    def nvmlSystemGetCudaDriverVersion(self) -> int:
        return self._state().cuda_version

    def nvmlDeviceGetCount(self) -> int:
        return 0 if self._state().gpus_hidden else len(self._state().gpus)

    def nvmlDeviceGetHandleByIndex(self, index: int) -> int:
        self._gpu(index)
        return self._open(index)

    def _find(self, wanted: str) -> int:
        for index, gpu in enumerate(self._state().gpus):
            if wanted in (gpu.uuid, f"0000:{gpu.bus:02x}:00.0"):
                return self.nvmlDeviceGetHandleByIndex(index)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetHandleByPciBusId(self, pciBusId: str) -> int:
        return self._find(pciBusId)

    def nvmlDeviceGetHandleByUUID(self, uuid: str) -> int:
        return self._find(uuid)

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

    def nvmlDeviceGetPerformanceState(self, handle: int) -> Any:
        self._gpu(handle)
        return pynvml.NVML_PSTATE_0

    def nvmlDeviceGetFieldValues(self, handle: int, fieldIds: list[int]) -> Any:
        values = (pynvml.c_nvmlFieldValue_t * len(fieldIds))()
        for value, field_id in zip(values, fieldIds, strict=True):
            known = field_id == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
            value.nvmlReturn = pynvml.NVML_SUCCESS if known else pynvml.NVML_ERROR_NOT_SUPPORTED
            value.value.uiVal = pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET * self._has(handle, "recovery-action")
        return values

    def nvmlDeviceGetRemappedRows(self, device: int) -> tuple[int, int, int, int]:
        pending = self._has(device, "remap-pending", supported=self._model(device).architecture != "TURING")
        return 0, int(pending), int(pending), int(self._has(device, "remap-failed"))

    def nvmlDeviceGetRetiredPagesPendingStatus(self, device: int) -> int:
        return int(self._has(device, "retirement-pending", supported=self._model(device).architecture == "TURING"))

    def nvmlDeviceGetNvLinkState(self, device: int, link: int) -> int:
        down = self._has(device, "nvlink-down", supported=self._model(device).has_mig and link < _NVLINKS)
        return int(not (down and link == 0))

    def nvmlDeviceGetGpuFabricInfoV(self, device: int, gpuFabricInfo: Any) -> Any:
        down = self._has(device, "fabric-down", supported=self._model(device).architecture in ("HOPPER", "BLACKWELL"))
        states = (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS)
        gpuFabricInfo._obj.state = states[down]
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCurrentClocksEventReasons(self, handle: int) -> int:
        return sum(bit for fault, bit in _SLOWDOWNS.items() if self._has(handle, fault))

    def nvmlDeviceGetTotalEccErrors(self, handle: int, errorType: int, counterType: int) -> int:
        return sum(xid == 48 for _, xid in self._gpu(handle).xids)

    def nvmlDeviceGetTotalEnergyConsumption(self, handle: int) -> int:
        # A real counter grows for days and starts again at a reset. All that matters here is that it falls.
        return (1 << 40) // (1 + self._gpu(handle).resets)

    def nvmlEventSetCreate(self) -> _EventSet:
        return _EventSet()

    def nvmlDeviceGetSupportedEventTypes(self, handle: int) -> Any:
        self._gpu(handle)
        return _EVENT_TYPES

    def nvmlDeviceRegisterEvents(self, handle: int, eventTypes: int, eventSet: _EventSet) -> None:
        if eventTypes & ~_EVENT_TYPES:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        eventSet.delivered[handle] = time.time()

    def nvmlEventSetWait_v2(self, eventSet: _EventSet, timeoutms: int) -> Any:
        end = time.monotonic() + timeoutms / 1000
        while True:
            version, gpus = self._hardware.version(), self._state().gpus
            for handle, delivered in eventSet.delivered.items():
                for at, xid in gpus[handle].xids:
                    if at > delivered:
                        eventSet.delivered[handle] = at
                        kind = pynvml.nvmlEventTypeXidCriticalError
                        return SimpleNamespace(device=handle, eventType=kind, eventData=xid)
            if any(gpus[handle].lost for handle in eventSet.delivered):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            while self._hardware.version() == version:
                if time.monotonic() > end:
                    raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
                time.sleep(0.1)
