"""Directory trees laid out like real nodes."""

import os
import platform

from draplugin.gpu.cdi import common_edits
from draplugin.gpu.host_files.finder import FileFinder
from draplugin.gpu.host_files.libraries import TRIPLET
from draplugin.gpu.host_files.root import Root

VERSION = "570.86.15"
LIB = f"/usr/lib/{TRIPLET}"
BOTTLEROCKET = f"/{platform.machine()}-bottlerocket-linux-gnu/sys-root"
# Driver root, and below it the directories of libraries, binaries and firmware; then where /dev is.
LAYOUTS = {
    "ubuntu": ("", LIB, "/usr/bin", "/lib/firmware", ""),
    "rhel": ("", "/usr/lib64", "/usr/bin", "/lib/firmware/updates", ""),
    "gpu operator": ("/run/nvidia/driver", LIB, "/usr/bin", "/lib/firmware", "/run/nvidia/driver"),
    "gke": ("/home/kubernetes/bin/nvidia", "/lib64", "/bin", "/firmware", ""),
    "talos": ("", "/usr/local/glibc/usr/lib", "/usr/local/bin", "/lib/firmware", ""),
    "talos from /usr/local": ("/usr/local", "/glibc/usr/lib", "/bin", "/lib/firmware", ""),
    "bottlerocket": ("", f"{BOTTLEROCKET}/usr/lib/nvidia/tesla", f"{BOTTLEROCKET}/usr/bin", "/lib/firmware", ""),
}


class Host:
    def __init__(self, directory):
        self.root = Root(directory)

    def add(self, path, content=b"\x7fELF\x02", link=None):
        (file := self.root.local(path)).parent.mkdir(parents=True, exist_ok=True)
        file.symlink_to(link) if link else file.write_bytes(content)
        return file

    def install(self, root, libraries, binaries, firmware, devices):
        for stem in ("libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler"):
            self.add(f"{root}{libraries}/{stem}.so.{VERSION}")
            self.add(f"{root}{libraries}/{stem}.so.1", link=f"{stem}.so.{VERSION}")
        for bystander in ("libc.so.6", "libcuda.so.470.1"):
            self.add(f"{root}{libraries}/{bystander}")
        self.add(f"{root}{binaries}/nvidia-smi")
        self.add(f"{root}{firmware}/nvidia/{VERSION}/gsp_ga10x.bin")
        self.add(f"{root}/run/nvidia-persistenced/socket")
        for name in ("nvidiactl", "nvidia-uvm", "nvidia-modeset", "nvidia0"):
            self.add(f"{devices}/dev/{name}", link=os.devnull)

    def edits(self, root="/", hook="auto", shipped=None):
        self.finder = FileFinder(self.root, root)
        self.finder.gpu_node(0)
        self.files = self.finder.files(VERSION, hook, shipped)
        return common_edits(self.files)


def mounts(edits):
    return {mount["containerPath"]: mount["hostPath"] for mount in edits["mounts"]}
