"""Reads a GPU's NVLinks, and how far it has got in joining the fabric of its NVSwitches."""

import ctypes
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pynvml

from draplugin.gpu.cuda import SYSTEM_NOT_READY
from draplugin.gpu.worker.calls import field_values, optional

_LINKS = range(pynvml.NVML_NVLINK_MAX_LINKS)
_POLLS_PER_SURVEY = 60
# Starting CUDA takes about a second.
_POLLS_PER_CUDA_START = 12


@dataclass(frozen=True)
class Fabric:
    state: int | None = None
    has_failed: bool | None = None
    summary: int | None = None


class Links:
    """Counts the links that are up in one call, where the NVIDIA driver can tell them all at once."""

    def __init__(self, nvml: Any, handle: object) -> None:
        self._nvml = nvml
        self._handle = handle
        self._existing: list[int] = []
        self._has_fields = False
        self._surveyed_in: object = None
        self._polls = 0

    def count_up(self, situation: object) -> int:
        """Which links answer can change with the `situation`: MIG mode, and the fabric's state."""
        if situation != self._surveyed_in or self._polls % _POLLS_PER_SURVEY == 0:
            states = self._survey()
            self._surveyed_in = situation
        elif self._has_fields:
            states = self._all_at_once()
            # A field can fail by itself, which says nothing of its link.
            states = {link: self._state(link) if states[link] is None else states[link] for link in self._existing}
        else:
            states = {link: self._state(link) for link in self._existing}
        self._polls += 1
        return len(_up(states))

    def _survey(self) -> Mapping[int, int | None]:
        # The numbers in use can have gaps.
        states = {link: self._state(link) for link in _LINKS}
        self._existing = [link for link, state in states.items() if state is not None]
        self._has_fields = bool(_up(states)) and _up(self._all_at_once()) == _up(states)
        return states

    def _state(self, link: int) -> Any:
        nvml = self._nvml
        return optional(nvml.nvmlDeviceGetNvLinkState, self._handle, link)

    def _all_at_once(self) -> Mapping[int, int | None]:
        fields = [(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link) for link in self._existing]
        return dict(zip(self._existing, field_values(self._nvml, self._handle, fields), strict=True))


def _up(states: Mapping[int, int | None]) -> set[int]:
    """A link that sleeps to save power is not down."""
    return {link for link, state in states.items() if state not in (None, pynvml.NVML_NVLINK_STATE_INACTIVE)}


def read_fabric(nvml: Any, handle: object) -> Fabric:
    info = _fabric_info(nvml, handle)
    if info is None or info.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return Fabric()
    if info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status == pynvml.NVML_ERROR_NOT_SUPPORTED:
        return Fabric()  # It has looked for a fabric, and the machine has none.
    return Fabric(info.state, info.status != pynvml.NVML_SUCCESS, getattr(info, "healthSummary", None))


def clique(nvml: Any, handle: object) -> str | None:
    info = _fabric_info(nvml, handle)
    if info is None or (info.state, info.status) != (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, pynvml.NVML_SUCCESS):
        return None
    cluster = bytes(info.clusterUuid)
    return f"{uuid.UUID(bytes=cluster)}.{info.cliqueId}" if any(cluster) else None


def remote_addresses(nvml: Any, handle: object) -> list[str]:
    """Where each link that is up leads, as NVML spells it."""
    states = {link: optional(nvml.nvmlDeviceGetNvLinkState, handle, link) for link in _LINKS}
    return [nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId for link in sorted(_up(states))]


def _fabric_info(nvml: Any, handle: object) -> Any:
    # Only the newer struct has a summary, and an older driver refuses it.
    for info in (pynvml.c_nvmlGpuFabricInfo_v3_t(), pynvml.c_nvmlGpuFabricInfoV_t()):
        if optional(nvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.byref(info)) is not None:
            return info
    # Drivers before 550 have only this call.
    info = pynvml.c_nvmlGpuFabricInfo_t()
    return None if optional(nvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(info)) is None else info


class FabricByCuda:
    """Before Hopper, NVML tells nothing of the fabric. But CUDA refuses to start until Fabric Manager has set it up."""

    def __init__(self, start_cuda: Callable[[list[str]], int | None]) -> None:
        """`start_cuda` gives the result of cuInit for the GPUs of these UUIDs, or None if it has none."""
        self._start_cuda = start_cuda
        self._is_refused = False
        self._polls = 0

    def is_missing(self, uuids: list[str]) -> bool:
        if self._is_refused or self._polls % _POLLS_PER_CUDA_START == 0:
            result = self._start_cuda(uuids)
            self._is_refused = self._is_refused if result is None else result == SYSTEM_NOT_READY
        self._polls += 1
        return self._is_refused
