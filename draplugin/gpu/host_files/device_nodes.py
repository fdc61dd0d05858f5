"""The device nodes that a container needs.

The kernel module makes no files in /dev, so a host has them only once some program has asked. The container runtime
needs only their numbers, which the kernel tells, except in a user namespace: there it has to mount the host's files.
"""

import logging
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from draplugin.errors import Problem
from draplugin.gpu.host_files.root import Root, majors
from draplugin.gpu.host_files.search import Search
from draplugin.gpu.model import UVM

log = logging.getLogger(__name__)

_CONTROL_MINOR, _MODESET_MINOR = 255, 254


@dataclass(frozen=True)
class DeviceNode:
    name: str
    on_host: str | None
    major: int
    minor: int
    # Another name for it, under /dev.
    link: str | None = None


def node_in(root: Root, name: str) -> DeviceNode | None:
    """None unless the tree's /dev has a character device of that name."""
    with suppress(OSError):
        status = root.local(path := f"/dev/{name}").stat()
        if stat.S_ISCHR(status.st_mode):
            return DeviceNode(name, root.host(path), os.major(status.st_rdev), os.minor(status.st_rdev))
    return None


def make_on_host(host: Root, nodes: Iterable[DeviceNode]) -> None:
    """Those that it lacks, as nvidia-modprobe would. They last until it reboots."""
    for node in (node for node in nodes if node.name.startswith("nvidia")):
        path, number = host.local(f"/dev/{node.name}"), os.makedev(node.major, node.minor)
        try:
            if (path.is_char_device() and path.stat().st_rdev == number) or _admin_makes_them(host):
                continue
            path.parent.mkdir(0o755, exist_ok=True)
            path.unlink(missing_ok=True)  # A reload of its module can change the major.
            os.mknod(path, stat.S_IFCHR, number)
            path.chmod(0o444 if node.name.startswith("nvidia-caps/") else 0o666)
        except OSError as error:
            log.warning(
                "cannot make /dev/%s on the node, which a pod with hostUsers: false needs: %s", node.name, error
            )


def _admin_makes_them(host: Root) -> bool:
    """The module's parameters can keep the nodes from ordinary users, and ours would undo that."""
    with suppress(FileNotFoundError):
        parameters = host.local("/proc/driver/nvidia/params").read_text().splitlines()
        return not {"ModifyDeviceFiles: 1", f"DeviceFileMode: {0o666}"} <= set(parameters)
    return False


class NodeFinder:
    def __init__(self, search: Search, host: Root, driver: Root) -> None:
        self._search = search
        self._host = host
        # A driver container makes the nodes in its own /dev.
        self._roots = (driver, host) if os.path.exists(driver.local("dev/nvidiactl")) else (host,)

    def control_nodes(self) -> tuple[DeviceNode, ...]:
        """Those that are not of one GPU."""
        self._search.rely_on(self._host, "/proc/devices")
        known = majors(self._host)
        has_modeset = "nvidia-modeset" in known or self._host.find("/sys/module/nvidia_modeset")
        nodes = (
            self._needed("nvidiactl", self._static_node("nvidiactl", known.get("nvidia"), _CONTROL_MINOR)),
            self._needed(UVM, self._dynamic_node(UVM, known.get(UVM), 0)),
            self._dynamic_node("nvidia-uvm-tools", known.get(UVM), 1),
            self._static_node("nvidia-modeset", known.get("nvidia") if has_modeset else None, _MODESET_MINOR),
        )
        return tuple(filter(None, nodes))

    def gpu_node(self, minor: int) -> DeviceNode:
        name = f"nvidia{minor}"
        return self._needed(name, self._static_node(name, majors(self._host).get("nvidia"), minor))

    def drm_nodes(self, bus_id: str | None) -> tuple[DeviceNode, ...]:
        """The GPU's nodes in /dev/dri. It has them while the nvidia-drm module is loaded."""
        nodes, directory = [], f"/sys/bus/pci/devices/{bus_id}/drm"
        for name in self._host.names_in(directory):
            if kind := re.fullmatch(r"(card|render)D?\d+", name):
                with suppress(OSError, ValueError):
                    major, minor = map(int, self._host.local(f"{directory}/{name}/dev").read_text().split(":"))
                    nodes.append(DeviceNode(f"dri/{name}", None, major, minor, f"dri/by-path/pci-{bus_id}-{kind[1]}"))
        return tuple(nodes)

    def _static_node(self, name: str, major: int | None, minor: int) -> DeviceNode | None:
        return self._on_host(name) or (DeviceNode(name, None, major, minor) if major else None)

    def _dynamic_node(self, name: str, major: int | None, minor: int) -> DeviceNode | None:
        """Its major can change each time that the module is loaded, which leaves the host's node stale."""
        node = self._on_host(name)
        return node if major is None or (node and node.major == major) else DeviceNode(name, None, major, minor)

    def _on_host(self, name: str) -> DeviceNode | None:
        for root in self._roots:
            self._search.rely_on(root, f"/dev/{name}")
            if node := node_in(root, name):
                return node
        return None

    def _needed(self, name: str, node: DeviceNode | None) -> DeviceNode:
        if node is None:
            fix = "nvidia-modprobe -u -c 0" if name == UVM else "nvidia-smi"
            raise Problem(f"{self._roots[0].host('/dev/' + name)} is missing: run '{fix}' on the node to create it")
        return node


_MINORS = "/proc/driver/nvidia-caps/mig-minors"
# Lets a process see every MIG instance, and use none.
MONITOR = "monitor"


def access_to(gpu_minor: int, instance: int, compute: int) -> list[str]:
    return [f"gpu{gpu_minor}/gi{instance}/access", f"gpu{gpu_minor}/gi{instance}/ci{compute}/access"]


def capability_nodes(host: Root, capabilities: list[str]) -> list[DeviceNode]:
    major = _number(host, "/proc/devices", r"(\d+) nvidia-caps", "nvidia-caps")
    minors = (_number(host, _MINORS, rf"{re.escape(name)} (\d+)", name) for name in capabilities)
    return [DeviceNode(f"nvidia-caps/nvidia-cap{minor}", None, major, minor) for minor in minors]


def _number(host: Root, file: str, line: str, what: str) -> int:
    try:
        found = re.search(rf"^ *{line}$", host.local(file).read_text(), re.MULTILINE)
    except OSError as error:
        raise Problem(f"cannot read {file} ({error.strerror}), which MIG needs: check the NVIDIA driver") from error
    if found is None:
        raise Problem(f"{file} does not list {what}, which MIG needs: check the NVIDIA driver")
    return int(found[1])
