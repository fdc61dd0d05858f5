"""What the kernel knows of the GPUs on the PCI bus: where each sits, and which of them NVML has silently omitted."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path

from draplugin.gpu.host_files.root import Root, text_of
from draplugin.gpu.model import Inventory, identifiers

# In place of a GPU's UUID or address, where it is not known which GPU is meant.
ANY_GPU = "*"
_DENIED = "check its /dev/nvidia* file, and that the driver runs privileged"
_NVIDIA = "0x10de"
# VGA and 3D controllers.
_GPU_CLASSES = ("0x0300", "0x0302")
_NVSWITCH_CLASSES = ("0x0680",)


@dataclass(frozen=True)
class PciGpu:
    address: str
    # The kernel driver that is bound to it.
    driver: str | None
    iommu_group: str | None = None


@dataclass(frozen=True)
class Absences:
    """The GPUs that NVML does not list. Both maps are by UUID or PCI address, and give the reason."""

    troubles: list[str] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)
    # Those that are absent because of how the node is set up, and so may be in perfect health.
    set_up_faults: dict[str, str] = field(default_factory=dict)


def gpus_on_bus(host: Root) -> list[PciGpu]:
    return [
        PciGpu(device.name, _link(device / "driver"), _link(device / "iommu_group"))
        for device in _nvidia_devices(host, _GPU_CLASSES)
        # A virtual function is a part of a GPU, for a virtual machine.
        if not os.path.lexists(device / "physfn")
    ]


def has_nvswitch(host: Root) -> bool:
    """Until Fabric Manager has trained its links, a GPU need not know that they lead to one."""
    return any(_nvidia_devices(host, _NVSWITCH_CLASSES))


def _nvidia_devices(host: Root, classes: tuple[str, ...]) -> Iterator[Path]:
    for address in host.names_in("/sys/bus/pci/devices"):
        device = host.local(f"/sys/bus/pci/devices/{address}")
        if text_of(device / "vendor") == _NVIDIA and text_of(device / "class").startswith(classes):
            yield device


def find_absences(
    inventory: Inventory,
    bus: list[PciGpu],
    indexes: Mapping[str | None, int],
    excluded: Set[str],
    own_dev: Path,
    information: Callable[[str], str],
) -> Absences:
    """`indexes` is by address, and `own_dev` is where NVML opens GPUs.

    `information` gives what the kernel module says of the GPU at an address.
    """
    unmatched = set(excluded).difference(*map(identifiers, inventory.gpus))
    found = Absences(passed_over={uuid: f"{uuid} is excluded" for uuid in sorted(unmatched) if uuid.startswith("GPU-")})
    listed = {gpu.pci_bus_id for gpu in inventory.gpus}
    if not bus or not listed <= {gpu.address for gpu in bus}:
        # A sandbox hides the bus. A GPU that does not answer is then likely one of the excluded that are absent.
        found.troubles.extend(inventory.left_out if len(inventory.left_out) > len(unmatched) else ())
        if inventory.denied and len(inventory.denied) == len(inventory.left_out):
            found.set_up_faults[ANY_GPU] = f"NVML may not open it: {_DENIED}"
        return found
    # NVML numbers the GPUs that it counts in the order of their addresses.
    counted = [gpu for gpu in bus if gpu.driver == "nvidia"]
    denied = [gpu for index, gpu in enumerate(counted) if index in inventory.denied]
    unexplained = []
    for gpu in bus:
        if gpu.address in listed:
            continue
        said = information(gpu.address) if gpu.driver == "nvidia" else ""
        if {gpu.address, str(indexes.get(gpu.address)), *re.findall(r"GPU-[-0-9a-f]{36}", said)} & unmatched:
            found.passed_over[gpu.address] = f"{gpu.address} is excluded"
        elif gpu.driver and re.search("vfio|pci-stub", gpu.driver):
            found.passed_over[gpu.address] = f"{gpu.address} is bound to {gpu.driver}"
        elif fault := _set_up_fault(gpu, said, own_dev, is_denied=gpu in denied):
            found.set_up_faults[gpu.address] = fault
        else:
            unexplained.append(f"the GPU at {gpu.address} is on the PCI bus, and NVML does not list it: see dmesg")
    found.troubles.extend([*found.set_up_faults.values(), *unexplained, *(inventory.left_out if unexplained else ())])
    return found


def _set_up_fault(gpu: PciGpu, information: str, own_dev: Path, *, is_denied: bool) -> str | None:
    if gpu.driver is None:
        return f"the GPU at {gpu.address} is bound to no driver: bind it to nvidia, or see dmesg for why that failed"
    if gpu.driver != "nvidia":
        return f"the GPU at {gpu.address} is bound to {gpu.driver}: bind it to nvidia, or exclude it"
    if (minor := re.search(r"Minor:\s*(\d+)", information)) and not (own_dev / f"nvidia{minor[1]}").exists():
        return (
            f"/dev/nvidia{minor[1]} is missing, so NVML cannot open the GPU at {gpu.address}: "
            "create it on the node, and restart the driver's pod"
        )
    return f"NVML may not open the GPU at {gpu.address}: {_DENIED}" if is_denied else None


def _link(file: Path) -> str | None:
    return file.readlink().name if file.is_symlink() else None


@dataclass(frozen=True)
class Topology:
    pcie_root: str | None = None
    numa_node: int | None = None
    # PCI addresses: of the processor's port that leads to it, and of the nearest switch's upstream port.
    root_port: str | None = None
    pcie_switch: str | None = None


def read_topology(sysfs: Path, bus_id: str | None) -> Topology:
    if bus_id is None:
        return Topology()
    device = sysfs / "bus/pci/devices" / bus_id
    path: list[str] = []
    numa_node = -1
    with suppress(OSError):
        path = list(dropwhile(lambda part: not part.startswith("pci"), Path(os.readlink(device)).parts))
    with suppress(OSError, ValueError):
        numa_node = int((device / "numa_node").read_text())
    # After the root port, each switch is two bridges: its upstream port and a downstream one.
    bridges = path[1:-1]
    pcie_root, root_port = next(iter(path), None), next(iter(bridges), None)
    return Topology(pcie_root, numa_node if numa_node >= 0 else None, root_port, bridges[-2] if bridges[2:] else None)


def host_memory(proc: Path) -> int:
    """In bytes, rounded down to MiB; 0 if it cannot be read."""
    total = re.search(r"^MemTotal:\s*(\d+) kB", text_of(proc / "meminfo"), re.MULTILINE)
    return int(total[1]) >> 10 << 20 if total else 0
