"""What becomes of CUDA, and of the selftest's kernel, on a fake GPU. Nothing is computed."""

import fcntl
import os
import time

from draplugin.errors import Problem
from draplugin.gpu.cuda import SYSTEM_NOT_READY, KernelCrashed
from draplugin.gpu.exercises import WrongResult
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.storage.flock import try_lock
from draplugin.storage.safe_dir import SafeDir

_BYTES_A_SECOND = 1500e9


def start_cuda_on_fake(hardware: FakeHardware, uuids: list[str]) -> int:
    has_no_fabric = any("fabric-down" in gpu.faults for gpu in hardware.read().gpus if gpu.uuid in uuids)
    return SYSTEM_NOT_READY if has_no_fabric else 0


def compute_on_fake(hardware: FakeHardware, gpu_uuid: str, visible: str) -> None:
    """`visible` is the UUID of the GPU or of one of its MIG instances, as in CUDA_VISIBLE_DEVICES."""
    gpu = hardware.gpu(gpu_uuid)
    if gpu.lost or gpu.mig_mode != visible.startswith("MIG-"):
        raise Problem("cuInit failed with CUDA_ERROR_NO_DEVICE (100)")
    if "fabric-down" in gpu.faults and not gpu.mig_mode:
        raise Problem("cuInit failed with CUDA_ERROR_SYSTEM_NOT_READY (802)")
    if "wrong-results" in gpu.faults:
        raise WrongResult("the kernel ran, and its results are wrong")


def exercise_fake(hardware: FakeHardware, uuid: str) -> float:
    # Both locks last until the process ends, as a CUDA context does.
    for descriptor in (hardware.open_device(hardware.gpu(uuid)), _open_test_lock(hardware, uuid)):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    while "test-hangs" in (faults := hardware.gpu(uuid).faults):
        time.sleep(0.1)
    if "test-cannot-run" in faults:
        raise Problem("cuMemAlloc_v2 failed with CUDA_ERROR_OUT_OF_MEMORY (2)")
    if "kernel-crashes" in faults:
        raise KernelCrashed("cuCtxSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS (700)")
    if "bad-memory" in faults:
        raise WrongResult("3 words of its memory did not keep what was written")
    return _BYTES_A_SECOND / (3 if "slow-copies" in faults else 1)


def is_being_tested(hardware: FakeHardware, uuid: str) -> bool:
    descriptor = _open_test_lock(hardware, uuid)
    try:
        return not try_lock(descriptor)
    finally:
        os.close(descriptor)


def _open_test_lock(hardware: FakeHardware, uuid: str) -> int:
    return SafeDir(hardware.directory).open(f"test.{uuid}", os.O_RDONLY | os.O_CREAT)
