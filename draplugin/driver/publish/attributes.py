"""A device as a ResourceSlice describes it. Names and formats are those of NVIDIA's DRA driver."""

import re
from collections.abc import Mapping
from functools import cache

from draplugin.cluster.types import JsonObject, SliceDevice
from draplugin.driver.devices import Device
from draplugin.gpu.closeness import nvlink_island
from draplugin.gpu.model import UNKNOWN
from draplugin.gpu.scanner import Scan

PCI_BUS_ID = "resource.kubernetes.io/pciBusID"
_MAX_STRING = 64


def describe(device: Device, scan: Scan) -> SliceDevice:
    usable, gpu = device.usable, device.usable.gpu
    compute = device.static[1] if device.static else None
    identity: dict[str, str | None] = {"type": "monitor" if device.is_monitor else "gpu", "uuid": gpu.uuid}
    # A MIG instance talks to no other, and has little room for attributes.
    identity |= {"nvlinkIsland": nvlink_island(usable, scan), "pcieSwitch": usable.topology.pcie_switch}
    if device.profile:
        identity = {
            "type": "mig",
            "parentUUID": gpu.uuid,
            "profile": device.profile_name,
            "uuid": compute.uuid if compute else None,
        }
    strings = identity | {
        # A selector that meets a device without its attribute fails the pod on every node. So these stay.
        "productName": gpu.product or UNKNOWN,
        "brand": gpu.brand,
        "architecture": gpu.architecture,
        "addressingMode": gpu.addressing_mode,
        PCI_BUS_ID: gpu.pci_bus_id,
        "resource.kubernetes.io/pcieRoot": usable.topology.pcie_root,
    }
    versions = {
        "cudaComputeCapability": gpu.compute_capability or "0",
        "driverVersion": scan.driver_version,
        "cudaDriverVersion": scan.cuda_version,
    }
    attributes: JsonObject = {key: {"string": text[:_MAX_STRING]} for key, text in strings.items() if text}
    attributes |= {key: {"version": semver(text)} for key, text in versions.items() if text}
    if usable.topology.numa_node is not None:
        attributes["resource.kubernetes.io/numaNode"] = {"int": usable.topology.numa_node}
    return {"name": device.name, "attributes": attributes}


def capacities_of(device: Device) -> dict[str, int]:
    if device.profile is None:
        # An unknown size is left out. Published as zero, it would make the scheduler's sums wrong.
        return {"memory": memory} if (memory := device.usable.gpu.memory_bytes) else {}
    if device.static is None:
        return device.profile.capacities
    slices = {f"memorySlice{index}": 1 for index in device.memory_slices}
    return device.profile.capacities | {"multiprocessors": device.static[1].multiprocessors} | slices


def quantities(counts: Mapping[str, int]) -> dict[str, JsonObject]:
    return {name: {"value": quantity(count)} for name, count in counts.items()}


@cache
def semver(version: str) -> str:
    """Three numbers with no leading zeros: anything else makes the server refuse the whole slice."""
    numbers = [*re.findall(r"\d+", version), "0", "0", "0"]
    return ".".join(str(int(number)) for number in numbers[:3])


def quantity(count: int) -> str:
    """As the server writes it back, so that comparing the two finds no difference."""
    for suffix in ("", "Ki", "Mi", "Gi"):
        if count == 0 or count % 1024:
            return f"{count}{suffix}"
        count //= 1024
    return f"{count}Ti"
