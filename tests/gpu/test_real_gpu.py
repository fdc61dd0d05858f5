"""For a machine with a real NVIDIA GPU: `make test-gpu`, as root. It needs no cluster, and changes no setting.

DRAPLUGIN_DRIVER_ROOT and DRAPLUGIN_CDI_HOOK apply as they do to the driver.
"""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest

from draplugin.driver.publish.attributes import semver
from draplugin.driver.reports import read_report
from draplugin.gpu.host_files.finder import FileFinder
from draplugin.gpu.reset import GpuReset
from draplugin.gpu.scanner import scan
from draplugin.storage.safe_dir import SafeDir
from tests.gpu import container, record
from tests.gpu.machine import DRIVER_ROOT, HOST, real_machine, real_node
from tests.harness.tools import REPO
from tests.waiting import eventually

RESULTS = Path(os.environ.get("GPU_RESULTS") or REPO / "gpu-results")
# The machine's own Python, which may have PyTorch.
PYTHON = shutil.which(os.environ.get("WORKLOAD_PYTHON", "python3"))


@pytest.fixture(scope="module", params=["none", "hook"])
def node(request):
    hook = os.environ.get("DRAPLUGIN_CDI_HOOK", "auto") if request.param == "hook" else "none"
    with real_node(f"--cdi-hook={hook}") as node:
        if request.param == "hook" and "hooks" not in spec_of(node, next(iter(node.offered())))["containerEdits"]:
            pytest.skip("this machine has no nvidia-cdi-hook")
        yield node


def spec_of(node, device):
    claim = node.allocate(device, device)
    assert node.kubelet.prepare(claim)[claim.uid].error == ""
    spec = json.loads(node.files_of(claim)[-1].read_text())
    node.kubelet.unprepare(claim)
    return spec


@pytest.fixture(scope="module")
def specs(node):
    return {device: spec_of(node, device) for device in node.offered()}


@pytest.fixture
def spec(specs):
    return next(iter(specs.values()))


def output(spec, *command, keep=()):
    done = container.run(spec, *command, keep=[*keep, *filter(os.path.isdir, sys.path)])
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_without_a_spec_the_container_has_nothing_of_nvidias():
    empty = {"containerEdits": {}, "devices": []}
    seen = json.loads(output(empty, sys.executable, "tests/nvidia/vendor_libraries.py"))
    assert "ok" not in seen["loaded"].values()
    assert output(empty, "sh", "-c", "command -v nvidia-smi; ls /dev | grep nvidia; true") == ""


def test_the_selftests_kernel_computes_on_each_gpu_and_sees_no_other(node, specs):
    for name, device in node.offered().items():
        attributes = {key: value.get("string") for key, value in device["attributes"].items()}
        only = [f"--uuid={attributes['uuid']}"] if attributes["type"] == "gpu" else []
        said = output(specs[name], sys.executable, "-m", "draplugin", "selftest", "--here", *only)
        assert "a kernel computed 262144 correct values" in said
        print(name, said)


def test_the_thorough_selftest_passes(spec):
    said = output(spec, sys.executable, "-m", "draplugin", "selftest", "--here", "--thorough")
    assert "GB/s" in said
    print(said)


def test_the_test_that_follows_a_reset_passes_on_each_gpu(tmp_path):
    """No GPU is reset here."""
    machine = real_machine(DRIVER_ROOT, tmp_path)
    found = scan(machine, lambda: True)
    assert found.gpus, found.troubles
    for usable in found.gpus:
        steps = GpuReset(machine=machine, scan=found, gpu=usable.gpu)
        assert steps.read().failure is None
        if not usable.gpu.mig.enabled or usable.gpu.mig.instances:  # Or it would make an instance.
            steps.run_kernel()


