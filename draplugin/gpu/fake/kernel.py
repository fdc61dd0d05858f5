"""What the kernel of a fake machine shows in /dev, /proc and /sys."""

import os
import shutil
import time
from pathlib import Path

from draplugin.gpu.fake.hardware import FakeGpu, FakeHardware, FakeState
from draplugin.gpu.fake.models import MODELS
from draplugin.gpu.host_files.root import Root, majors
from draplugin.gpu.model import UVM
from draplugin.storage.flock import dir_lock
from draplugin.storage.safe_dir import SafeDir

# These are set aside for experiments, so no real device has them.
_MAJORS = {"nvidia-caps": 60, "nvidia": 61, UVM: 62, "drm": 63}
_MEMORY_KIB = 125_513_944
NVSWITCH = "0000:05:00.0"


def boot(hardware: FakeHardware) -> None:
    """As on a real node, nothing has loaded nvidia-uvm yet, or made its device node."""
    _list_modules(hardware.root, _MAJORS.keys() - {UVM})
    put_link(hardware.root / "dev" / UVM, None)
    put_file(hardware.root / "dev/kmsg", "")


def write_log(hardware: FakeHardware, text: str) -> None:
    """In the format of /dev/kmsg."""
    (hardware.root / "dev").mkdir(parents=True, exist_ok=True)
    with dir_lock(SafeDir(hardware.directory)), open(hardware.root / "dev/kmsg", "a+") as log:
        log.seek(0)
        log.write(f"4,{sum(1 for _ in log)},{time.monotonic_ns() // 1000},-;{text}\n")


def load_module(hardware: FakeHardware, module: str) -> None:
    with dir_lock(SafeDir(hardware.directory)):
        _list_modules(hardware.root, {*majors(Root(hardware.root)), module})


def show_kernel_state(hardware: FakeHardware) -> None:
    """Call after a change of the GPUs or their faults."""
    root = hardware.root
    with dir_lock(SafeDir(hardware.directory)):
        state = hardware.read()
        _list_modules(root, {*majors(Root(root)), "nvidia-caps", "nvidia"})
        put_file(root / "proc/meminfo", f"MemTotal:       {_MEMORY_KIB} kB\n")
        put_file(root / "proc/driver/nvidia-caps/mig-minors", _mig_minors(state))
        # Device nodes cannot be made without root; a link to one serves as well.
        put_link(root / "dev/nvidiactl", os.devnull)
        if not os.path.lexists(root / "dev/kmsg"):
            put_file(root / "dev/kmsg", "")
        for index, gpu in enumerate(state.gpus):
            put_link(root / f"dev/nvidia{gpu.minor}", None if "no-device-node" in gpu.faults else os.devnull)
            information = f"GPU UUID: \t {gpu.uuid}\nDevice Minor: \t {gpu.minor}\n"
            put_file(root / "proc/driver/nvidia/gpus" / gpu.address / "information", information)
            # Two GPUs to a PCIe root, and two NUMA nodes.
            _plug(root, gpu, state.gpus[index & ~1].bus - 1, 2 * index // len(state.gpus))
        addresses = {gpu.address for gpu in state.gpus}
        if any(MODELS[gpu.model].has_nvswitch for gpu in state.gpus):
            _plug_nvswitch(root)
            addresses.add(NVSWITCH)
        for device in (root / "sys/bus/pci/devices").glob("*"):
            if device.name not in addresses:
                device.unlink()
        if any("nvidia-drm" in gpu.faults for gpu in state.gpus):
            put_file(root / "sys/module/nvidia_drm/parameters/modeset", "Y\n")
        else:
            shutil.rmtree(root / "sys/module/nvidia_drm", ignore_errors=True)


def _plug_nvswitch(root: Path) -> None:
    path = f"devices/pci0000:04/{NVSWITCH}"
    for name, text in {"vendor": "0x10de", "class": "0x068000"}.items():
        put_file(root / "sys" / path / name, f"{text}\n")
    put_link(root / "sys/bus/pci/devices" / NVSWITCH, f"../../../{path}")


def _plug(root: Path, gpu: FakeGpu, root_bus: int, numa_node: int) -> None:
    port = f"0000:{root_bus:02x}"
    bridges = f"{port}:01.0/{port}:02.0/{port}:03.{gpu.bus // 2 % 2}/" if MODELS[gpu.model].is_bridged else ""
    path = f"devices/pci{port}/{bridges}{gpu.address}"
    device = root / "sys" / path
    for name, text in {"vendor": "0x10de", "class": "0x030200", "numa_node": numa_node}.items():
        put_file(device / name, f"{text}\n")
    driver = f"../../../bus/pci/drivers/{'vfio-pci' if 'vfio' in gpu.faults else 'nvidia'}"
    put_link(device / "driver", None if "unbound" in gpu.faults else driver)
    if MODELS[gpu.model].nvlinks:
        shutil.rmtree(device / "drm", ignore_errors=True)
    else:
        for kind, minor in (("card", gpu.bus // 2), ("renderD", 128 + gpu.bus // 2)):
            put_file(device / f"drm/{kind}{minor}/dev", f"{_MAJORS['drm']}:{minor}\n")
    put_link(root / "sys/bus/pci/devices" / gpu.address, f"../../../{path}")


def _list_modules(root: Path, loaded: set[str]) -> None:
    lines = (f"{major:3} {name}\n" for name, major in _MAJORS.items() if name in loaded)
    put_file(root / "proc/devices", "Character devices:\n" + "".join(lines))


def _mig_minors(state: FakeState) -> str:
    names = ["config", "monitor"]
    for minor in range(max(gpu.minor for gpu in state.gpus) + 1):
        for instance in (f"gpu{minor}/gi{number}" for number in range(15)):
            names += [f"{instance}/access", *(f"{instance}/ci{number}/access" for number in range(8))]
    return "".join(f"{name} {number}\n" for number, name in enumerate(names, 1))


def put_file(path: Path, text: str, mode: int = 0o644) -> None:
    """One that is already right is left alone, or the driver would scan again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_bytes() != text.encode():
        SafeDir(path.parent).write(path.name, text.encode(), durable=False, mode=mode)


def put_link(path: Path, target: str | None) -> None:
    """With None, there is to be no link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if SafeDir(path.parent).target(path.name) != target:
        path.unlink(missing_ok=True)
        if target:
            path.symlink_to(target)
