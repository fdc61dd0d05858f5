"""The fake NVML's calls for use, memory, power and temperature. The figures follow from the GPU's load."""

import time
from types import SimpleNamespace
from typing import Any

import pynvml

from draplugin.gpu.fake.cuda import is_being_tested
from draplugin.gpu.fake.hardware import FakeGpu, FakeHardware, FakeState
from draplugin.gpu.fake.load import RESERVED_BYTES, Load, load_key, memory_of, read_loads
from draplugin.gpu.fake.models import MODELS
from draplugin.gpu.worker.fake_nvml.mig import FakeMig, MigHandle

_NO_LOAD = Load()
# How far back NVML's buffer of samples goes, and the period of one sample.
_BUFFER_SECONDS = 14
_SAMPLE_MICROSECONDS = 167_000


class FakeUsage(FakeMig):
    def __init__(self, hardware: FakeHardware) -> None:
        super().__init__(hardware)
        self._loads: dict[str, Load] = {}
        self._loads_read_for: FakeState | None = None
        self._hung_until = 0.0

    def _wait_for_hung_calls(self) -> None:
        while time.monotonic() < self._hung_until:
            time.sleep(0.1)

    def _gpu_and_loads(self, handle: int) -> tuple[FakeGpu, list[Load]]:
        """A GPU in MIG mode has a load for each instance."""
        while "usage-hangs" in (gpu := self._gpu(handle)).faults:
            self._hung_until = time.monotonic() + 1
            time.sleep(0.1)
        if "usage-fails" in gpu.faults:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        if (state := self._state()) is not self._loads_read_for:
            self._loads, self._loads_read_for = read_loads(self._hardware), state
        instances: list[int | None] = [each.id for each in gpu.instances] if gpu.mig_mode else [None]
        return gpu, [self._load(gpu, instance) for instance in instances]

    def _load(self, gpu: FakeGpu, instance: int | None) -> Load:
        if "test-hangs" in gpu.faults and is_being_tested(self._hardware, gpu.uuid):
            return Load(100, memory_of(gpu, instance) * 9 // 10)
        if "leaked-memory" in gpu.faults and instance in (None, *(each.id for each in gpu.instances[:1])):
            return Load(0, memory_of(gpu, instance) * 9 // 10)
        return self._loads.get(load_key(gpu.uuid, instance), _NO_LOAD)

    def nvmlDeviceGetComputeRunningProcesses(self, handle: int) -> list[Any]:
        gpu, loads = self._gpu_and_loads(handle)
        if not (loads and "leaked-memory" in gpu.faults and (pid := self._hardware.leaking_processes().get(gpu.uuid))):
            return []
        instance = gpu.instances[0].id if gpu.mig_mode else 0xFFFFFFFF
        return [SimpleNamespace(pid=pid, usedGpuMemory=loads[0].memory_bytes, gpuInstanceId=instance)]

    def nvmlDeviceGetGraphicsRunningProcesses(self, handle: int) -> list[Any]:
        return []

    def _load_outside_mig_mode(self, handle: int) -> Load:
        gpu, loads = self._gpu_and_loads(handle)
        if gpu.mig_mode:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return loads[0]

    def nvmlDeviceGetUtilizationRates(self, handle: int) -> Any:
        return pynvml.c_nvmlUtilization_t(gpu=self._load_outside_mig_mode(handle).utilization)

    def nvmlDeviceGetSamples(self, device: int, sampling_type: int, timeStamp: int) -> tuple[int, list[Any]]:
        load, now = self._load_outside_mig_mode(device), time.time()
        busy_at = now if load.utilization else load.ended_at
        if int(busy_at * 1e6) <= timeStamp or busy_at < now - _BUFFER_SECONDS:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        sample = pynvml.c_nvmlSample_t(timeStamp=int(busy_at * 1e6))
        sample.sampleValue.uiVal = load.utilization or 1
        return pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, [sample]

    def nvmlDeviceGetEncoderUtilization(self, handle: int) -> list[int]:
        self._load_outside_mig_mode(handle)
        return [0, _SAMPLE_MICROSECONDS]

    def nvmlDeviceGetDecoderUtilization(self, handle: int) -> list[int]:
        load = self._load_outside_mig_mode(handle)
        return [load.percent if load.is_video else 0, _SAMPLE_MICROSECONDS]

    def nvmlDeviceGetMemoryInfo(self, handle: int | MigHandle, version: int | None = None) -> Any:
        if isinstance(handle, MigHandle):
            (gpu, _), instance = self._gpu_and_loads(handle.gpu), self._instance(handle).id
            used = self._load(gpu, instance).memory_bytes
            total, reserved = memory_of(gpu, instance), 0
        else:
            # Discovery asks with no version, and the faults of usage leave it alone.
            gpu, loads = self._gpu_and_loads(handle) if version else (self._gpu(handle), [])
            total, reserved, used = memory_of(gpu, None), RESERVED_BYTES, sum(load.memory_bytes for load in loads)
        if not total:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        if version:
            return pynvml.c_nvmlMemory_v2_t(total=total, reserved=reserved, used=used, free=total - reserved - used)
        return pynvml.c_nvmlMemory_t(total=total, used=reserved + used, free=total - reserved - used)

    def nvmlDeviceGetPowerUsage(self, handle: int) -> int:
        gpu, loads = self._gpu_and_loads(handle)
        if "no-power-reading" in gpu.faults:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        # In milliwatts. At rest it draws a tenth of the most.
        return MODELS[gpu.model].watts * (100 + 9 * _mean_percent(loads))

    def nvmlDeviceGetPowerManagementLimit(self, handle: int) -> int:
        gpu = self._gpu(handle)
        return self._hardware.power_limits().get(gpu.uuid, MODELS[gpu.model].watts * 1000)

    def nvmlDeviceGetTemperature(self, handle: int, sensor: int) -> int:
        gpu, loads = self._gpu_and_loads(handle)
        return 92 if "thermal" in gpu.faults else 30 + _mean_percent(loads) // 2

    def nvmlDeviceGetTemperatureV(self, handle: int, sensor: int) -> int:
        self._since(565)
        return self.nvmlDeviceGetTemperature(handle, sensor)


def _mean_percent(loads: list[Load]) -> int:
    return sum(load.percent for load in loads) // max(1, len(loads))
