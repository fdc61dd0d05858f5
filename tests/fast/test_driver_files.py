"""Finding the NVIDIA driver's files in the layouts that real nodes have, and the container edits made of them."""

import os
import platform
import re

import pytest

from draplugin.errors import Problem
from draplugin.gpu.edits import common_edits
from draplugin.gpu.files import TRIPLET, FileFinder, stamp
from draplugin.gpu.root import Root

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

    def edits(self, root="/", hook="auto"):
        self.finder = FileFinder(self.root, root)
        self.finder.gpu_node(0)
        return common_edits(self.finder.files(VERSION, hook))


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.fixture
def ubuntu(host):
    host.install(*LAYOUTS["ubuntu"])
    return host


def mounts(edits):
    return {mount["containerPath"]: mount["hostPath"] for mount in edits["mounts"]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_a_container_the_same_files(host, layout):
    root, libraries, binaries, firmware, devices = LAYOUTS[layout]
    host.install(*LAYOUTS[layout])
    edits = host.edits(root or "/")
    names = {"libcuda": ["", ".1"], "libnvidia-ml": [".1"], "libnvidia-ptxjitcompiler": [".1"]}
    assert mounts(edits) == {
        f"{directory}/{stem}.so{suffix}": f"{root}{libraries}/{stem}.so.{VERSION}"
        for directory in (LIB, "/usr/lib64")
        for stem, suffixes in names.items()
        for suffix in (*suffixes, f".{VERSION}")
    } | {
        "/usr/bin/nvidia-smi": f"{root}{binaries}/nvidia-smi",
        f"/lib/firmware/nvidia/{VERSION}/gsp_ga10x.bin": f"{root}{firmware}/nvidia/{VERSION}/gsp_ga10x.bin",
        "/run/nvidia-persistenced/socket": f"{root}/run/nvidia-persistenced/socket",
    }
    assert [mount["containerPath"] for mount in edits["mounts"] if "ro" not in mount["options"]] == [
        "/run/nvidia-persistenced/socket"
    ]
    assert {node["path"]: node["hostPath"] for node in edits["deviceNodes"]} == {
        f"/dev/{name}": f"{devices}/dev/{name}" for name in ("nvidiactl", "nvidia-uvm", "nvidia-modeset")
    }
    assert "hooks" not in edits


def test_absolute_links_are_followed_inside_the_driver_root(host):
    root = "/run/nvidia/driver"
    host.install(root, f"{LIB}/nvidia/current", "/usr/lib/nvidia/current", "/lib/firmware", "")
    host.add(f"{root}{LIB}/libnvidia-ml.so.1", link="/etc/alternatives/nvml")
    host.add(f"{root}/etc/alternatives/nvml", link=f"{LIB}/nvidia/current/libnvidia-ml.so.1")
    host.add(f"{root}/usr/bin/nvidia-smi", link="../../../../../usr/lib/nvidia/current/nvidia-smi")
    host.add(f"{root}{LIB}/libnvidia-gpucomp.so.{VERSION}")
    found = mounts(host.edits(root))
    assert found["/usr/bin/nvidia-smi"] == f"{root}/usr/lib/nvidia/current/nvidia-smi"
    assert found[f"{LIB}/libcuda.so.1"] == f"{root}{LIB}/nvidia/current/libcuda.so.{VERSION}"
    assert f"{LIB}/libnvidia-gpucomp.so.{VERSION}" in found


def test_the_loader_cache_leads_to_an_unusual_place_and_past_32_bit_libraries(host):
    host.install("", "/opt/nvidia/lib", "/usr/bin", "/lib/firmware", "")
    host.add("/usr/lib/libnvidia-ml.so.1", b"\x7fELF\x01")
    host.add("/etc/ld.so.cache", b"glibc-ld.so.cache1.1\0libnvidia-ml.so.1\0/opt/nvidia/lib/libnvidia-ml.so.1\0")
    assert mounts(host.edits())[f"{LIB}/libcuda.so.1"] == f"/opt/nvidia/lib/libcuda.so.{VERSION}"


def test_nvidias_hook_makes_the_links_and_the_cache_where_the_node_has_it(ubuntu):
    ubuntu.add("/usr/bin/nvidia-cdi-hook")
    assert "hooks" not in ubuntu.edits()  # It would fail every container, with no ldconfig to run.
    ubuntu.add("/sbin/ldconfig")
    edits = ubuntu.edits()
    links, cache = edits["hooks"]
    assert {links["path"], cache["path"]} == {"/usr/bin/nvidia-cdi-hook"}
    assert links["args"][:4] == [
        "nvidia-cdi-hook",
        "create-symlinks",
        "--link",
        f"libcuda.so.{VERSION}::{LIB}/libcuda.so",
    ]
    assert cache["args"] == ["nvidia-cdi-hook", "update-ldcache", "--folder", LIB]
    assert f"{LIB}/libcuda.so.1" not in mounts(edits)
    assert "hooks" not in ubuntu.edits(hook="none")
    with pytest.raises(Problem, match="/opt/hook is missing: correct --cdi-hook"):
        ubuntu.edits(hook="/opt/hook")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("/dev/nvidia0", "/dev/nvidia0 is missing: run 'nvidia-smi'"),
        ("/dev/nvidiactl", "/dev/nvidiactl is missing"),
        ("/dev/nvidia-uvm", "/dev/nvidia-uvm is missing: run 'nvidia-modprobe -u -c 0'"),
        (f"{LIB}/libcuda.so.{VERSION}", f"{LIB}/libcuda.so.{VERSION} is missing"),
        (f"{LIB}/libnvidia-ml.so.{VERSION}", "libnvidia-ml.so.1 is not under the driver root /"),
        ("/usr/bin/nvidia-smi", "nvidia-smi is not under the driver root /"),
    ],
)
def test_a_missing_essential_file_is_noticed_and_named(ubuntu, file, message):
    ubuntu.edits()
    stamps = ubuntu.finder.stamps
    ubuntu.root.local(file).unlink()
    assert any(stamp(path) != before for path, before in stamps.items())
    with pytest.raises(Problem, match=re.escape(message)):
        ubuntu.edits()
