"""Finding the NVIDIA driver's files in the layouts that real nodes have, and the container edits made of them."""

import os
import re
from pathlib import Path

import pytest

from draplugin.errors import Problem
from draplugin.gpu.cdi import device_edits
from draplugin.gpu.host_files.device_nodes import DeviceNode, make_on_host
from draplugin.gpu.host_files.finder import FileFinder
from draplugin.gpu.host_files.search import stamp
from tests.fast.hosts import LAYOUTS, LIB, VERSION, Host, mounts
from tests.waiting import eventually


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.fixture
def ubuntu(host):
    host.install(*LAYOUTS["ubuntu"])
    return host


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


def test_on_nixos_the_files_are_in_the_store_and_nvidia_smi_brings_its_loader(host):
    names = ("nvidia-x11", "nvidia-x11-bin", "glibc-2.40", "graphics-drivers", "system-path", "gone")
    driver, programs, glibc, merged, system, gone = (f"/nix/store/{str(n) * 32}-{name}" for n, name in enumerate(names))
    host.install("", f"{driver}/lib", "/elsewhere", "/lib/firmware", "")
    for library in host.root.names_in(f"{driver}/lib"):
        host.add(f"{merged}/lib/{library}", link=f"{driver}/lib/{library}")
    host.add(f"{merged}/etc/OpenCL/vendors/nvidia.icd", f"{driver}/lib/libcuda.so.1".encode())
    host.add(f"{glibc}/lib/ld-linux.so.2")
    host.add(f"{programs}/bin/nvidia-smi", f"\x7fELF\0{glibc}/lib/ld-linux.so.2\0{driver}/lib:{gone}/lib\0".encode())
    host.add(f"{system}/bin/nvidia-smi", link=f"{programs}/bin/nvidia-smi")
    host.add("/run/current-system/sw", link=system)
    host.add("/run/opengl-driver", link=merged)
    found = mounts(host.edits())
    assert found[f"{LIB}/libcuda.so.1"] == f"{driver}/lib/libcuda.so.{VERSION}"
    assert found["/usr/bin/nvidia-smi"] == f"{programs}/bin/nvidia-smi"
    assert "/etc/OpenCL/vendors/nvidia.icd" in found
    assert {place for place, source in found.items() if place == source and "nix" in place} == {glibc, driver}


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")
@pytest.mark.parametrize(("mode", "is_made"), [(438, True), (432, False)])
def test_missing_and_stale_nodes_are_made_on_the_host_unless_the_admin_restricts_them(host, mode, is_made):
    host.add("/proc/driver/nvidia/params", f"ModifyDeviceFiles: 1\nDeviceFileMode: {mode}\n".encode())
    host.add("/dev/nvidia-uvm", link=os.devnull)
    make_on_host(host.root, [DeviceNode("nvidia-uvm", None, 62, 0), DeviceNode("nvidia-caps/nvidia-cap3", None, 60, 3)])
    found = {
        path.name: os.major(path.stat().st_rdev) for path in host.root.local("/dev").rglob("*") if not path.is_dir()
    }
    assert found == ({"nvidia-uvm": 62, "nvidia-cap3": 60} if is_made else {"nvidia-uvm": 1})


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


def test_libraries_are_found_in_every_directory_that_has_some(ubuntu):
    ubuntu.add("/etc/ld.so.cache", b"glibc-ld.so.cache1.1\0/opt/video/libnvcuvid.so.1\0")
    ubuntu.root.local(f"{LIB}/libcuda.so.{VERSION}").unlink()
    spread = {
        f"libcuda.so.{VERSION}": "/usr/lib64",
        f"libnvcuvid.so.{VERSION}": "/opt/video",
        f"libnvoptix.so.{VERSION}": f"{LIB}/nvidia/current",
        f"libvdpau_nvidia.so.{VERSION}": "/usr/lib64/vdpau",
        "libnvidia-egl-gbm.so.1.1.2": "/usr/local/lib",
    }
    for name, directory in spread.items():
        ubuntu.add(f"{directory}/{name}")
    found = mounts(ubuntu.edits())
    assert {name: found[f"{LIB}/{name}"] for name in spread} == {n: f"{where}/{n}" for n, where in spread.items()}
    assert found[f"{LIB}/vdpau/libvdpau_nvidia.so.1"] == f"/usr/lib64/vdpau/libvdpau_nvidia.so.{VERSION}"


