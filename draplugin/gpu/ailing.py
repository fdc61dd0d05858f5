"""Keeps in a scan what NVML has failed to tell this time: an attribute, or a whole GPU that a reset may yet cure."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from draplugin.gpu.model import UNKNOWN, Failure, Gpu, Inventory, Reading
from draplugin.gpu.pci import PciGpu

_ATTRIBUTES = ("product", "brand", "architecture", "compute_capability", "pci_bus_id", "addressing_mode", "serial")
_BEYOND_REACH = (Failure.LOST, Failure.NOT_LISTED, Failure.NO_ACCESS)


def as_known(gpu: Gpu, known: Sequence[Gpu]) -> Gpu:
    """A device that lost an attribute would fail every selector that names it."""
    before = next((each for each in known if each.uuid == gpu.uuid), gpu)
    lost = [name for name in _ATTRIBUTES if getattr(gpu, name) in (None, "", UNKNOWN)]
    if gpu.nvlink_peers is None:
        lost.append("nvlink_peers")
    if not (gpu.memory_bytes or gpu.has_no_memory):
        lost.append("memory_bytes")
    return replace(gpu, **{name: getattr(before, name) for name in lost})


def lacks_an_answer(gpu: Gpu) -> bool:
    """To one of the questions that every GPU can answer."""
    return not (gpu.product and gpu.compute_capability and (gpu.memory_bytes or gpu.has_no_memory))


def ailing_gpus(
    inventory: Inventory,
    known: Sequence[Gpu],
    bus: Sequence[PciGpu],
    information: Callable[[str], str],
    read: Callable[[Gpu], Reading],
) -> list[Gpu]:
    """NVML may not even say which GPU has answered with an error, so each that it has not listed is asked again."""
    if not inventory.ailing:
        return []
    listed = {gpu.uuid for gpu in inventory.gpus}
    addresses = {gpu.pci_bus_id for gpu in (*inventory.gpus, *known)}
    unlisted = (gpu for gpu in (*known, *_told_by_kernel(bus, addresses, information)) if gpu.uuid not in listed)
    return [gpu for gpu in unlisted if read(gpu).failure not in _BEYOND_REACH]


def _told_by_kernel(bus: Sequence[PciGpu], skip: set[str | None], information: Callable[[str], str]) -> Iterator[Gpu]:
    for index, address in enumerate(gpu.address for gpu in bus if gpu.driver == "nvidia"):
        said = "" if address in skip else information(address)
        uuid, minor = re.search(r"GPU-[-0-9a-f]{36}", said), re.search(r"Minor:\s*(\d+)", said)
        if uuid and minor:
            yield Gpu(index, uuid[0], int(minor[1]), pci_bus_id=address, is_described=False)
