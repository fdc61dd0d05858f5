"""Run in a container: loads NVIDIA's libraries as their loaders would, and prints what came of it as JSON."""

import ctypes
import glob
import json
import os
from pathlib import Path

# Where each loader looks for its vendors' files.
VENDOR_FILES = {
    "OpenCL": "/etc/OpenCL/vendors/nvidia.icd",
    "Vulkan": "/etc/vulkan/icd.d/nvidia_icd*.json",
    "EGL": "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
}
# A function by which each is entered.
ENTRY_POINTS = {
    "OpenCL": "clGetExtensionFunctionAddress",
    "Vulkan": "vk_icdGetInstanceProcAddr",
    "EGL": "__egl_Main",
    "libcuda.so.1": "cuInit",
    "libnvidia-ml.so.1": "nvmlInit_v2",
    "libnvoptix.so.1": "optixQueryFunctionTable",
    "libnvidia-encode.so.1": "NvEncodeAPICreateInstance",
    "libnvcuvid.so.1": "cuvidCreateDecoder",
    "libnvidia-opticalflow.so": "NvOFAPICreateInstanceCuda",
}


def load(what, entry_point):
    names = [what]
    if what in VENDOR_FILES:
        texts = [Path(file).read_text().strip() for file in glob.glob(VENDOR_FILES[what])]
        names = [json.loads(text)["ICD"]["library_path"] if text.startswith("{") else text for text in texts]
    try:
        return "ok" if [ctypes.CDLL(name, os.RTLD_NOW)[entry_point] for name in names] else "no vendor file"
    except (OSError, AttributeError) as error:
        return str(error)


if __name__ == "__main__":
    loaded = {what: load(what, entry_point) for what, entry_point in ENTRY_POINTS.items()}
    libcuda = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libcuda.so" in line]
    status = ctypes.CDLL("libcuda.so.1").cuInit(0) if libcuda else None
    print(json.dumps({"loaded": loaded, "libcuda": libcuda[:1], "cuInit": status}))
