"""This machine as the driver sees it, and a driver that runs on it."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from draplugin.demo.node import StandInNode
from draplugin.gpu.changes import ChangeLog
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.host_files.root import Root, majors
from draplugin.gpu.model import UVM
from draplugin.gpu.pci import gpus_on_bus
from draplugin.gpu.scanner import Machine
from draplugin.storage.safe_dir import SafeDir
from tests.waiting import eventually

HOST = Root(Path("/"))
# The directory that has nvidia-smi in its bin, such as /usr/local/nvidia.
_PREFIX = Path(shutil.which("nvidia-smi") or "/usr/bin/nvidia-smi").parents[1]
DRIVER_ROOT = os.environ.get("DRAPLUGIN_DRIVER_ROOT") or str(_PREFIX if _PREFIX.name == "nvidia" else "/")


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


def ask_nvidia_smi(field):
    """One line for each GPU."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()


@contextmanager
def real_node(*flags):
    """It refuses a machine on which the driver would change something."""
    assert os.geteuid() == 0, "mounting a container's files needs root"
    assert shutil.which("nvidia-smi"), "there is no nvidia-smi on the PATH"
    loaded = majors(HOST)
    needs_module = UVM not in loaded and ("nvidia" in loaded or any(gpu.driver is None for gpu in gpus_on_bus(HOST)))
    assert not needs_module, "the driver would load a kernel module: run 'nvidia-modprobe -u -c 0' first"
    assert set(ask_nvidia_smi("compute_mode")) == {"Default"}, "a prepare would change a GPU's compute mode"
    with StandInNode() as node:
        driver = node.start("serve", f"--driver-root={DRIVER_ROOT}", "--poll-seconds=1", *flags)
        try:
            eventually(lambda: node.offered() or "WARNING offering no GPUs" in driver.log, "discovery")
            assert node.offered(), driver.log
            yield node
        finally:
            print(driver.log)
