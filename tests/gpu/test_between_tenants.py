"""Dirty GPUs and the thorough test, on the first GPU of a machine on which nothing else runs."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from draplugin.driver.reports import read_report
from draplugin.health.timeline import Timeline
from draplugin.storage.safe_dir import SafeDir
from tests.gpu.machine import ask_nvidia_smi, real_node
from tests.harness.tools import REPO
from tests.waiting import eventually

GIB = 2**30


def row(node):
    return eventually(lambda: read_report(SafeDir(node.paths.state)), "the driver's report").gpus[0]


def history(node):
    return [(entry.event, entry.code) for entry in Timeline(SafeDir(node.paths.history)).entries(row(node).uuid)]


def memory_used():
    return int(ask_nvidia_smi("memory.used")[0]) << 20


@contextmanager
def program(*arguments):
    """Yields it with the first line that it prints. It ends with the block."""
    command = [sys.executable, "-m", "tests.gpu.programs", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ask_nvidia_smi("uuid")[0]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=REPO, env=environment, text=True, **pipes) as process:
        yield process, process.stdout.readline().strip()


def test_memory_outside_any_claim_withholds_the_gpu_and_names_its_process():
    with real_node() as node:
        with program("hold", 4 * GIB) as (process, said):
            assert said == "held"
            eventually(lambda: "gpu-0" not in node.offered(), "the GPU to leave")
            eventually(lambda: f"(PID {process.pid}), with 4" in row(node).reason, "the process to be named")
            assert row(node).code == "dirty"
        eventually(lambda: "gpu-0" in node.offered(), "the GPU to return")


def test_a_bare_cuda_context_as_a_monitor_has_delays_no_prepare():
    with real_node() as node, program("hold", 1) as (_, said):
        assert said == "held"
        print(f"a context takes {memory_used() >> 20} MiB")
        claim = node.allocate("tenant", "gpu-0")
        assert node.kubelet.prepare(claim)[claim.uid].error == ""
        assert memory_used() < GIB


def test_an_idle_gpu_is_tested_and_never_reads_as_dirty():
    with real_node("--test-idle=24h") as node:
        eventually(lambda: history(node), "the test")
        assert (history(node), row(node).health) == ([("Tested", "passed")], "Healthy")
        print((node.paths.state / "tests.json").read_text())


def test_a_claim_ends_the_test_and_gets_all_the_memory():
    with real_node("--test-idle=24h") as node:
        claim = node.allocate("tenant", "gpu-0")
        eventually(lambda: memory_used() > 4 * GIB, "the test to take memory", interval=0.01)
        began = time.monotonic()
        assert node.kubelet.prepare(claim)[claim.uid].error == ""
        print(f"the prepare took {time.monotonic() - began:.2f} s")
        assert memory_used() < GIB
        assert (history(node), row(node).health) == ([], "Healthy")


@pytest.mark.parametrize(
    ("kernel", "verdict"),
    [("check", "1 words of its memory did not keep what was written"), ("multiply", "a matrix product came out wrong")],
)
def test_one_wrong_word_fails_the_thorough_test(kernel, verdict):
    with program("spoil", kernel) as (_, said):
        assert said == verdict
