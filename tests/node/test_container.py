"""The container of `make test-gpu`, with NVIDIA's real files and no GPU, so that it is ready when there is one."""

import json
import sys

import pytest

from draplugin.errors import Problem
from draplugin.gpu.reset import GpuReset
from draplugin.gpu.scanner import scan
from tests.gpu import container
from tests.gpu.machine import real_machine
from tests.harness import host, nvidia
from tests.waiting import eventually

pytestmark = pytest.mark.skipif(host.why_not() is not None, reason="it needs root")


def test_with_a_spec_the_selftest_gets_as_far_as_no_device_and_without_one_to_no_libcuda(node):
    node.start("serve", f"--driver-root={nvidia.driver_root()}", "--cdi-hook=none")
    eventually(node.offered, "the GPUs")
    spec = node.spec(node.running("job", "gpu-1"))
    done = container.run(spec, sys.executable, "-m", "draplugin", "selftest", "--here")
    assert (done.returncode, "cuInit failed with CUDA_ERROR_NO_DEVICE (100)" in done.stdout) == (3, True), done.stdout
    done = container.run({"containerEdits": {}, "devices": []}, sys.executable, "tests/nvidia/vendor_libraries.py")
    assert json.loads(done.stdout)["libcuda"] == []


def test_the_test_that_follows_a_reset_loads_the_real_libcuda_and_gets_as_far_as_no_device(tmp_path):
    machine = real_machine(nvidia.driver_root(), tmp_path)
    found = scan(machine, lambda: True)
    with pytest.raises(Problem, match=r"cuInit failed with CUDA_ERROR_NO_DEVICE \(100\)"):
        GpuReset(machine=machine, scan=found, gpu=found.gpus[0].gpu).run_kernel()
