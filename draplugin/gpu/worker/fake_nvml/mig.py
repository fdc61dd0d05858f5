"""The MIG calls of the fake NVML, with the real rules: placements, one media instance, and what is in use."""

import dataclasses
import fcntl
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pynvml

from draplugin.gpu.fake.hardware import FakeGpu, FakeInstance, place
from draplugin.gpu.fake.models import MODELS, Profile
from draplugin.gpu.worker.fake_nvml.base import FakeBase
from draplugin.storage.flock import try_lock

# By NVML's number for a compute instance's profile.
_COMPUTE_SLICES = {0: 1, 1: 2, 2: 3, 3: 4, 4: 7, 7: 1, 8: 7}
_REV1, _NVL = pynvml.NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE_REV1, pynvml.NVML_COMPUTE_INSTANCE_PROFILE_7_SLICE_NVL


@dataclass(frozen=True)
class MigHandle:
    gpu: int
    instance: int
    compute: int = 0


def _profile(gpu: FakeGpu, profile_id: int) -> Profile:
    for profile in MODELS[gpu.model].mig_profiles:
        if profile.shape.id == profile_id:
            return profile
    raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)


def _one_slice_sizes(gpu: FakeGpu) -> tuple[int, int]:
    """The multiprocessors of the compute profiles 1_SLICE and 1_SLICE_REV1."""
    sizes = [each.multiprocessors for each in MODELS[gpu.model].mig_profiles if each.shape.compute_slices == 1]
    return min(sizes), max(sizes)


def _unless(allowed: object, code: int) -> None:
    if not allowed:
        raise pynvml.NVMLError(code)


