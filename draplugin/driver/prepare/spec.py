"""What a claim's CDI spec says, given its record and the node's GPUs as they are now."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from draplugin.claims.cdi import merged, without_mounts
from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import AllocatedDevice
from draplugin.claims.records import Record
from draplugin.cluster.pods import ReadOnlyMounts
from draplugin.cluster.slices import PADDING
from draplugin.driver.devices import Catalog, DeviceNames, gpu_of
from draplugin.driver.mps.requests import container_edits, homes_of
from draplugin.driver.prepare.hardware import Hardware
from draplugin.driver.prepare.metadata import write_metadata
from draplugin.errors import Problem
from draplugin.gpu.cdi import device_edits
from draplugin.gpu.direct import GpuDirect
from draplugin.gpu.scanner import Scan

log = logging.getLogger(__name__)

# A container had better fail to start than start without these. It can do without any other mount.
_NEEDED_FOR_CUDA = ("/usr/lib", "/dev/")


@dataclass(frozen=True)
class SpecBuilder:
    checkpoint: Checkpoint
    hardware: Hardware
    names: DeviceNames
    node_name: str
    mps_shm_dir: Path
    read_only: Sequence[ReadOnlyMounts] = ()
    gpu_direct: GpuDirect | None = None

    def render(self, record: Record, scan: Scan) -> bytes:
        """It also writes the metadata files that the spec mounts."""
        uid, allocated_devices, catalog = record.claim.uid, record.allocated_devices, self.names.catalog(scan)
        self.check_known(allocated_devices, scan)
        try:
            metadata = write_metadata(self.checkpoint, record, self.node_name, scan, catalog)
        except OSError as error:
            log.warning("claim %s gets no device metadata file: %s", record.claim, error)
            metadata = {}
        homes = homes_of(self.checkpoint.paths, uid, allocated_devices)
        kinds = allocated_devices[0].gpu_direct if allocated_devices else ""
        direct = self.gpu_direct.edits(kinds.split(",")) if kinds and self.gpu_direct else {}
        edits = {
            allocated: merged(
                device_edits(self.hardware.nodes(catalog.devices[allocated.device], allocated), scan.hook),
                metadata.get(allocated, {}),
                container_edits(homes[allocated], self.mps_shm_dir) if allocated in homes else {},
                direct,
            )
            for allocated in allocated_devices
        }
        common = scan.common_edits
        theirs = [pod for pod in self.read_only if (record.claim.namespace, record.claim.name) in pod.claims]

        def cannot_be_mounted(path: str) -> bool:
            return not path.startswith(_NEEDED_FOR_CUDA) and any(pod.covers(path) for pod in theirs)

        if theirs:
            edits = {allocated: without_mounts(its, cannot_be_mounted) for allocated, its in edits.items()}
            common = without_mounts(common, cannot_be_mounted)
        return msgspec.json.encode(self.checkpoint.specs.render(uid, common, edits))

    def check_known(self, allocated_devices: tuple[AllocatedDevice, ...], scan: Scan) -> None:
        catalog = self.names.catalog(scan)
        for allocated in allocated_devices:
            if allocated.device not in catalog.devices:
                raise Problem(_unknown_device(allocated.device, catalog, scan))
            if catalog.devices[allocated.device].is_monitor and not allocated.admin_access:
                raise Problem(f"{allocated.device} is only for monitoring: set adminAccess in the request")

    def may_name_another_device(self, record: Record, scan: Scan) -> bool:
        """Whether the claim's spec, which cannot be renewed, may name a GPU or a MIG instance that is not its own."""
        catalog = self.names.catalog(scan)
        for allocated in record.allocated_devices:
            if device := catalog.devices.get(allocated.device):
                if device.is_dynamic and not allocated.admin_access and not self.hardware.has_instance(device):
                    return True
            elif (
                (usable := catalog.gpus.get(gpu_of(allocated.device)))
                and usable.gpu.is_described
                and not allocated.admin_access
            ):
                return True  # The GPU has been partitioned anew.
        if record.devices <= catalog.devices.keys():
            return False
        own = set(map(gpu_of, record.devices))
        others = {f"/dev/{usable.node.name}" for name, usable in catalog.gpus.items() if name not in own}
        return not others.isdisjoint(self.checkpoint.specs.device_nodes(record.claim.uid))


def _unknown_device(device: str, catalog: Catalog, scan: Scan) -> str:
    if device.startswith(f"{PADDING}-"):
        return f"{device!r} is padding, and no GPU: have the claim's DeviceClass select the attribute type == 'gpu'"
    if scan.troubles:
        return f"{device!r} is not usable on this node: {'; '.join(scan.troubles)}"
    existing = (name for name, each in catalog.devices.items() if not (each.is_dynamic or each.is_monitor))
    return (
        f"this node has no device {device!r}, only {', '.join(existing)}: "
        "delete the pod, so that its claim is allocated again"
    )
