"""Programs that use a GPU, each run in a container: `python tests/gpu/workloads.py NAME`. Each asserts its result."""

import ctypes
import sys
from ctypes import byref, c_int, c_uint32, c_void_p


def pytorch():
    import torch

    matrix = torch.arange(64 * 64, dtype=torch.float64).reshape(64, 64)
    assert torch.equal((matrix.cuda() @ matrix.cuda()).cpu(), matrix @ matrix)


def triton():
    """torch.compile writes a Triton kernel, whose launcher is linked against the libcuda that Triton finds."""
    import torch

    values = torch.arange(4096, dtype=torch.float32)
    assert torch.equal(torch.compile(lambda x: x * 2 + 1)(values.cuda()).cpu(), values * 2 + 1)


def opencl():
    loader, platform, count = ctypes.CDLL("libOpenCL.so.1"), c_void_p(), c_uint32()
    assert loader.clGetPlatformIDs(1, byref(platform), None) == 0
    gpus = ctypes.c_uint64(4)
    assert loader.clGetDeviceIDs(platform, gpus, 0, None, byref(count)) == 0
    assert count.value == 1


def vulkan():
    loader, instance, count = ctypes.CDLL("libvulkan.so.1"), c_void_p(), c_uint32(16)
    create_info = (c_uint32 * 16)(1)  # Only its type is set.
    assert loader.vkCreateInstance(create_info, None, byref(instance)) == 0
    devices, vendors = (c_void_p * 16)(), []
    assert loader.vkEnumeratePhysicalDevices(instance, byref(count), devices) == 0
    for device in devices[: count.value]:
        loader.vkGetPhysicalDeviceProperties(c_void_p(device), properties := (c_uint32 * 1024)())
        vendors.append(properties[2])
    assert vendors.count(0x10DE) == 1, vendors


def egl():
    loader = ctypes.CDLL("libEGL.so.1")
    loader.eglGetProcAddress.restype, loader.eglQueryString.restype = c_void_p, ctypes.c_char_p

    def extension(name, result):
        return ctypes.CFUNCTYPE(result)(loader.eglGetProcAddress(name))

    devices, count, vendors = (c_void_p * 16)(), c_int(), []
    assert extension(b"eglQueryDevicesEXT", c_int)(16, devices, byref(count))
    of_a_device, vendor = 0x313F, 0x3053
    for device in devices[: count.value]:
        display = c_void_p(extension(b"eglGetPlatformDisplayEXT", c_void_p)(of_a_device, c_void_p(device), None))
        if loader.eglInitialize(display, None, None):
            vendors.append(loader.eglQueryString(display, vendor))
    assert b"NVIDIA" in vendors, vendors


if __name__ == "__main__":
    globals()[sys.argv[1]]()
