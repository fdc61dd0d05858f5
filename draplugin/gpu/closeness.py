"""How close the GPUs of a node are to each other."""

from draplugin.gpu.scanner import Scan, UsableGpu

_PER_NVLINK = 100


def closeness(one: UsableGpu, other: UsableGpu) -> int:
    """On the scale of NVIDIA's device plugin: their NVLinks, and the nearest thing that they share on the PCI bus."""
    a, b = one.topology, other.topology
    levels = (
        (a.pcie_switch, b.pcie_switch, 50),
        (a.root_port, b.root_port, 40),
        (a.pcie_root, b.pcie_root, 30),
        (a.numa_node, b.numa_node, 20),
    )
    links = max((x.gpu.nvlink_peers or ()).count(y.gpu.pci_bus_id or "") for x, y in ((one, other), (other, one)))
    return _PER_NVLINK * links + next((score for x, y, score in levels if x is not None and x == y), 10)


def nvlink_island(usable: UsableGpu, scan: Scan) -> str | None:
    """A name for the GPUs that reach each other over NVLink: their lowest address. None for a GPU with no such peer."""
    if usable.gpu.has_nvswitch:
        return "nvswitch"
    if not usable.gpu.nvlink_peers:
        return None
    peers = {each.gpu.pci_bus_id: each.gpu.nvlink_peers or () for each in scan.gpus}
    island = {usable.gpu.pci_bus_id or ""}
    while new := {peer for address in island for peer in peers.get(address, ()) if peer in peers} - island:
        island |= new
    return min(island) if len(island) > 1 else None
