"""Reads each GPU's use, memory, power and temperature, in a way that cannot affect what is concluded of its health."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from draplugin.gpu.model import InstanceMemory, Usage
from draplugin.gpu.worker import mig


class OpenGpu(NamedTuple):
    handle: object
    is_in_mig_mode: bool


class UsageReader:
    """Its calls run in a thread of their own, so that one that is slow or hangs holds up no reading and no event."""

    def __init__(self, nvml: Any, wait_seconds: float) -> None:
        self._nvml = nvml
        self._wait_seconds = wait_seconds
        # Each poll skips the GPUs for which an earlier poll's thread is still waiting.
        self._being_read: set[str] = set()
        self._unsent: dict[str, dict[str, Any]] = {}
        # By UUID, the time of the newest utilization sample so far, in microseconds on the wall clock.
        self._newest_sample: dict[str, int] = {}

    def read(self, gpus: Mapping[str, OpenGpu]) -> dict[str, dict[str, Any]]:
        """By UUID, the fields of each `Usage` that is ready in time. One that is late comes with the next call."""
        thread = threading.Thread(target=self._read_all, args=[gpus], daemon=True)
        thread.start()
        thread.join(self._wait_seconds)
        return {uuid: self._unsent.pop(uuid) for uuid in gpus if uuid in self._unsent}

    def _read_all(self, gpus: Mapping[str, OpenGpu]) -> None:
        for uuid, gpu in gpus.items():
            if uuid in self._being_read:
                continue
            self._being_read.add(uuid)
            try:
                usage = self._read(uuid, gpu)
            finally:
                self._being_read.discard(uuid)
            fields = vars(usage) | {"instances": list(map(vars, usage.instances))}
            # If this replaces figures that came late, the work that they showed must not be lost.
            if self._unsent.get(uuid, {}).get("has_worked"):
                fields["has_worked"] = True
            self._unsent[uuid] = fields

    def _read(self, uuid: str, gpu: OpenGpu) -> Usage:
        nvml, handle, began = self._nvml, gpu.handle, time.monotonic()
        rates = _figure(nvml.nvmlDeviceGetUtilizationRates, handle)
        memory = _memory(nvml, handle)
        return Usage(
            read_at=began,
            utilization=rates.gpu if rates else None,
            has_worked=(rates.gpu > 0 or self._has_worked_unseen(uuid, handle)) if rates else None,
            memory_used_bytes=memory.used if memory else None,
            memory_total_bytes=memory.total if memory else None,
            power_milliwatts=_figure(nvml.nvmlDeviceGetPowerUsage, handle),
            temperature_celsius=_temperature(nvml, handle),
            instances=tuple(_instances(nvml, handle)) if gpu.is_in_mig_mode else (),
        )

    def _has_worked_unseen(self, uuid: str, handle: object) -> bool:
        """The utilization leaves out kernels that ran between two polls, and all that the video engines do."""
        nvml, since = self._nvml, self._newest_sample.get(uuid, 0)
        if since > time.time_ns() // 1000:
            since = 0  # The clock has been set back, and no sample would count until it had caught up.
        # NVML answers "not found" if it has no new sample.
        _, samples = _figure(nvml.nvmlDeviceGetSamples, handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, since) or (0, [])
        self._newest_sample[uuid] = max((sample.timeStamp for sample in samples), default=since)
        if any(sample.sampleValue.uiVal for sample in samples):
            return True
        encoder, _period = _figure(nvml.nvmlDeviceGetEncoderUtilization, handle) or (0, 0)
        decoder, _period = _figure(nvml.nvmlDeviceGetDecoderUtilization, handle) or (0, 0)
        return bool(encoder or decoder)


class MemoryReader:
    """Reads the memory in use between two polls, when the driver asks. A GPU that hangs holds up no other."""

    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        self._send = send
        self._threads: dict[str, threading.Thread] = {}

    def read(self, nvml: Any, gpus: Mapping[str, OpenGpu]) -> None:
        for uuid, gpu in gpus.items():
            if uuid not in self._threads or not self._threads[uuid].is_alive():
                self._threads[uuid] = thread = threading.Thread(target=self._read, args=[nvml, uuid, gpu], daemon=True)
                thread.start()

    def _read(self, nvml: Any, uuid: str, gpu: OpenGpu) -> None:
        began, memory = time.monotonic(), _memory(nvml, gpu.handle)
        fields = {
            "read_at": began,
            "memory_used_bytes": memory.used if memory else None,
            "instances": list(map(vars, _instances(nvml, gpu.handle))) if gpu.is_in_mig_mode else [],
        }
        if memory and memory.used:
            processes = [
                *(_figure(nvml.nvmlDeviceGetComputeRunningProcesses, gpu.handle) or ()),
                *(_figure(nvml.nvmlDeviceGetGraphicsRunningProcesses, gpu.handle) or ()),
            ]
            fields["processes"] = [(each.pid, each.usedGpuMemory or 0, each.gpuInstanceId) for each in processes]
        self._send({"uuid": uuid, "memory": fields})


def _figure(query: Callable[..., Any], *arguments: object) -> Any:
    """None after any error. If the GPU itself has failed, the health poll finds that out."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _memory(nvml: Any, handle: object) -> Any:
    # Version 1 counts what the NVIDIA driver reserves as used, which is 615 MiB on an H200 that does nothing.
    return _figure(nvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)


def _temperature(nvml: Any, handle: object) -> Any:
    # Older drivers have only the first call, which NVIDIA has deprecated in favour of the second.
    celsius = _figure(nvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
    return _figure(nvml.nvmlDeviceGetTemperatureV, handle, pynvml.NVML_TEMPERATURE_GPU) if celsius is None else celsius


def _instances(nvml: Any, handle: object) -> Iterator[InstanceMemory]:
    with suppress(pynvml.NVMLError):
        # The compute instances of one GPU instance share its memory, so one of them is enough.
        for instance, device in dict(mig.devices(nvml, handle)).items():
            if memory := _memory(nvml, device):
                yield InstanceMemory(instance, memory.used, memory.total)
