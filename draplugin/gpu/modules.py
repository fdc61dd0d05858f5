"""Loads the NVIDIA driver's kernel modules. After a boot, only a program that needs one loads it."""

import logging
from dataclasses import dataclass
from pathlib import Path

from draplugin.errors import Problem
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.host_files.libraries import NIXOS_PROGRAMS
from draplugin.gpu.host_files.root import Root
from draplugin.gpu.host_files.search import is_program

log = logging.getLogger(__name__)

_DIRECTORIES = ("/sbin", "/usr/sbin", "/usr/bin", "/bin", NIXOS_PROGRAMS)


@dataclass(frozen=True)
class Modprobe:
    host: Root
    driver_root: str
    # Loading a module can hang as an NVML call can.
    worker: NvmlClient

    def load(self, module: str) -> None:
        try:
            self.worker.run_program("modprobe", [*self._command(), module], {"PATH": ":".join(_DIRECTORIES)})
        except Problem as problem:
            fix = f"run 'modprobe {module}' on the node"
            raise Problem(f"the kernel module {module} is not loaded, and {problem}: {fix}") from problem
        log.info("loaded the kernel module %s", module)

    def _command(self) -> list[str]:
        """It runs inside the tree that has the modules: a driver container's, or else the host's."""
        for root in (self.host.subtree(self.driver_root), self.host):
            for path in (f"{directory}/modprobe" for directory in _DIRECTORIES):
                if is_program(root.local(root.resolve(path))):
                    return [path] if root.here == Path("/") else ["chroot", str(root.here), path]
        raise Problem("the node has no modprobe")
