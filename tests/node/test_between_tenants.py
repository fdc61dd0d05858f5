"""A real driver keeps claims off dirty GPUs, and tests idle ones."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from draplugin.gpu.fake import faults
from draplugin.gpu.fake.cuda import is_being_tested
from draplugin.health import tested
from draplugin.health.timeline import Timeline
from draplugin.storage.safe_dir import SafeDir
from tests.fast.helpers import QUICK, free_port, probe, says
from tests.node.test_signals import crash, start
from tests.waiting import eventually


def row(node, name):
    return next(gpu for gpu in node.report().gpus if gpu.name == name)


def history(node, index):
    entries = Timeline(SafeDir(node.paths.history)).entries(node.hardware.read().gpus[index].uuid)
    return [(entry.event, entry.code) for entry in entries]


def mend(node, index):
    node.hardware.change_gpu(node.hardware.read().gpus[index].uuid, lambda _: {"faults": ()})


@contextmanager
def process_on(node, index):
    with (node.hardware.directory / f"nvidia{index}").open() as device:
        process = subprocess.Popen(["sleep", "600"], stdin=device)
    try:
        yield process.pid
    finally:
        process.kill()
        process.wait()


def test_only_memory_that_is_nobodys_withholds_a_device_also_after_a_restart(node, command):
    port, gpus = free_port(), node.plug_in(4).gpus
    faults.partition(node.hardware, gpus[3].uuid, ["3g.40gb", "3g.40gb"])
    driver = node.driver(*QUICK, f"--metrics-port={port}", devices=5)
    node.running("tenant", "gpu-1")
    command("fake", "load", "gpu-1", "90")
    command("fake", "load", "gpu-2", "0", "--memory=600Mi")
    with process_on(node, 0) as culprit, process_on(node, 0) as monitor:
        node.hardware.blame_leak_on(gpus[0].uuid, culprit)
        for name in ("gpu-0", "gpu-3"):
            command("fake", "fault", name, "leaked-memory")
        eventually(lambda: len(node.offered()) == 3, "the GPU and one instance to leave")
        assert {"gpu-1", "gpu-2"} < node.offered().keys()
        reason = eventually(lambda: row(node, "gpu-0").reason, "the reason")
        assert f"sleep (PID {culprit}), with 72 GiB" in reason
        assert str(monitor) not in reason
    eventually(lambda: "no process that can be seen" in row(node, "gpu-3").reason, "the instance's reason")
    assert f'draplugin_gpu_dirty{{gpu="gpu-0",uuid="{gpus[0].uuid}"}} 1' in probe(port, "/metrics")[1]

    eventually(lambda: (file := node.paths.state / "dirty.json").exists() and "gpu-3" in file.read_text(), "the record")
    driver.kill()
    node.driver(*QUICK, devices=3)
    mend(node, 0)
    eventually(lambda: history(node, 0) == [("Dirty", "dirty"), ("Clean", "")], "the history")
    eventually(lambda: "gpu-0" in node.offered(), "the GPU to return")
    assert history(node, 1) == history(node, 2) == []


def test_a_claim_that_comes_before_the_next_poll_waits_only_for_what_the_last_tenant_left(node, command):
    port = free_port()
    driver = node.driver("--poll-seconds=3600", f"--probe-port={port}", gpus=2)
    tenants = [node.running(f"tenant-{index}", f"gpu-{index}") for index in range(2)]
    for name in ("gpu-0", "gpu-1"):
        command("fake", "load", name, "90")

    def a_poll_sees_both_at_work():
        if [gpu["utilization"] for gpu in json.loads(probe(port, "/usage")[1])["devices"]] == [90, 90]:
            return True
        command("fake", "xid", "gpu-0", "43")  # A poll follows each event.
        return False

    eventually(a_poll_sees_both_at_work, "a poll", interval=1)
    command("fake", "load", "gpu-0", "0")
    for tenant in tenants:
        node.unprepare(tenant)
    node.running("lucky", "gpu-0")
    assert "is waiting" not in driver.log
    with node.preparing(node.allocate("patient", "gpu-1")) as answer:
        says(driver, "gpu-1 is held by no process that can be seen")
        command("fake", "load", "gpu-1", "0")
        assert answer.result().error == ""
    assert history(node, 1) == []


def test_a_prepare_on_a_gpu_that_stays_dirty_is_refused_with_its_code(node, command):
    node.driver(*QUICK, "--consumable-shares=2", gpus=2)
    command("fake", "fault", "gpu-0", "leaked-memory")
    eventually(lambda: "gpu-0" not in node.offered(), "the GPU to leave")
    eventually(lambda: row(node, "gpu-0").code == "dirty", "its code")
    (first,) = node.api.items("resourceslices")
    assert json.loads(first["metadata"]["annotations"]["draplugin/node"])["unusable"] == ["gpu-0"]
    claim = node.allocate("late", "gpu-0")
    assert "[reason=DeviceDirty]" in node.prepare(claim, seconds=2).error
    assert node.leftovers(claim) == []


def test_only_a_wrong_result_blames_an_idle_gpu_and_none_that_is_in_use_is_tested(node, command):
    gpus = node.plug_in(6).gpus
    for index, fault in enumerate(["bad-memory", "test-cannot-run", "bad-memory", "bad-memory", "kernel-crashes"], 1):
        faults.add_fault(node.hardware, gpus[index].uuid, fault)
    node.driver(*QUICK, "--test-idle=24 hours", gpus=6)
    node.running("tenant", "gpu-3")
    command("gpu", "cordon", "gpu-4")
    eventually(lambda: history(node, 2) == history(node, 5) == [("Tested", "not-run")], "the last test")
    eventually(lambda: row(node, "gpu-1").health == "Unhealthy", "the verdict")
    assert history(node, 0) == [("Tested", "passed")]
    assert "did not keep what was written" in row(node, "gpu-1").reason
    assert [row(node, f"gpu-{index}").health for index in (0, 2, 3, 4, 5)] == ["Healthy"] * 5


def test_a_claim_or_a_cordon_ends_a_test_which_never_shows_as_use(node, command):
    port, gpus = free_port(), node.plug_in(2).gpus
    for gpu in gpus:
        faults.add_fault(node.hardware, gpu.uuid, "test-hangs")
    node.driver(*QUICK, "--test-idle=1d", f"--probe-port={port}", gpus=2)
    eventually(lambda: is_being_tested(node.hardware, gpus[0].uuid), "the test")

    def usage():
        return json.loads(probe(port, "/usage")[1])["devices"][0]

    eventually(lambda: usage()["power_watts"] == 700, "a poll during the test")
    assert (usage()["utilization"], usage()["memory_used_bytes"], len(node.offered())) == (0, 0, 2)
    node.running("tenant", "gpu-0")
    assert not is_being_tested(node.hardware, gpus[0].uuid)

    eventually(lambda: is_being_tested(node.hardware, gpus[1].uuid), "the next test")
    command("gpu", "cordon", "gpu-1")
    eventually(lambda: not is_being_tested(node.hardware, gpus[1].uuid), "its end")
    assert (history(node, 0), row(node, "gpu-0").health) == ([], "Healthy")


def test_slow_copies_degrade_a_gpu_until_it_is_cleared(node, command):
    (gpu,) = node.plug_in(1).gpus
    node.paths.create()
    tested.TestedStore(SafeDir(node.paths.state)).put(gpu.uuid, tested.Tested(1, True, 1500e9, (1500e9, 1490e9)))
    faults.add_fault(node.hardware, gpu.uuid, "slow-copies")
    node.driver(*QUICK, "--test-idle=24h", gpus=1)
    eventually(lambda: ("Degraded", "slow-copies") in history(node, 0), "the verdict")
    assert "gpu-0" in node.offered()
    command("gpu", "clear", "gpu-0")
    eventually(lambda: row(node, "gpu-0").health == "Healthy", "the clear")


@pytest.mark.parametrize(("result", "health"), [("passed", "Healthy"), ("failed", "Unhealthy")])
def test_a_suspected_gpu_is_tested_once_it_is_free_with_no_option_set(node, command, result, health):
    node.driver(*QUICK, gpus=2)
    if result == "failed":
        command("fake", "fault", "gpu-1", "kernel-crashes")
    for name in ("one", "two", "three"):
        claim = start(node, name, "gpu-1")
        crash(node, command, name, "gpu-1")
        if name == "three":
            eventually(lambda: row(node, "gpu-1").health == "Degraded", "the suspicion")
            assert ("Tested", result) not in history(node, 1)
        node.unprepare(claim)
    eventually(lambda: row(node, "gpu-1").health == health, "the suspicion to end")
    assert (history(node, 0), history(node, 1).count(("Tested", result))) == ([], 1)
