"""What every part of the fake NVML shares: reaching a GPU, and failing as NVML does. A handle is the GPU's index."""

import fcntl
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pynvml

from draplugin.gpu.fake.hardware import FakeGpu, FakeHardware, FakeState
from draplugin.gpu.fake.models import MODELS, Model


class FakeBase:
    def __init__(self, hardware: FakeHardware) -> None:
        self._hardware = hardware
        self._initialised = False
        self._opened: dict[int, int] = {}
        self._polls: Counter[int] = Counter()
        self._unmasked_minors: Collection[int] | None = None

    @contextmanager
    def only_minors(self, minors: Collection[int]) -> Iterator[None]:
        """As `calls.only_minors`, for GPUs that have no device nodes of their own."""
        self._unmasked_minors = minors
        try:
            yield
        finally:
            self._unmasked_minors = None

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
        if "stalls" in gpus[handle].faults:
            self._wait_while_stalled(handle)
        if gpus[handle].lost:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        if not gpus[handle].is_listed:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        if "failing-queries" in gpus[handle].faults:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        if "reset-required" in gpus[handle].faults:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_RESET_REQUIRED)
        return gpus[handle]

    def _wait_while_stalled(self, handle: int) -> None:
        while handle in self._opened and "stalls" in self._state().gpus[handle].faults:
            time.sleep(0.1)

    def _open(self, handle: int) -> int:
        if handle not in self._opened:
            self._opened[handle] = self._hardware.open_device(self._state().gpus[handle])
            fcntl.flock(self._opened[handle], fcntl.LOCK_SH)
        self._wait_while_stalled(handle)
        return handle

    def _has(self, handle: int, fault: str, *, supported: bool = True) -> bool:
        if not supported:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return fault in self._gpu(handle).faults

    def _described(self, handle: int) -> Model:
        """For a query that only tells an attribute."""
        if self._has(handle, "failing-descriptions"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        return self._model(handle)

    def _since(self, version: int, error: int = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND) -> None:
        """For what came with this major version of the driver."""
        if self._driver_major() < version:
            raise pynvml.NVMLError(error)

    def _driver_major(self) -> int:
        return int(self._state().driver_version.partition(".")[0])

    def _model(self, handle: int) -> Model:
        return MODELS[self._gpu(handle).model]
