"""NVIDIA's real user space, from Debian's non-free packages, and what it takes to use it with no GPU."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from tests.harness.tools import DEBIAN, REPO, cached, run, system_packages

SOURCES = REPO / "tests/nvidia"
# DRAPLUGIN_TEST_HOOK names a real nvidia-cdi-hook to use in the stand-in's place.
HOOK = Path(os.environ.get("DRAPLUGIN_TEST_HOOK") or SOURCES / "hook.sh")
TRITON = "triton==3.6.0"
_PACKAGES = (
    "libcuda1,libnvidia-ml1,nvidia-smi,nvidia-cuda-mps,libnvidia-ptxjitcompiler1,nvidia-opencl-icd,nvidia-opencl-common,"
    "nvidia-vulkan-common,nvidia-egl-common,libglx-nvidia0,libegl-nvidia0,libnvidia-egl-gbm1,libnvidia-allocator1,"
    "libnvidia-encode1,libnvidia-opticalflow1,libnvoptix1"
)


def digest(*files):
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def version_in(root):
    (libcuda,) = root.glob("usr/lib/**/libcuda.so.*.*")
    return libcuda.name.removeprefix("libcuda.so.")


def compile_library(source, library, soname, *flags):
    system_packages()
    library.parent.mkdir(parents=True, exist_ok=True)
    run("gcc", "-shared", "-fPIC", "-x", "c", f"-Wl,-soname,{soname}", *flags, "-o", library, source)
    library.with_name(soname).symlink_to(library.name)


def _add_gpus(root, nvml, version):
    compile_library(SOURCES / "nvml.c", root / nvml, "libnvidia-ml.so.1", f'-DVERSION="{version}"')
    shutil.rmtree(root / "dev", ignore_errors=True)
    (root / "dev").mkdir()
    for name in ("nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1"):
        (root / "dev" / name).symlink_to(os.devnull)


def driver_root():
    """Unpacked, not installed. Its own NVML finds no kernel module, so the driver goes on to the one that is added."""

    def unpack(directory):
        system_packages()
        components = "--components=main,contrib,non-free"
        run("mmdebstrap", "--variant=extract", components, f"--include={_PACKAGES}", DEBIAN, root := directory / "root")
        _add_gpus(root, "usr/local/lib/libnvidia-ml.so.0", version_in(root))

    return cached(f"{DEBIAN}-nvidia-{digest(SOURCES / 'nvml.c')}", unpack) / "root"


def bare_driver_root():
    """Only what the first release needs to offer GPUs, with the one NVML that it tries."""

    def make(root):
        _add_gpus(root, "usr/lib64/libnvidia-ml.so.550.1", "550.1")
        compile_library(os.devnull, root / "usr/lib64/libcuda.so.550.1", "libcuda.so.1")
        (root / "bin").mkdir()
        shutil.copy("/bin/true", root / "bin/nvidia-smi")

    return cached(f"bare-nvidia-{digest(SOURCES / 'nvml.c')}", make)


def triton():
    """For the Python of Debian 13."""
    options = ("--no-deps", "--no-compile", "--only-binary=:all:", "--python-version=3.13")
    return cached(TRITON, lambda site: run(sys.executable, "-m", "pip", "install", *options, "--target", site, TRITON))
