"""An object with `pynvml`'s functions and errors, over fake hardware."""

import os
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import pynvml

from draplugin.gpu.fake.mig import FakeMig, MigHandle

_SLOWDOWNS = {
    "thermal": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power-brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}
_EVENT_TYPES = (
    pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError | pynvml.nvmlEventMigConfigChange
)
_NVLINKS = 12


@dataclass
class _EventSet:
    # By handle, the time of the last event that was delivered. Earlier ones are lost, as real ones are.
    delivered: dict[int, float] = field(default_factory=dict)


class FakeNvml(FakeMig):
    def nvmlInit(self) -> None:
        if code := self._hardware.read().init_error:
            raise pynvml.NVMLError(code)
        self._initialised = True
        state = self._state()
        for handle, gpu in enumerate(state.gpus):
            if self._unveiled is None or state.opens_all or gpu.minor in self._unveiled:
                self._open(handle)

    def nvmlShutdown(self) -> None:
        self._initialised = False
        while self._opened:
            os.close(self._opened.popitem()[1])

    def nvmlSystemGetDriverVersion(self) -> str:
        return self._state().driver_version

    def nvmlSystemGetCudaDriverVersion(self) -> int:
        return self._state().cuda_version

    def nvmlDeviceGetCount(self) -> int:
        return 0 if self._state().gpus_hidden else len(self._state().gpus)

    def nvmlDeviceGetHandleByIndex(self, index: int) -> int:
        self._gpu(index)
        if index not in self._opened:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return index

    def _find(self, wanted: str) -> int:
        for index, gpu in enumerate(self._state().gpus):
            if wanted in (gpu.uuid, f"0000:{gpu.bus:02x}:00.0"):
                return self.nvmlDeviceGetHandleByIndex(index)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetHandleByPciBusId(self, pciBusId: str) -> int:
        return self._find(pciBusId)

    def nvmlDeviceGetHandleByUUID(self, uuid: str) -> int:
        return self._find(uuid)

    def nvmlDeviceGetUUID(self, handle: int | MigHandle) -> str:
        return self._mig_uuid(handle) if isinstance(handle, MigHandle) else self._gpu(handle).uuid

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
        down = self._has(device, "nvlink-down", supported=bool(self._model(device).mig_profiles) and link < _NVLINKS)
        return int(not (down and link == 0))

    def nvmlDeviceGetGpuFabricInfoV(self, device: int, gpuFabricInfo: Any) -> Any:
        down = self._has(device, "fabric-down", supported=self._model(device).architecture in ("HOPPER", "BLACKWELL"))
        states = (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS)
        gpuFabricInfo._obj.state = states[down]
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCurrentClocksEventReasons(self, handle: int) -> int:
        return sum(bit for fault, bit in _SLOWDOWNS.items() if self._has(handle, fault))

    def nvmlDeviceGetTotalEccErrors(self, handle: int, errorType: int, counterType: int) -> int:
        return sum(xid == 48 for _, xid, _ in self._gpu(handle).xids)

    def nvmlDeviceGetTotalEnergyConsumption(self, handle: int) -> int:
        # A real counter has grown for days when a reset starts it again. Here it grows too, and falls by far more.
        return (1 << 50) // (1 + self._gpu(handle).resets) + int(time.time() * 10)

    def nvmlDeviceGetPersistenceMode(self, handle: int) -> Any:
        self._gpu(handle)
        return pynvml.NVML_FEATURE_ENABLED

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
        gpus = None
        while True:
            before, gpus = gpus, self._state().gpus
            for handle, delivered in eventSet.delivered.items() if gpus is not before else ():
                events = [
                    (at, pynvml.nvmlEventTypeXidCriticalError, xid, where) for at, xid, where in gpus[handle].xids
                ]
                events.append((gpus[handle].mig_changed_at, pynvml.nvmlEventMigConfigChange, 0, None))
                if new := [event for event in events if event[0] > delivered]:
                    eventSet.delivered[handle], kind, data, instance = min(new, key=lambda event: event[0])
                    where = 0xFFFFFFFF if instance is None else instance
                    return SimpleNamespace(device=handle, eventType=kind, eventData=data, gpuInstanceId=where)
            if any(gpus[handle].lost for handle in eventSet.delivered):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            if time.monotonic() > end:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
            time.sleep(0.25)
