"""Runs a small kernel through libcuda, as any CUDA program would, and checks what it computed."""

import ctypes
import os
import random
import subprocess
import sys
import uuid
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass

from draplugin.errors import Problem
from draplugin.gpu.exercises import WrongResult, exercise

LIBCUDA = "libcuda.so.1"
SYSTEM_NOT_READY = 802
_START = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).cuInit(0))"
_START_SECONDS = 8
_BLOCKS, _THREADS = 1024, 256
# out[i] = i * i + seed. The driver compiles PTX for whichever GPU it has, which tries its compiler too.
_KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry squares(.param .u64 out, .param .u32 seed)
{
    .reg .u32 %block, %width, %index, %value;
    .reg .u64 %address;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %block, %width, %index;
    ld.param.u32 %value, [seed];
    mad.lo.u32 %value, %index, %index, %value;
    ld.param.u64 %address, [out];
    cvta.to.global.u64 %address, %address;
    mad.wide.u32 %address, %index, 4, %address;
    st.global.u32 [%address], %value;
    ret;
}
"""
# By CUresult. libcuda's own words for these do not say what to do.
_ADVICE = {
    100: "libcuda finds no GPU behind the container's device nodes",
    221: "the NVIDIA driver's libnvidia-ptxjitcompiler is not installed on the node",
    SYSTEM_NOT_READY: "the GPU has not joined its NVLink fabric: check Fabric Manager",
    803: "libcuda and the kernel module are of different versions: reload the module, or reboot the node",
    804: "the image's forward-compatible libcuda does not support this GPU",
}
_ECC_UNCORRECTABLE = 214
# What a program sees of XIDs 13 and 31, such as an illegal address or instruction.
_CRASHES = (700, *range(714, 720))


class KernelCrashed(Problem):
    """Either the kernel or the GPU is at fault."""


@dataclass(frozen=True)
class Computed:
    product: str
    # Of a MIG instance, this is not the UUID that NVML gives it.
    uuid: str
    values: int


class _Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBCUDA)
        except OSError as error:
            raise Problem(f"cannot load libcuda ({error})") from error

    def __call__(self, function: str, *arguments: object) -> None:
        if result := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(result, byref(name))
            what = f"{function} failed with {(name.value or b'error').decode()} ({result})"
            kind = WrongResult if result == _ECC_UNCORRECTABLE else KernelCrashed if result in _CRASHES else Problem
            raise kind(f"{what}: {_ADVICE[result]}" if result in _ADVICE else what)


def start_cuda(libcuda: str, uuids: list[str]) -> int | None:
    """The result of cuInit, which makes no context. A process gets one try, so this starts another."""
    command, environment = [sys.executable, "-IS", "-c", _START, libcuda], {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}
    try:
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, timeout=_START_SECONDS)
        return int(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def compute_on_each_gpu() -> list[Computed]:
    cuda, count = _Cuda(), c_int()
    cuda("cuInit", 0)
    cuda("cuDeviceGetCount", byref(count))
    return [_compute(cuda, ordinal) for ordinal in range(count.value)]


def exercise_gpu(ordinal: int = 0) -> float:
    """The thorough test, for after `compute_on_each_gpu`. Returns the bytes that the GPU copies in a second."""
    cuda, device, context = _Cuda(), c_int(), c_void_p()
    cuda("cuDeviceGet", byref(device), ordinal)
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    return exercise(cuda, device)


def _compute(cuda: _Cuda, ordinal: int) -> Computed:
    device, name, serial = c_int(), ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    cuda("cuDeviceGet", byref(device), ordinal)
    cuda("cuDeviceGetName", name, len(name), device)
    cuda("cuDeviceGetUuid", serial, device)
    context, module, kernel = c_void_p(), c_void_p(), c_void_p()
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    cuda("cuModuleLoadData", byref(module), _KERNEL)
    cuda("cuModuleGetFunction", byref(kernel), module, b"squares")

    # With a new seed each time, what an earlier run left in the GPU's memory cannot pass.
    seed, on_gpu, results = (
        c_uint32(random.SystemRandom().getrandbits(32)),
        c_uint64(),
        (c_uint32 * (_BLOCKS * _THREADS))(),
    )
    size = c_size_t(ctypes.sizeof(results))
    cuda("cuMemAlloc_v2", byref(on_gpu), size)
    parameters = (c_void_p * 2)(ctypes.addressof(on_gpu), ctypes.addressof(seed))
    cuda("cuLaunchKernel", kernel, _BLOCKS, 1, 1, _THREADS, 1, 1, 0, None, parameters, None)
    cuda("cuCtxSynchronize")
    cuda("cuMemcpyDtoH_v2", results, on_gpu, size)
    cuda("cuMemFree_v2", on_gpu)

    if wrong := sum(value != (index * index + seed.value) % 2**32 for index, value in enumerate(results)):
        raise WrongResult(f"the kernel ran, and {wrong} of its {len(results)} results are wrong")
    return Computed(name.value.decode(), f"GPU-{uuid.UUID(bytes=serial.raw)}", len(results))