def test_the_slice_agrees_with_nvidia_smi(node, specs):
    keys = ("productName", "driverVersion", "cudaComputeCapability")
    for name, device in node.offered().items():
        query = ("--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")
        product, driver, capability = output(specs[name], "nvidia-smi", *query).strip().split(", ")
        offered = [value for key in keys for value in device["attributes"][key].values()]
        assert offered == [product, semver(driver), semver(capability)]


@pytest.mark.parametrize(("workload", "module"), [("pytorch", "torch"), ("triton", "torch, triton")])
def test_python_workloads(spec, workload, module):
    script = f"import sys, {module}; print(sys.prefix, sys.base_prefix, sep='\\n')"
    found = subprocess.run([PYTHON, "-c", script], capture_output=True, text=True)
    if found.returncode:
        pytest.skip(f"{PYTHON} cannot import {module}")
    output(spec, PYTHON, "tests/gpu/workloads.py", workload, keep=found.stdout.splitlines())


@pytest.mark.parametrize(
    ("workload", "loader", "vendor"),
    [("opencl", "OpenCL", "libnvidia-opencl"), ("vulkan", "vulkan", "libGLX_nvidia"), ("egl", "EGL", "libEGL_nvidia")],
)
def test_each_loader_finds_the_gpu(spec, workload, loader, vendor):
    if not (ctypes.util.find_library(loader) and vendor in str(spec)):
        pytest.skip(f"this machine lacks lib{loader} or {vendor}")
    output(spec, sys.executable, "tests/gpu/workloads.py", workload)


def test_health_is_polled_and_xids_are_listened_for(node):
    report = eventually(lambda: read_report(SafeDir(node.paths.state)), "the driver's report")
    assert (report.mode, report.why) == ("Normal", "")
    assert [gpu for gpu in report.gpus if gpu.health not in ("Healthy", "Degraded")] == []
    assert "only polled" not in node.processes[0].log


def test_the_usage_agrees_with_nvidia_smi(tmp_path):
    """On GPUs whose load is steady."""
    machine = real_machine(DRIVER_ROOT, tmp_path)
    found = scan(machine, lambda: True)
    assert found.gpus, found.troubles
    with closing(
        machine.worker("usage").watch(found.library, [each.gpu for each in found.gpus], 1, lambda: True)
    ) as polls:
        readings = next(poll for poll in islice(polls, 10) if all(each.usage for each in poll.values()))
    for uuid, reading in readings.items():
        usage = reading.usage
        ours = {
            "utilization.gpu": (usage.utilization, 1, 20),
            "memory.used": (usage.memory_used_bytes, 2**20, 64),
            "memory.total": (usage.memory_total_bytes, 2**20, 1),
            "power.draw": (usage.power_milliwatts, 1000, 50),
            "temperature.gpu": (usage.temperature_celsius, 1, 5),
        }
        query = ["nvidia-smi", "-i", uuid, f"--query-gpu={','.join(ours)}", "--format=csv,noheader,nounits"]
        theirs = subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip().split(", ")
        print(uuid, usage, theirs)
        for (figure, unit, tolerance), text in zip(ours.values(), theirs, strict=True):
            expected = None if "[" in text or text == "N/A" else pytest.approx(float(text), abs=tolerance)
            assert (None if figure is None else figure / unit) == expected


def test_nvmls_answers_are_recorded_and_play_back():
    library = FileFinder(HOST, DRIVER_ROOT).nvml_candidates()[0]
    done = subprocess.run([sys.executable, "-m", "tests.gpu.record", library], cwd=REPO, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    inventory, readings = record.ask(record.Player(json.loads(done.stdout)))
    RESULTS.mkdir(exist_ok=True)
    product = inventory.gpus[0].product.removeprefix("NVIDIA ").lower().replace(" ", "-")
    (RESULTS / f"{product}-{inventory.driver_version}.json").write_text(done.stdout)
    assert [readings[gpu.uuid]["failure"] for gpu in inventory.gpus] == [None] * len(inventory.gpus)
    assert all(readings[gpu.uuid]["usage"] for gpu in inventory.gpus)
