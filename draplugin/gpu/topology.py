"""What the kernel knows of a GPU's place in the machine: where it sits, and the memory that it may share."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Topology:
    pcie_root: str | None = None
    numa_node: int | None = None


def read_topology(sysfs: Path, bus_id: str | None) -> Topology:
    if bus_id is None:
        return Topology()
    device = sysfs / "bus/pci/devices" / bus_id
    pcie_root, numa_node = None, -1
    with suppress(OSError):
        pcie_root = next((part for part in Path(os.readlink(device)).parts if part.startswith("pci")), None)
    with suppress(OSError, ValueError):
        numa_node = int((device / "numa_node").read_text())
    return Topology(pcie_root, numa_node if numa_node >= 0 else None)


def host_memory(proc: Path) -> int:
    """In bytes, rounded down to MiB; 0 if it cannot be read."""
    with suppress(OSError):
        if total := re.search(r"^MemTotal:\s*(\d+) kB", (proc / "meminfo").read_text(), re.MULTILINE):
            return int(total[1]) >> 10 << 20
    return 0
