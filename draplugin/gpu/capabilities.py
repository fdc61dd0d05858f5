"""The device nodes that grant access to a MIG instance. The runtime makes them, so the host need not have them."""

import re

from draplugin.errors import Problem
from draplugin.gpu.device_nodes import DeviceNode
from draplugin.gpu.root import Root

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