class FakeMig(FakeBase):
    def _in_mig_mode(self, handle: int) -> FakeGpu:
        _unless((gpu := self._gpu(handle)).mig_mode, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return gpu

    def _instance(self, handle: MigHandle) -> FakeInstance:
        for instance in self._in_mig_mode(handle.gpu).instances:
            if instance.id == handle.instance:
                return instance
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def _set_instances(self, handle: int, how: Callable[[FakeGpu], Iterable[FakeInstance]]) -> None:
        self._hardware.change_gpu(
            self._gpu(handle).uuid, lambda gpu: {"instances": tuple(how(gpu)), "mig_changed_at": time.time()}
        )

    def _set_computes(self, handle: MigHandle, computes: list[int]) -> None:
        changed = dataclasses.replace(self._instance(handle), computes=computes)
        self._set_instances(
            handle.gpu, lambda gpu: (changed if each.id == changed.id else each for each in gpu.instances)
        )

    def _mig_uuid(self, handle: MigHandle) -> str:
        return (
            f"MIG-{uuid.uuid5(uuid.NAMESPACE_URL, f'{self._gpu(handle.gpu).uuid}/{handle.instance}/{handle.compute}')}"
        )

    def nvmlDeviceGetMigMode(self, device: int) -> list[int]:
        _unless(self._model(device).mig_profiles, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [int(self._gpu(device).mig_mode)] * 2

    def nvmlDeviceSetMigMode(self, device: int, mode: int) -> Any:
        if self.nvmlDeviceGetMigMode(device)[0] == mode:
            return pynvml.NVML_SUCCESS
        _unless(not self._has(device, "vgpu"), pynvml.NVML_ERROR_NOT_SUPPORTED)
        if self._model(device).architecture == "AMPERE":
            return pynvml.NVML_ERROR_RESET_REQUIRED
        alone = try_lock(self._opened[device])
        fcntl.flock(self._opened[device], fcntl.LOCK_SH)
        if self._gpu(device).instances or not alone:
            return pynvml.NVML_ERROR_IN_USE
        self._hardware.change_gpu(self._gpu(device).uuid, lambda _: {"mig_mode": bool(mode)})
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetGpuInstanceProfileInfo(self, device: int, profile: int) -> Any:
        _unless(not self._has(device, "mig-profiles-unreadable"), pynvml.NVML_ERROR_NO_PERMISSION)
        for each in self._model(device).mig_profiles:
            if each.shape.kind == profile:
                info = pynvml.c_nvmlGpuInstanceProfileInfo_v2_t()
                info.id, info.sliceCount, info.name = each.shape.id, each.shape.compute_slices, f"MIG {each.name}"
                info.memorySizeMB, info.multiprocessorCount = each.memory_mib, each.multiprocessors
                info.copyEngineCount, info.decoderCount = each.copy_engines, each.decoders
                info.jpegCount, info.ofaCount, info.encoderCount = each.jpeg_engines, each.ofa_engines, each.encoders
                return info
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def nvmlDeviceGetGpuInstancePossiblePlacements(
        self, device: int, profileId: int, placementsRef: Any, countRef: Any
    ) -> Any:
        shape = _profile(self._gpu(device), profileId).shape
        for index, start in enumerate(shape.starts):
            placementsRef[index] = (start, shape.size)
        countRef._obj.value = len(shape.starts)
        return pynvml.NVML_SUCCESS

    def nvmlDeviceCreateGpuInstanceWithPlacement(self, device: int, profileId: int, placement: Any) -> MigHandle:
        gpu, wanted = self._in_mig_mode(device), placement._obj
        _unless("vgpu" not in gpu.faults, pynvml.NVML_ERROR_NOT_SUPPORTED)
        shape = _profile(gpu, profileId).shape
        _unless(wanted.start in shape.starts and wanted.size == shape.size, pynvml.NVML_ERROR_INVALID_ARGUMENT)
        if (instance := place(gpu, shape, wanted.start)) is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        self._set_instances(device, lambda gpu: (*gpu.instances, instance))
        return MigHandle(device, instance.id)

    def nvmlDeviceGetGpuInstanceById(self, device: int, gpuInstanceId: int) -> MigHandle:
        return MigHandle(device, self._instance(MigHandle(device, gpuInstanceId)).id)

    def nvmlGpuInstanceGetInfo(self, gpuInstance: MigHandle) -> Any:
        instance = self._instance(gpuInstance)
        size = self._gpu(gpuInstance.gpu).profile_of(instance).shape.size
        return pynvml.c_nvmlGpuInstanceInfo_t(
            id=instance.id, profileId=instance.profile, placement=(instance.start, size)
        )

    def nvmlGpuInstanceDestroy(self, gpuInstance: MigHandle) -> None:
        _unless(not any(self._instance(gpuInstance).computes), pynvml.NVML_ERROR_IN_USE)
        self._set_instances(
            gpuInstance.gpu, lambda gpu: (each for each in gpu.instances if each.id != gpuInstance.instance)
        )

    def nvmlGpuInstanceGetComputeInstanceProfileInfo(self, device: MigHandle, profile: int, engProfile: int) -> Any:
        whole = self._gpu(device.gpu).profile_of(self._instance(device))
        slices = _COMPUTE_SLICES.get(profile, 0)
        _unless(0 < slices <= whole.shape.compute_slices, pynvml.NVML_ERROR_NOT_SUPPORTED)
        info = pynvml.c_nvmlComputeInstanceProfileInfo_v2_t()
        info.id, info.sliceCount = profile, slices
        if slices == 1:
            info.multiprocessorCount = _one_slice_sizes(self._gpu(device.gpu))[profile == _REV1]
        else:
            info.multiprocessorCount = whole.multiprocessors * slices // whole.shape.compute_slices
        return info

    def nvmlGpuInstanceCreateComputeInstance(self, gpuInstance: MigHandle, profileId: int) -> MigHandle:
        while self._has(gpuInstance.gpu, "mig-hangs-halfway"):
            time.sleep(0.1)
        _unless(not self._has(gpuInstance.gpu, "mig-fails-halfway"), pynvml.NVML_ERROR_UNKNOWN)
        gpu, instance = self._gpu(gpuInstance.gpu), self._instance(gpuInstance)
        whole, (plain, larger) = gpu.profile_of(instance), _one_slice_sizes(gpu)
        # NVML describes these two also where they cannot be made.
        _unless(profileId != _NVL, pynvml.NVML_ERROR_NOT_SUPPORTED)
        _unless(profileId != _REV1 or plain < larger <= whole.multiprocessors, pynvml.NVML_ERROR_NOT_SUPPORTED)
        is_the_larger = profileId == _REV1 and whole.shape.compute_slices > 1
        computes = [*instance.computes, -1 if is_the_larger else _COMPUTE_SLICES[profileId]]
        _unless(sum(map(abs, computes)) <= whole.shape.compute_slices, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        self._set_computes(gpuInstance, computes)
        return dataclasses.replace(gpuInstance, compute=len(computes) - 1)

    def nvmlGpuInstanceGetComputeInstanceById(self, gpuInstance: MigHandle, computeInstanceId: int) -> MigHandle:
        _unless(any(self._instance(gpuInstance).computes[computeInstanceId:][:1]), pynvml.NVML_ERROR_NOT_FOUND)
        return dataclasses.replace(gpuInstance, compute=computeInstanceId)

    def nvmlComputeInstanceDestroy(self, computeInstance: MigHandle) -> None:
        _unless(not self._has(computeInstance.gpu, "mig-in-use"), pynvml.NVML_ERROR_IN_USE)
        computes = list(self._instance(computeInstance).computes)
        computes[computeInstance.compute] = 0
        self._set_computes(computeInstance, computes)

    def nvmlDeviceGetMaxMigDeviceCount(self, device: int) -> int:
        return 7 if self._model(device).mig_profiles else 0

    def nvmlDeviceGetMigDeviceHandleByIndex(self, device: int, index: int) -> MigHandle:
        handles = [
            MigHandle(device, instance.id, compute)
            for instance in self._in_mig_mode(device).instances
            for compute, slices in enumerate(instance.computes)
            if slices
        ]
        _unless(index < len(handles), pynvml.NVML_ERROR_NOT_FOUND)
        return handles[index]

    def nvmlDeviceGetGpuInstanceId(self, device: MigHandle) -> int:
        return self._instance(device).id

    def nvmlDeviceGetComputeInstanceId(self, device: MigHandle) -> int:
        return device.compute

    def nvmlDeviceGetAttributes(self, device: MigHandle) -> Any:
        instance = self._instance(device)
        whole, slices = self._gpu(device.gpu).profile_of(instance), instance.computes[device.compute]
        multiprocessors = whole.multiprocessors * slices // whole.shape.compute_slices
        if abs(slices) == 1 < whole.shape.compute_slices:
            multiprocessors = _one_slice_sizes(self._gpu(device.gpu))[slices < 0]
        return pynvml.c_nvmlDeviceAttributes(computeInstanceSliceCount=abs(slices), multiprocessorCount=multiprocessors)
