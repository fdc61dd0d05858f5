"""Which MPS control daemons a claim needs, what each is given, and what its containers get to reach it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename

from draplugin.claims.cdi import Edits, spec_names
from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.driver.devices import Catalog, Device
from draplugin.driver.mps.config import MpsConfig
from draplugin.driver.prepare.hardware import Hardware
from draplugin.errors import Problem
from draplugin.gpu.host_files.finder import DriverFiles
from draplugin.gpu.scanner import Scan
from draplugin.mps.daemon_dir import PIPE_DIRECTORY, DaemonDir, DaemonSettings, Request
from draplugin.paths import NodePaths

_DEFAULT_PIPE_DIRECTORY = "/tmp/nvidia-mps"
_PROGRAMS = ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server")


def homes_of(paths: NodePaths, uid: str, devices: Sequence[AllocatedDevice]) -> dict[AllocatedDevice, DaemonDir]:
    """Devices with the same config have one daemon, except that each further share of a device has another."""
    names = spec_names(devices)
    keys = {each: (each.mps, names[each].removeprefix(each.device)) for each in devices if each.mps}
    numbers = list(dict.fromkeys(keys.values()))
    return {each: DaemonDir(paths.mps / f"{uid}.{numbers.index(key)}") for each, key in keys.items()}


def container_edits(home: DaemonDir, shm_dir: Path) -> Edits:
    mounts = [
        (shm_dir / home.path.name, "/dev/shm", "rw"),
        (home.pipes, PIPE_DIRECTORY, "rw"),
        # For a process that has not inherited the variable.
        (home.pipes, _DEFAULT_PIPE_DIRECTORY, "ro"),
    ]
    return {
        "env": [f"CUDA_MPS_PIPE_DIRECTORY={PIPE_DIRECTORY}"],
        "mounts": [
            {"hostPath": str(source), "containerPath": target, "options": [mode, "nosuid", "nodev", "bind"]}
            for source, target, mode in mounts
        ],
    }


@dataclass(frozen=True)
class RequestBuilder:
    """For a claim whose MIG instances have been made."""

    hardware: Hardware
    scan: Scan
    catalog: Catalog

    def requests(self, claim: Claim, homes: Mapping[AllocatedDevice, DaemonDir]) -> dict[DaemonDir, Request]:
        return {
            home: self._request(claim, [each for each, its in homes.items() if its == home])
            for home in dict.fromkeys(homes.values())
        }

    def _request(self, claim: Claim, allocated_devices: list[AllocatedDevice]) -> Request:
        files, devices = self.scan.files, self.catalog.devices
        assert files
        by_uuid = {self._uuid(devices[each.device]): each for each in allocated_devices}
        uuids, config = sorted(by_uuid), MpsConfig.of(allocated_devices[0])
        # A share's own config can lower its limit, but not raise it.
        limits = (
            min(filter(None, [limit, by_uuid[uuid].memory >> 20]), default=0)
            for uuid, limit in zip(uuids, config.memory_limits(uuids), strict=True)
        )
        nodes = [
            *files.nodes,
            *(n for each in allocated_devices for n in self.hardware.nodes(devices[each.device], each)),
        ]
        return Request(
            claim=claim,
            devices=tuple(each.device for each in allocated_devices),
            gpus=tuple(devices[each.device].usable.gpu.uuid for each in allocated_devices),
            is_share=all(each.share for each in allocated_devices),
            settings=DaemonSettings(
                uuids=tuple(uuids),
                memory_limits=tuple(limits),
                thread_percentage=config.thread_percentage,
                multi_user=config.multi_user,
                device_nodes=tuple(sorted({(f"/dev/{node.name}", node.major, node.minor) for node in nodes})),
            ),
            files=self._files(files),
        )

    def _uuid(self, device: Device) -> str:
        if device.static:
            return device.static[1].uuid
        return self.hardware.instance_uuid(self.scan, device) if device.profile else device.usable.gpu.uuid

    def _files(self, files: DriverFiles) -> dict[str, str]:
        """By the paths that they have in our pod, which the MPS pod has too."""
        programs = {basename(mount.in_container): mount.on_host for mount in files.binaries_and_firmware}
        for name in (name for name in _PROGRAMS if name not in programs):
            raise Problem(f"{name} is not under the driver root: install the NVIDIA driver's MPS package on the node")
        on_host = {f"bin/{name}": programs[name] for name in _PROGRAMS} | {
            f"lib/{basename(name)}": library.on_host
            for library in files.libraries
            for name in (library.on_host, *library.aliases)
        }
        host = self.hardware.machine.host
        return {name: str(host.here / Path(path).relative_to(host.on_host)) for name, path in on_host.items()}
