"""The ways in which an operator may name a GPU."""

import re

from draplugin.gpu.inventory import Gpu

_UUID = re.compile(r"(?:gpu-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def canonical(text: str) -> str | None:
    """One spelling for a UUID, an index or a PCI address; None for anything else."""
    text = text.strip().lower()
    if uuid := _UUID.fullmatch(text):
        return f"GPU-{uuid[1]}"
    if address := _PCI_ADDRESS.fullmatch(text):
        return f"{int(address[1] or '0', 16):04x}:{address[2]}"
    return str(int(text)) if re.fullmatch(r"[0-9]{1,4}", text) else None


def identifiers(gpu: Gpu) -> set[str | None]:
    return {gpu.uuid, str(gpu.index), gpu.pci_bus_id}
