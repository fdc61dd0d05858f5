"""This machine as the driver sees it, for tests that call NVML or CUDA with no driver process."""

from pathlib import Path

from draplugin.gpu.changes import ChangeLog
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.host_files.root import Root
from draplugin.gpu.scanner import Machine
from draplugin.storage.safe_dir import SafeDir


def real_machine(driver_root, state):
    """It loads no kernel module."""
    return Machine(
        host=Root(Path("/")),
        driver_root=str(driver_root),
        cdi_hook="none",
        excluded=frozenset(),
        changes=ChangeLog(SafeDir(state), ""),
        new_worker=lambda: NvmlClient(None),
        processes=Path("/proc"),
    )