UNUSABLE = {
    "a directory": lambda file: file.mkdir(),
    "empty": lambda file: file.touch(),
    "a FIFO": os.mkfifo,
    "a dangling link": lambda file: file.symlink_to("gone"),
    "a link to itself": lambda file: file.symlink_to(file.name),
    "32-bit": lambda file: file.write_bytes(b"\x7fELF\x01"),
    "for another processor": lambda file: file.write_bytes(b"\x7fELF\x02".ljust(18, b"\0") + b"\x15\0"),
    "text": lambda file: file.write_text("no library"),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_candidate_does_not_end_a_search(host, kind):
    host.install("", "/usr/lib64", "/opt/bin", "/lib/firmware", "")
    host.root.local("/opt/bin/nvidia-smi").chmod(0o755)
    before = host.edits()
    names = ("libnvidia-ml.so.1", f"libnvidia-ml.so.{VERSION}", f"libcuda.so.{VERSION}")
    for path in (*(f"{LIB}/{name}" for name in names), "/usr/bin/nvidia-smi", "/etc/ld.so.cache"):
        (file := host.root.local(path)).parent.mkdir(parents=True, exist_ok=True)
        UNUSABLE[kind](file)
    host.root.local(f"/lib/firmware/updates/nvidia/{VERSION}").mkdir(parents=True)
    assert host.edits() == before
    assert host.finder.nvml_candidates()[0] == host.root.local(f"/usr/lib64/libnvidia-ml.so.{VERSION}")


def test_the_loaders_get_their_vendor_files_and_the_paths_that_those_name(host):
    root = "/home/kubernetes/bin/nvidia"
    host.install(*LAYOUTS["gke"])
    for name in ("libGLX_nvidia", "libnvidia-allocator", "libnvidia-opticalflow"):
        host.add(f"{root}/lib64/{name}.so.{VERSION}")
    host.add(f"{root}/lib64/libGLX_nvidia.so.0", link=f"libGLX_nvidia.so.{VERSION}")
    host.add(f"{root}/vulkan/icd.d/nvidia_icd.json", b'{"ICD": {"library_path": "/opt/x/libGLX_nvidia.so.0"}}')
    others = {
        "/etc/OpenCL/vendors/nvidia.icd": "/etc/OpenCL/vendors/nvidia.icd",
        "/etc/vulkan/implicit_layer.d/nvidia_layers.json": "/usr/share/vulkan/implicit_layer.d/nvidia_layers.json",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json": "/share/glvnd/egl_vendor.d/10_nvidia.json",
        "/usr/share/nvidia/nvoptix.bin": "/lib64/nvoptix.bin",
        "/lib64/xorg/modules/drivers/nvidia_drv.so": "/lib64/xorg/modules/drivers/nvidia_drv.so",
    }
    for path in others.values():
        host.add(root + path)
    expected = others | {
        "/etc/vulkan/icd.d/nvidia_icd.json": "/vulkan/icd.d/nvidia_icd.json",
        "/opt/x/libGLX_nvidia.so.0": f"/lib64/libGLX_nvidia.so.{VERSION}",
        f"{LIB}/libGLX_indirect.so.0": f"/lib64/libGLX_nvidia.so.{VERSION}",
        f"{LIB}/gbm/nvidia-drm_gbm.so": f"/lib64/libnvidia-allocator.so.{VERSION}",
        f"{LIB}/libnvidia-opticalflow.so": f"/lib64/libnvidia-opticalflow.so.{VERSION}",
    }
    assert mounts(host.edits(root)).items() >= {place: root + path for place, path in expected.items()}.items()


def test_mps_pipes_are_mounted_only_from_a_directory_of_roots(ubuntu):
    pipes = ubuntu.add("/tmp/nvidia-mps", link="/etc")
    ubuntu.add("/etc/shadow")
    assert "/tmp/nvidia-mps" not in mounts(ubuntu.edits())
    pipes.unlink()
    pipes.mkdir()
    assert ("/tmp/nvidia-mps" in mounts(ubuntu.edits())) == (os.geteuid() == 0)


def numbers(nodes):
    return {node["path"]: (node["major"], node["minor"], "hostPath" in node) for node in nodes}


@pytest.mark.parametrize("name", ["nvidia", "nvidia-frontend"])
def test_the_kernels_numbers_stand_in_for_nodes_that_the_host_lacks_or_has_stale(ubuntu, name):
    ubuntu.add(
        "/proc/devices", f"Character devices:\n195 {name}\n508 nvidia-uvm\n\nBlock devices:\n 9 nvidia\n".encode()
    )
    for node in ("nvidia0", "nvidiactl", "nvidia-modeset"):
        ubuntu.root.local(f"/dev/{node}").unlink()
    assert numbers(ubuntu.edits()["deviceNodes"]) == {
        "/dev/nvidiactl": (195, 255, False),
        "/dev/nvidia-uvm": (508, 0, False),
        "/dev/nvidia-uvm-tools": (508, 1, False),
    }
    assert numbers(device_edits([ubuntu.finder.gpu_node(1)])["deviceNodes"]) == {"/dev/nvidia1": (195, 1, False)}


def test_a_file_of_proc_is_stamped_by_what_it_says():
    before = stamp(Path("/proc/uptime"))
    eventually(lambda: stamp(Path("/proc/uptime")) != before, "the stamp to change")
    assert stamp(Path("/proc/version")) == stamp(Path("/proc/version")) != ()


def test_a_gpus_dri_nodes_come_from_sysfs_with_their_links(ubuntu):
    for name, text in {"card1": b"226:1\n", "renderD129": b"226:129\n", "controlD65": b"226:65\n"}.items():
        ubuntu.add(f"/sys/bus/pci/devices/0000:3b:00.0/drm/{name}/dev", text)
    edits = device_edits(list(FileFinder(ubuntu.root, "/").drm_nodes("0000:3b:00.0")), "/hook")
    assert numbers(edits["deviceNodes"]) == {
        "/dev/dri/card1": (226, 1, False),
        "/dev/dri/renderD129": (226, 129, False),
    }
    (hook,) = edits["hooks"]
    assert hook["args"][3::2] == [
        "../card1::/dev/dri/by-path/pci-0000:3b:00.0-card",
        "../renderD129::/dev/dri/by-path/pci-0000:3b:00.0-render",
    ]
    assert hook["env"]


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
