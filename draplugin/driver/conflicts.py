"""Finds out whether another plugin also hands out this node's GPUs, in which case two pods could get the same one."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from draplugin.claims.checkpoint import Checkpoint
from draplugin.cluster.informer import NodeCache
from draplugin.cluster.slices import devices_of, is_labelled_ours
from draplugin.cluster.types import Node, ResourceSlice
from draplugin.driver.devices import gpu_of
from draplugin.gpu.model import Gpu
from draplugin.gpu.scanner import Scan
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.paths import NodePaths
from draplugin.plugin.election import Election
from draplugin.storage.checksummed import ChecksummedFile, Damaged
from draplugin.storage.safe_dir import SafeDir

# Many device plugins hand out NVIDIA's GPUs, each under its own domain and nearly all with "gpu" in the name. Other
# makers' GPUs are no conflict. Nor is all of nvidia.com/*, where NVIDIA's network operator has its resources too, so a
# resource that the device plugin was told to rename counts only if it is named after a model, such as nvidia.com/a100.
_GPU_RESOURCE = re.compile(
    r"(?!.*(amd|intel|huawei|mthreads|metax-tech|iluvatar|hygon|birentech|cambricon|enflame|kunlunxin)\.[a-z]+/)"
    r"(?!.*gpudirect)(.*/.*(gpu|vcuda)|nvidia\.com/(mig-|(tesla-?|rtx-?|g)?[abhlptv]?\d{1,4}[a-z]?($|[._-])))",
    re.IGNORECASE,
)
_IDENTIFIERS = ("uuid", "parentUUID", "pciBusID")


@dataclass(frozen=True, kw_only=True)
class Conflicts:
    paths: NodePaths
    election: Election
    cache: NodeCache

    def find(self, scan: Scan) -> str | None:
        """Which other plugin offers this node's GPUs, and what to do about it; None if there is none."""
        driver_name = self.paths.driver_name
        if other_plugin := self.election.other_plugin:
            return f"another plugin serves {driver_name} at {other_plugin}: remove one of the two from the node"
        return find_conflict(driver_name, self.cache.node or {}, self.cache.slices, (each.gpu for each in scan.gpus))

    def held_by_other_installs(self) -> dict[str, str]:
        """By GPU UUID, the claim that holds it through a draplugin of another driver name, installed or not."""
        held: dict[str, str] = {}
        for name in self._plugins.names():
            if name != self.paths.driver_name and (theirs := replace(self.paths, driver_name=name)).claims.is_dir():
                with suppress(OSError):
                    held.update(_held(theirs))
        return held

    @cached_property
    def _plugins(self) -> SafeDir:
        return SafeDir(self.paths.state.parents[1].resolve())


def find_conflict(driver_name: str, node: Node, slices: list[ResourceSlice], gpus: Iterable[Gpu]) -> str | None:
    for resource, count in ((node.get("status") or {}).get("allocatable") or {}).items():
        if _GPU_RESOURCE.match(resource) and count != "0":
            return f"a device plugin hands out this node's GPUs as {resource}: remove it from the node"
    ours = {identifier for gpu in gpus for identifier in (gpu.uuid, gpu.pci_bus_id) if identifier}
    for found in slices:
        other = found["spec"]["driver"]
        # Two installs of draplugin must not both give way, so the one whose driver name sorts first keeps the GPUs.
        gives_way = is_labelled_ours(found) and other > driver_name
        if other != driver_name and not gives_way and ours & _identifiers(found):
            return (
                f"the DRA driver {other} hands out this node's GPUs in ResourceSlice "
                f"{found['metadata']['name']}: remove one of the two drivers from the node"
            )
    return None


def _identifiers(resource_slice: ResourceSlice) -> set[str]:
    return {
        value.get("string", "")
        for device in devices_of(resource_slice)
        for key, value in (device.get("attributes") or {}).items()
        if key.rpartition("/")[2] in _IDENTIFIERS
    }


def _held(paths: NodePaths) -> Iterator[tuple[str, str]]:
    checkpoint, kubelet_claims = Checkpoint(paths), read_kubelet_checkpoint(paths)
    uuids = ChecksummedFile(SafeDir(paths.state), "names.json").read().get("gpus")
    # A hold that the kubelet no longer lists was unprepared by some other plugin.
    for uid in checkpoint.holds.uids() if kubelet_claims is None else kubelet_claims.keys():
        record, entry = None, (kubelet_claims or {}).get(uid)
        with suppress(Damaged):
            record = checkpoint.records.read(uid)
        if holder := record or entry:
            for allocated in holder.allocated_devices:
                if (
                    not allocated.admin_access
                    and isinstance(uuids, dict)
                    and (uuid := uuids.get(gpu_of(allocated.device)))
                ):
                    yield str(uuid), f"claim {holder.claim} of the driver {paths.driver_name}"
