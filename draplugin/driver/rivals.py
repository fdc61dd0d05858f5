"""Which of the node's devices somebody else offers or holds, so that two pods could get the same one.

A rival is told by the IDs of its devices, and by its resource's name only where they do not say.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from draplugin.cluster.pods import NodePod
from draplugin.driver.devices import Catalog, gpu_of
from draplugin.gpu.scanner import Scan
from draplugin.kubelet.device_manager import NVIDIA_ID

# Many device plugins hand out NVIDIA's GPUs, each under its own domain and nearly all with "gpu" in the name. So do
# those of other makers' GPUs, and of the network cards that go with GPUs.
_GPU_RESOURCE = re.compile(
    r"(?!.*(amd|intel|huawei|mthreads|metax-tech|iluvatar|hygon|birentech|cambricon|enflame|kunlunxin)\.[a-z]+/)"
    r"(?!.*(gpudirect|rdma|roce|infiniband|sriov|(?<![a-z])(ib|hca|nics?|net|efa|vf)(?![a-z])))"
    r"(.*/.*(gpu|vcuda)|nvidia\.com/mig-)",
    re.IGNORECASE,
)
# NVIDIA's plugin can be told to name a resource after a model. So does its plugin for virtual machines.
_MODEL_RESOURCE = re.compile(r"nvidia\.com/(tesla-?|rtx-?|g)?[abhlptv]?\d{1,4}[a-z]?($|[._-])", re.IGNORECASE)
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


@dataclass(frozen=True)
class Rival:
    # Such as "pod default/train, from the device plugin".
    who: str
    ids: frozenset[str]
    # Whether it is taken to have all GPUs if its IDs do not say.
    is_named_for_gpus: bool = False
    # For one that offers devices: what it does, and what to do about it. Empty for one that only holds them.
    conflict: str = ""
    pod: NodePod | None = None


@dataclass(frozen=True)
class Taken:
    """A device, and those who offer it or hold it."""

    rivals: tuple[Rival, ...]

    @property
    def conflict(self) -> str:
        return next((rival.conflict for rival in self.rivals if rival.conflict), "")

    @property
    def pods(self) -> list[NodePod]:
        return list(dict.fromkeys(rival.pod for rival in self.rivals if rival.pod))

    @property
    def holders(self) -> str:
        return "; ".join(dict.fromkeys(rival.who for rival in self.rivals if not rival.conflict))

    @property
    def why(self) -> str:
        return f"it is held by {self.holders}" if self.holders else f"it is offered by {self.rivals[0].who}"


def is_named_for_gpus(resource: str, *, has_ids: bool = False) -> bool:
    return bool(_GPU_RESOURCE.match(resource) or (_MODEL_RESOURCE.match(resource) and not has_ids))


def taken_by(rivals: Iterable[Rival], scan: Scan, uuids: Mapping[str, str], catalog: Catalog) -> dict[str, Taken]:
    """By device name. `uuids` is by name too, and includes the GPUs that are lost."""
    taken: dict[str, Taken] = {}
    names = _names_by_id(uuids, catalog) if rivals else {}
    for rival in rivals:
        if said := [known for device in rival.ids if (known := _recognised(device, scan))]:
            devices = {names[known] for known in said if known in names}
        else:
            devices = set(catalog.gpus) if rival.is_named_for_gpus else set()
        for name in sorted(devices):
            taken[name] = Taken((*taken[name].rivals, rival) if name in taken else (rival,))
    return taken


def conflict_over_all(taken: Mapping[str, Taken], catalog: Catalog) -> str | None:
    """Set if rivals offer everything that the node has."""
    offered = {name: device.conflict for name, device in taken.items() if device.conflict}
    existing = [device.name for devices in catalog.by_gpu.values() for device in devices if not device.is_dynamic]
    is_all = offered and all(name in offered or gpu_of(name) in offered for name in existing)
    return next(iter(offered.values())) if is_all else None


def _recognised(device_id: str, scan: Scan) -> str | None:
    """The part of a plugin's ID that names a piece of hardware, ours or not."""
    if found := NVIDIA_ID.search(device_id) or _PCI_ADDRESS.search(device_id.lower()):
        return found[0]
    return device_id if device_id in scan.other_iommu_groups else None


def _names_by_id(uuids: Mapping[str, str], catalog: Catalog) -> dict[str | None, str]:
    names: dict[str | None, str] = {uuid: name for name, uuid in uuids.items()}
    for name, usable in catalog.gpus.items():
        names |= {usable.gpu.pci_bus_id: name, usable.node.name: name}
    return names | {device.static[1].uuid: name for name, device in catalog.devices.items() if device.static}
