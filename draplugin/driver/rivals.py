"""Tells whether someone else hands out this node's GPUs. Two who do would give one GPU twice."""

import re
from collections.abc import Iterable

from draplugin.cluster.api import Object
from draplugin.cluster.slices import devices_of, is_labelled_ours
from draplugin.cluster.view import NodeView
from draplugin.gpu.inventory import Gpu
from draplugin.gpu.scanner import Scan
from draplugin.kubelet.front import Front

# Not all of nvidia.com/*: NVIDIA's network operator names its resources there too. The rest are device plugins that
# share NVIDIA's GPUs: Volcano's, Koordinator's, Alibaba's and Tencent's.
_GPU_RESOURCE = re.compile(
    r"nvidia\.com/([pv]?gpu($|[.-])|mig-)|(volcano\.sh|koordinator\.sh|aliyun\.com|alibabacloud\.com)/v?gpu"
    r"|tencent\.com/vcuda|tke\.cloud\.tencent\.com/qgpu"
)
_IDENTIFIERS = ("uuid", "parentUUID", "pciBusID")


def rival_of(driver_name: str, front: Front, view: NodeView, scan: Scan) -> str | None:
    if foreign := front.foreign:
        return f"another plugin serves {driver_name} at {foreign}: remove one of the two from the node"
    return find_rival(driver_name, view.node or {}, view.slices, (usable.gpu for usable in scan.gpus))


def find_rival(driver_name: str, node: Object, slices: list[Object], gpus: Iterable[Gpu]) -> str | None:
    for resource, count in ((node.get("status") or {}).get("allocatable") or {}).items():
        if _GPU_RESOURCE.match(resource) and count != "0":
            return f"a device plugin hands out this node's GPUs as {resource}: remove it from the node"
    ours = {identifier for gpu in gpus for identifier in (gpu.uuid, gpu.pci_bus_id) if identifier}
    for found in slices:
        other = found["spec"]["driver"]
        # Two installs of this program must not both give way, so the name that sorts first goes on.
        gives_way = is_labelled_ours(found) and other > driver_name
        if other != driver_name and not gives_way and ours & _identifiers(found):
            return (
                f"the DRA driver {other} hands out this node's GPUs in ResourceSlice "
                f"{found['metadata']['name']}: remove one of the two drivers from the node"
            )
    return None


def _identifiers(resource_slice: Object) -> set[str]:
    return {
        value.get("string")
        for device in devices_of(resource_slice)
        for key, value in (device.get("attributes") or {}).items()
        if key.rpartition("/")[2] in _IDENTIFIERS
    }
