"""Reads and changes a GPU's MIG set-up through NVML. It does not know who made an instance; gpu/changes.py does."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import pynvml

from draplugin.gpu.model import ComputeInstance, MigInstance, MigProfile, MigState
from draplugin.gpu.worker.calls import existing, if_it_answers, optional

# Well above what any GPU has of instance IDs, or of placements for one profile.
_MOST = 32
# Named as NVIDIA's DRA driver publishes them.
_ENGINES = {
    "multiprocessors": "multiprocessorCount",
    "copyEngines": "copyEngineCount",
    "decoders": "decoderCount",
    "encoders": "encoderCount",
    "jpegEngines": "jpegCount",
    "ofaEngines": "ofaCount",
}


def is_enabled(nvml: Any, gpu: object) -> bool:
    mode = optional(nvml.nvmlDeviceGetMigMode, gpu)
    return bool(mode) and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE


def profiles(nvml: Any, gpu: object) -> tuple[MigProfile, ...]:
    found = []
    for kind in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        if info := if_it_answers(nvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu, kind):
            places, count = (pynvml.c_nvmlGpuInstancePlacement_t * _MOST)(), ctypes.c_uint(0)
            if_it_answers(nvml.nvmlDeviceGetGpuInstancePossiblePlacements, gpu, info.id, places, ctypes.byref(count))
            if starts := tuple(place.start for place in places[: count.value]):
                capacities = {name: getattr(info, field) for name, field in _ENGINES.items()}
                capacities["memory"] = info.memorySizeMB << 20
                name = info.name.removeprefix("MIG ")
                found.append(MigProfile(info.id, name, info.sliceCount, places[0].size, starts, capacities))
    return tuple(found)


def devices(nvml: Any, gpu: object) -> Iterator[tuple[int, Any]]:
    """A handle for each compute instance, with the ID of its GPU instance. Any may go at any moment."""
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        device = existing(nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index)
        if device is not None and (parent := existing(nvml.nvmlDeviceGetGpuInstanceId, device)) is not None:
            yield parent, device


def state(nvml: Any, gpu: object) -> MigState:
    if not is_enabled(nvml, gpu):
        return MigState()
    computes = [(parent, existing(_compute_instance, nvml, device)) for parent, device in devices(nvml, gpu)]
    instances = []
    # By ID, since the walk above misses a GPU instance that has no compute instance.
    for number in range(_MOST):
        instance = existing(nvml.nvmlDeviceGetGpuInstanceById, gpu, number)
        if instance is not None and (info := existing(nvml.nvmlGpuInstanceGetInfo, instance)):
            its = tuple(compute for parent, compute in computes if compute and parent == number)
            instances.append(MigInstance(number, info.profileId, info.placement.start, info.placement.size, its))
    return MigState(True, tuple(instances))


def _compute_instance(nvml: Any, device: object) -> ComputeInstance:
    attributes = nvml.nvmlDeviceGetAttributes(device)
    number, uuid = nvml.nvmlDeviceGetComputeInstanceId(device), nvml.nvmlDeviceGetUUID(device)
    return ComputeInstance(number, uuid, attributes.computeInstanceSliceCount, attributes.multiprocessorCount)


def set_mode(nvml: Any, gpu: object, enabled: bool) -> None:
    if status := nvml.nvmlDeviceSetMigMode(gpu, int(enabled)):
        # The mode is now pending, and would come into force at the next reset.
        nvml.nvmlDeviceSetMigMode(gpu, int(not enabled))
        raise pynvml.NVMLError(status)


def create(nvml: Any, gpu: object, profile: int, start: int, size: int, *computes: Sequence[int]) -> None:
    """A GPU instance, with a compute instance for each pair of slices and multiprocessors. A failure may leave some."""
    place = pynvml.c_nvmlGpuInstancePlacement_t(start, size)
    instance = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile, ctypes.byref(place))
    shared = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    choices = [
        info
        for kind in range(pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
        if (info := optional(nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo, instance, kind, shared))
    ]
    for slices, multiprocessors in computes:
        nvml.nvmlGpuInstanceCreateComputeInstance(instance, _compute_profile(choices, slices, multiprocessors))


def _compute_profile(choices: list[Any], slices: int, multiprocessors: int) -> int:
    """NVML also describes variants that the instance cannot hold, such as 7_SLICE_NVL. Each comes after the plain one.

    So the first counts, unless a variant is nearer in multiprocessors, as 1_SLICE_REV1 is in an H100's 1g.20gb.
    """
    if not (of_that_size := [info for info in choices if info.sliceCount == slices]):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return int(min(of_that_size, key=lambda info: abs(info.multiprocessorCount - multiprocessors)).id)


def destroy(nvml: Any, gpu: object, number: int) -> None:
    instance = nvml.nvmlDeviceGetGpuInstanceById(gpu, number)
    inside = [nvml.nvmlDeviceGetComputeInstanceId(device) for parent, device in devices(nvml, gpu) if parent == number]
    for compute in inside:
        nvml.nvmlComputeInstanceDestroy(nvml.nvmlGpuInstanceGetComputeInstanceById(instance, compute))
    nvml.nvmlGpuInstanceDestroy(instance)
