"""A GPU as a ResourceSlice describes it. Names and formats are those of NVIDIA's DRA driver."""

import re

from draplugin.cluster.api import Object
from draplugin.gpu.scanner import Scan, UsableGpu

PCI_BUS_ID = "resource.kubernetes.io/pciBusID"
_MAX_STRING = 64


def describe(name: str, usable: UsableGpu, scan: Scan) -> Object:
    gpu = usable.gpu
    strings = {
        "type": "gpu",
        "uuid": gpu.uuid,
        "productName": gpu.product,
        "brand": gpu.brand,
        "architecture": gpu.architecture,
        "addressingMode": gpu.addressing_mode,
        PCI_BUS_ID: gpu.pci_bus_id,
        "resource.kubernetes.io/pcieRoot": usable.topology.pcie_root,
    }
    versions = {
        "cudaComputeCapability": gpu.compute_capability,
        "driverVersion": scan.driver_version,
        "cudaDriverVersion": scan.cuda_version,
    }
    attributes: Object = {key: {"string": text[:_MAX_STRING]} for key, text in strings.items() if text}
    attributes |= {key: {"version": semver(text)} for key, text in versions.items()}
    if usable.topology.numa_node is not None:
        attributes["resource.kubernetes.io/numaNode"] = {"int": usable.topology.numa_node}
    return {
        "name": name,
        "attributes": attributes,
        "capacity": {"memory": {"value": quantity(gpu.memory_bytes)}},
    }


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
