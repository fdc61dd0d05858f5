"""Reads what changes slowly: the PCIe link, and the wear of a GPU's memory."""

import ctypes
import math
import time
from typing import Any

import pynvml

from draplugin.gpu.worker.calls import if_it_answers

_MINUTE = 60
_POLLS_PER_READ = 12


def per_minute(then: int | None, now: int | None, seconds: float) -> int | None:
    """A shorter time is not scaled up, or a single error could pass for many."""
    if then is None or now is None or now < then:
        return None
    return int((now - then) * _MINUTE / max(seconds, _MINUTE))


class Wear:
    def __init__(self, nvml: Any, handle: object, poll_seconds: float) -> None:
        self._nvml, self._handle = nvml, handle
        self._seconds = min(_MINUTE, _POLLS_PER_READ * poll_seconds)
        self._read_at = -math.inf
        self._replays: int | None = None
        self._corrected: int | None = None
        self._fields: dict[str, Any] = {}

    def fields(self) -> dict[str, Any]:
        """Those of a Reading. Between two reads they stay as they were."""
        nvml, handle, now = self._nvml, self._handle, time.monotonic()
        if (seconds := now - self._read_at) < self._seconds:
            return self._fields
        replays = if_it_answers(nvml.nvmlDeviceGetPcieReplayCounter, handle)
        corrected = if_it_answers(
            nvml.nvmlDeviceGetTotalEccErrors, handle, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC
        )
        banks = if_it_answers(nvml.nvmlDeviceGetRowRemapperHistogram, handle)
        generation = if_it_answers(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
        self._fields = {
            "pcie_lanes": if_it_answers(_lanes, nvml, handle, generation) or self._fields.get("pcie_lanes"),
            "pcie_generation": generation,
            "pcie_replays_a_minute": per_minute(self._replays, replays, seconds),
            "corrected_errors_a_minute": per_minute(self._corrected, corrected, seconds),
            "banks_short_of_rows": None if banks is None else banks.low + banks.none,
            "is_past_sram_threshold": if_it_answers(_is_past_sram_threshold, nvml, handle),
        }
        self._read_at, self._replays, self._corrected = now, replays, corrected
        return self._fields


def _lanes(nvml: Any, handle: object, best_generation: int | None) -> int | None:
    """None while the link saves power, since an idle GPU may give up lanes as well as speed."""
    lanes: int = nvml.nvmlDeviceGetCurrPcieLinkWidth(handle)
    is_at_full_speed = nvml.nvmlDeviceGetCurrPcieLinkGeneration(handle) == best_generation
    return lanes if is_at_full_speed or nvml.nvmlDeviceGetPerformanceState(handle) <= pynvml.NVML_PSTATE_2 else None


def _is_past_sram_threshold(nvml: Any, handle: object) -> bool:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    nvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return bool(status.bThresholdExceeded)
