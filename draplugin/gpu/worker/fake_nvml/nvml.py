"""An object with `pynvml`'s functions and errors, over fake hardware."""

import os
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import pynvml

from draplugin.gpu.fake.models import MODELS
from draplugin.gpu.host_files.root import Root, majors
from draplugin.gpu.model import PERSISTENCED_SOCKET, UVM
from draplugin.gpu.worker.fake_nvml.mig import MigHandle
from draplugin.gpu.worker.fake_nvml.usage import FakeUsage

_SLOWDOWNS = {
    "thermal": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power-brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}
_FABRIC_STATUSES = {"fabric-failed": pynvml.NVML_ERROR_UNKNOWN, "no-fabric": pynvml.NVML_ERROR_NOT_SUPPORTED}
_EVENT_TYPES = (
    pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError | pynvml.nvmlEventMigConfigChange
)


@dataclass
class _EventSet:
    # By handle, the time of the last event that was delivered. Earlier ones are lost, as real ones are.
    delivered: dict[int, float] = field(default_factory=dict)


class FakeNvml(FakeUsage):
    def nvmlInit(self) -> None:
        if code := self._hardware.read().init_error:
            raise pynvml.NVMLError(code)
        self._initialised = True
        state = self._state()
        for handle, gpu in enumerate(state.gpus):
            if self._unmasked_minors is None or state.opens_all or gpu.minor in self._unmasked_minors:
                self._open(handle)

    def nvmlShutdown(self) -> None:
        self._wait_for_hung_calls()
        self._initialised = False
        while self._opened:
            os.close(self._opened.popitem()[1])

    def nvmlSystemGetDriverVersion(self) -> str:
        return self._state().driver_version

    def nvmlSystemGetCudaDriverVersion(self) -> int:
        return self._state().cuda_version

    def nvmlDeviceGetCount(self) -> int:
        return 0 if self._state().gpus_hidden else sum(gpu.is_listed for gpu in self._state().gpus)

    def nvmlDeviceGetHandleByIndex(self, index: int) -> int:
        listed = [handle for handle, gpu in enumerate(self._state().gpus) if gpu.is_listed]
        return self._handle(listed[index] if 0 <= index < len(listed) else -1)

    def _handle(self, handle: int) -> int:
        if self._has(handle, "no-access"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        if handle not in self._opened:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return handle

    def _find(self, wanted: str) -> int:
        for index, gpu in enumerate(self._state().gpus):
            if wanted in (gpu.uuid, gpu.address):
                return self._handle(index)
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
        return self._described(handle).product

    def nvmlDeviceGetSerial(self, handle: int) -> str:
        return f"165{int(self._gpu(handle).uuid[-8:], 16):010d}"

    def nvmlDeviceGetBrand(self, handle: int) -> Any:
        self._described(handle)
        return pynvml.NVML_BRAND_NVIDIA

    def nvmlDeviceGetArchitecture(self, device: int) -> Any:
        return getattr(pynvml, f"NVML_DEVICE_ARCH_{self._described(device).architecture}")

    def nvmlDeviceGetCudaComputeCapability(self, handle: int) -> tuple[int, int]:
        return self._described(handle).compute_capability

    def nvmlDeviceGetPciInfo(self, handle: int) -> Any:
        bus = self._gpu(handle).bus
        return pynvml.nvmlPciInfo_t(bus=bus, busId=f"00000000:{bus:02X}:00.0")

    def nvmlDeviceGetAddressingMode(self, device: int) -> Any:
        self._since(580)
        has_memory, loaded = self._described(device).memory_mib, majors(Root(self._hardware.root))
        if loaded and UVM not in loaded:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        return pynvml.NVML_DEVICE_ADDRESSING_MODE_HMM if has_memory else pynvml.NVML_DEVICE_ADDRESSING_MODE_ATS

    def nvmlDeviceGetVirtualizationMode(self, handle: int) -> Any:
        is_vgpu = self._has(handle, "vgpu")
        return pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU if is_vgpu else pynvml.NVML_GPU_VIRTUALIZATION_MODE_NONE

    def nvmlDeviceGetPerformanceState(self, handle: int) -> Any:
        self._polls[handle] += 1
        if self._has(handle, "flaky-queries") and self._polls[handle] % 2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        return pynvml.NVML_PSTATE_8 if self._has(handle, "saving-power") else pynvml.NVML_PSTATE_0

    def nvmlDeviceGetFieldValues(self, handle: int, fieldIds: list[int | tuple[int, int]]) -> Any:
        gpu, links = self._gpu(handle), self._links(handle)
        known: dict[object, int] = {
            pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: int("recovery-action" in gpu.faults),
            pynvml.NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT: sum(links) if MODELS[gpu.model].has_nvswitch else 0,
        }
        if self._driver_major() >= 550:
            known |= {(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link): state for link, state in enumerate(links)}
        values = (pynvml.c_nvmlFieldValue_t * len(fieldIds))()
        for value, field_id in zip(values, fieldIds, strict=True):
            value.nvmlReturn = pynvml.NVML_SUCCESS if field_id in known else pynvml.NVML_ERROR_NOT_SUPPORTED
            value.value.uiVal = known.get(field_id, 0)
        return values

    def nvmlDeviceGetRemappedRows(self, device: int) -> tuple[int, int, int, int]:
        pending = self._has(device, "remap-pending", supported=self._model(device).compute_capability >= (8, 0))
        return 0, int(pending), int(pending), int(self._has(device, "remap-failed"))

    def nvmlDeviceGetRowRemapperHistogram(self, device: int) -> Any:
        is_worn = self._has(device, "few-spare-rows", supported=self._model(device).compute_capability >= (8, 0))
        return pynvml.c_nvmlRowRemapperHistogramValues(max=2560 - is_worn, none=int(is_worn))

    def nvmlDeviceGetSramEccErrorStatus(self, device: int, status: Any) -> Any:
        self._since(550)
        has_it = self._model(device).compute_capability >= (8, 0)
        status._obj.bThresholdExceeded = self._has(device, "sram-threshold", supported=has_it)
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCurrPcieLinkWidth(self, handle: int) -> int:
        self._described(handle)
        return 2 if self._has(handle, "saving-power") else 8 if self._has(handle, "pcie-lanes") else 16

    def nvmlDeviceGetCurrPcieLinkGeneration(self, handle: int) -> int:
        return 1 if self._has(handle, "saving-power") else self.nvmlDeviceGetMaxPcieLinkGeneration(handle)

    def nvmlDeviceGetMaxPcieLinkGeneration(self, handle: int) -> int:
        return {7: 3, 8: 4}.get(self._described(handle).compute_capability[0], 5)

    def nvmlDeviceGetPcieReplayCounter(self, handle: int) -> int:
        return self._count(handle, "pcie-replays", 20)

    def _count(self, handle: int, fault: str, each_second: int) -> int:
        """A counter that grows for as long as the GPU has this fault."""
        return int(time.monotonic() * each_second) if self._has(handle, fault) else 0

    def nvmlDeviceGetRetiredPagesPendingStatus(self, device: int) -> int:
        return int(self._has(device, "retirement-pending", supported=self._model(device).compute_capability < (8, 0)))

    def _links(self, handle: int) -> list[int]:
        """The state of each."""
        gpu, model = self._gpu(handle), self._model(handle)
        wired = model.mesh[handle % len(model.mesh)] if model.mesh else model.nvlinks
        if model.is_bridged and handle ^ 1 >= len(self._state().gpus):
            wired = 0
        # MIG mode switches the links off, and it is Fabric Manager that trains those to an NVSwitch.
        if gpu.mig_mode or "nvlinks-down" in gpu.faults or ("fabric-down" in gpu.faults and model.has_nvswitch):
            wired = 0
        return [int(("nvlink-down" in gpu.faults) <= link < wired) for link in range(model.nvlinks)]

    def nvmlDeviceGetNvLinkState(self, device: int, link: int) -> int:
        if link >= len(links := self._links(device)):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return links[link]

    def nvmlDeviceGetNvLinkRemotePciInfo(self, device: int, link: int) -> Any:
        if self._has(device, "failing-topology", supported=self._model(device).is_bridged):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        bus = self._state().gpus[device ^ 1].bus
        return pynvml.nvmlPciInfo_t(bus=bus, busId=f"00000000:{bus:02X}:00.0")

    def nvmlDeviceGetGpuFabricInfo(self, device: int, gpuFabricInfo: Any) -> Any:
        model, info = self._model(device), gpuFabricInfo._obj
        has_fabric = model.has_nvswitch and model.architecture != "AMPERE"
        # MIG mode keeps a GPU from asking Fabric Manager.
        if self._has(device, "fabric-down", supported=has_fabric) or self._gpu(device).mig_mode:
            info.state = pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS
        else:
            info.state = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
            info.status = next((code for fault, code in _FABRIC_STATUSES.items() if self._has(device, fault)), 0)
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetGpuFabricInfoV(self, device: int, gpuFabricInfo: Any) -> Any:
        self._since(550)
        if isinstance(gpuFabricInfo._obj, pynvml.c_nvmlGpuFabricInfo_v3_t):
            self._since(580, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
        return self.nvmlDeviceGetGpuFabricInfo(device, gpuFabricInfo)

    def nvmlDeviceGetCurrentClocksThrottleReasons(self, handle: int) -> int:
        return sum(bit for fault, bit in _SLOWDOWNS.items() if self._has(handle, fault))

    def nvmlDeviceGetCurrentClocksEventReasons(self, handle: int) -> int:
        self._since(535)
        return self.nvmlDeviceGetCurrentClocksThrottleReasons(handle)

    def nvmlDeviceGetTotalEccErrors(self, handle: int, errorType: int, counterType: int) -> int:
        if errorType == pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED:
            return self._count(handle, "ecc-flood", 500)
        return sum(xid == 48 for _, xid, _ in self._gpu(handle).xids)

    def nvmlDeviceGetTotalEnergyConsumption(self, handle: int) -> int:
        # A real counter has grown for days when a reset starts it again. Here it grows too, and falls by far more.
        return (1 << 50) // (1 + self._gpu(handle).resets) + int(time.time() * 10)

    def nvmlDeviceGetPersistenceMode(self, handle: int) -> Any:
        if self._has(handle, "persistence-off"):
            return 0
        # Where the node runs nvidia-persistenced, NVML asks it, and says "off" if it cannot be reached.
        return int(self._hardware.can_reach(PERSISTENCED_SOCKET))

    def nvmlDeviceGetComputeMode(self, handle: int) -> int:
        return self._hardware.compute_modes().get(self._gpu(handle).uuid, 0)

    def nvmlDeviceSetComputeMode(self, handle: int, mode: int) -> None:
        self._hardware.set_compute_mode(self._gpu(handle).uuid, mode)

    def nvmlEventSetCreate(self) -> _EventSet:
        return _EventSet()

    def nvmlDeviceGetSupportedEventTypes(self, handle: int) -> Any:
        self._gpu(handle)
        return _EVENT_TYPES

    def nvmlDeviceRegisterEvents(self, handle: int, eventTypes: int, eventSet: _EventSet) -> None:
        if self._has(handle, "failing-events"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        if eventTypes & ~_EVENT_TYPES:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        eventSet.delivered[handle] = time.time()

    def nvmlEventSetWait_v2(self, eventSet: _EventSet, timeoutms: int) -> Any:
        end = time.monotonic() + timeoutms / 1000
        gpus = None
        while True:
            before, gpus = gpus, self._state().gpus
            for handle, delivered in list(eventSet.delivered.items()) if gpus is not before else ():
                events = [
                    (at, pynvml.nvmlEventTypeXidCriticalError, xid, where) for at, xid, where in gpus[handle].xids
                ]
                events.append((gpus[handle].mig_changed_at, pynvml.nvmlEventMigConfigChange, 0, None))
                if new := [event for event in events if event[0] > delivered]:
                    eventSet.delivered[handle], kind, data, instance = min(new, key=lambda event: event[0])
                    where = 0xFFFFFFFF if instance is None else instance
                    return SimpleNamespace(device=handle, eventType=kind, eventData=data, gpuInstanceId=where)
            if any(gpus[handle].lost for handle in list(eventSet.delivered)):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            if time.monotonic() > end:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
            time.sleep(max(0, min(0.25, end - time.monotonic())))
