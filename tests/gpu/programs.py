"""CUDA programs that misbehave harmlessly: `python -m tests.gpu.programs NAME ARGUMENT`. Each prints one line."""

import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from draplugin.gpu.cuda import _Cuda
from draplugin.gpu.exercises import WrongResult, exercise

cuda, device, context = _Cuda(), c_int(), c_void_p()


def hold(size):
    """Keeps memory until its input ends."""
    cuda("cuMemAlloc_v2", byref(c_uint64()), c_size_t(int(size)))
    print("held", flush=True)
    sys.stdin.read()


def spoil(kernel):
    """Runs the thorough test, and overwrites one word that `check` is about to read, or that `multiply` wrote."""
    names, is_spoilt = [], False

    def overwrite(parameter):
        cuda("cuMemsetD8_v2", c_uint64(c_uint64.from_address(parameter).value + 4096), 0x5A, c_size_t(4))

    def spoiling(function, *arguments):
        nonlocal is_spoilt
        if function == "cuModuleGetFunction":
            names.append(arguments[2].decode())
        is_due = function == "cuLaunchKernel" and names[-1] == kernel and not is_spoilt
        if is_due and kernel == "check":
            overwrite(arguments[9][0])
        cuda(function, *arguments)
        if is_due and kernel == "multiply":
            overwrite(arguments[9][2])
        is_spoilt |= is_due

    try:
        exercise(spoiling, device)
        print("passed")
    except WrongResult as wrong:
        print(wrong)


if __name__ == "__main__":
    cuda("cuInit", 0)
    cuda("cuDeviceGet", byref(device), 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    globals()[sys.argv[1]](sys.argv[2])
