"""For a machine with a real NVIDIA GPU: `make test-gpu`. It only reads, and needs neither root nor a cluster.

DRAPLUGIN_DRIVER_ROOT and DRAPLUGIN_HOST_ROOT apply as they do to the driver.
"""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from draplugin.claims.folder import Folder
from draplugin.demo.node import StandInNode
from draplugin.driver.devices import semver
from draplugin.driver.report import read_report
from draplugin.gpu.files import TRIPLET
from draplugin.gpu.root import Root
from tests.waiting import eventually

HOST = Root(Path(os.environ.get("DRAPLUGIN_HOST_ROOT", "/")))


@pytest.fixture(scope="module")
def node():
    with StandInNode() as node:
        root = os.environ.get("DRAPLUGIN_DRIVER_ROOT", "/")
        driver = node.start("serve", f"--host-root={HOST.here}", f"--driver-root={root}", "--cdi-hook=none")
        eventually(lambda: node.offered() or "WARNING offering no GPUs" in driver.log, "discovery")
        assert node.offered(), driver.log
        yield node


@pytest.fixture(scope="module")
def edits(node):
    claim = node.allocate("all", *node.offered())
    assert node.kubelet.prepare(claim)[claim.uid].error == ""
    spec = json.loads(node.files_of(claim)[-1].read_text())
    nodes = [node for device in spec["devices"] for node in device["containerEdits"]["deviceNodes"]]
    return spec["containerEdits"] | {"deviceNodes": spec["containerEdits"]["deviceNodes"] + nodes}


@pytest.fixture
def as_in_a_container(edits, tmp_path):
    """Runs a command with the spec's libraries ahead of the machine's, and the spec's programs."""
    for mount in edits["mounts"]:
        if mount["containerPath"].startswith((f"/usr/lib/{TRIPLET}/", "/usr/bin/")):
            (tmp_path / Path(mount["containerPath"]).name).symlink_to(HOST.local(mount["hostPath"]))
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "PATH": str(tmp_path)}
    return lambda *command: subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def test_every_file_of_the_spec_is_there(edits):
    assert [mount for mount in edits["mounts"] if not HOST.local(mount["hostPath"]).exists()] == []
    for node in edits["deviceNodes"]:
        status = HOST.local(node["hostPath"]).stat()
        assert stat.S_ISCHR(status.st_mode)
        assert status.st_rdev == os.makedev(node["major"], node["minor"])


def test_the_slice_agrees_with_nvidia_smi(node, as_in_a_container):
    query = "--query-gpu=uuid,name,driver_version,compute_cap"
    rows = (row.split(", ") for row in as_in_a_container("nvidia-smi", query, "--format=csv,noheader").splitlines())
    listed = {(uuid, name, semver(driver), semver(capability)) for uuid, name, driver, capability in rows}
    keys = ("uuid", "productName", "driverVersion", "cudaComputeCapability")
    offered = {
        tuple(*zip(*(d["attributes"][key].values() for key in keys), strict=True)) for d in node.offered().values()
    }
    assert offered <= listed


def test_cuda_starts_with_the_specs_libraries(as_in_a_container):
    assert (
        as_in_a_container(sys.executable, "-c", "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))") == "0\n"
    )


def test_health_is_known_and_xids_are_listened_for(node):
    report = eventually(lambda: read_report(Folder(node.paths.state)), "the driver's report")
    assert report.gpus
    assert [gpu for gpu in report.gpus if gpu.health not in ("Healthy", "Degraded")] == []
    assert "only polled" not in node.processes[0].log
