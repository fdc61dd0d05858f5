"""Faults in fake hardware, as a real driver process reports them and recovers from them."""

import argparse
import dataclasses
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from draplugin.cli.common.host import the_machine
from draplugin.errors import Problem
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.fake import faults
from draplugin.gpu.scanner import scan
from tests.fast.helpers import QUICK, free_port, mode_becomes, probe, says, taints
from tests.waiting import eventually


def workers(driver):
    return subprocess.run(["pgrep", "-P", str(driver.popen.pid)], capture_output=True, text=True).stdout.split()


def test_an_xid_takes_one_gpu_out_through_a_restart_until_it_is_reset(node, command):
    node.api.git_version = "v1.36.2"
    driver = node.driver(*QUICK, "--evict=yes", "--node-condition=on")
    node.running("victim", "gpu-1")
    failures = iter([500, 429] * 3)
    node.api.interfere = lambda method, _: None if method == "GET" else next(failures, None)
    command("fake", "xid", "gpu-0", "13")
    command("fake", "xid", "gpu-1", "48")

    def condition(resource, pick):
        return pick(node.api.items(resource)[0].get("status", {})).get("conditions", [{}])[0].get("status")

    # While writes fail, it may be out of the slice instead.
    eventually(lambda: "NoExecute" in str(node.offered()), "the taint")
    assert taints(node, "gpu-1") == [("unhealthy", "xid-48", "NoExecute")]
    eventually(lambda: condition("resourceclaims", lambda s: s.get("devices", [{}])[0]) == "False", "the claim")
    eventually(lambda: condition("nodes", lambda status: status) == "True", "the node's condition")
    eventually(lambda: "XID 48: double-bit memory error" in str(node.api.items("events")), "an Event")
    assert taints(node, "gpu-0") == []

    driver.kill()
    node.api.remove("resourceslices", node.api.items("resourceslices")[0])
    node.driver(*QUICK)
    assert taints(node, "gpu-1") == [("unhealthy", "xid-48", "NoSchedule")]
    node.kubelet.unprepare(*node.held())
    claim = node.allocate("late", "gpu-1")
    assert "gpu-1 is unhealthy (XID 48: double-bit memory error; reset the GPU)" in node.prepare(claim).error
    for exception in ({"adminAccess": True}, {"adminAccess": False, "tolerations": [{"operator": "Exists"}]}):
        node.edit_claim(claim, lambda devices, exception=exception: devices["results"][0].update(exception))
        assert node.prepare(claim).error == ""
        node.unprepare(claim)

    # The fake refuses a reset while any process has the GPU open.
    eventually(lambda: not command("fake", "repair", "gpu-1"), "the reset")
    eventually(lambda: taints(node, "gpu-1") == [], "the GPU to return")


def test_where_taints_are_dropped_the_gpu_leaves_the_slice_and_is_never_written_as_if_fine(node, command):
    node.api.drops = {"taints"}
    node.driver(*QUICK)
    command("fake", "fault", "gpu-2", "remap-failed")
    eventually(lambda: list(node.offered()) == ["gpu-0", "gpu-1", "gpu-3"], "the GPU to leave")
    (found,) = node.api.items("resourceslices")
    assert "replace the GPU" in json.loads(found["metadata"]["annotations"]["draplugin/gpus"])["gpu-2"]["reason"]
    command("fake", "repair")
    eventually(lambda: len(node.offered()) == 4, "the GPU to return")


def test_the_kubelets_stream_has_no_gap_when_the_driver_restarts(node, command):
    driver = node.driver(*QUICK, gpus=2)
    node.shim()
    with node.kubelet.connect() as plugin:
        streams = [plugin.health(version) for version in ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")]
        assert [[gpu.healthy for gpu in next(stream)] for stream in streams] == [[True, True]] * 2
        driver.kill()
        node.driver(*QUICK, gpus=2)
        eventually(lambda: len(workers(node.processes[-1])) == 1, "the new listener")
        command("fake", "lose", "gpu-1")
        for stream in streams:
            news = next(gpus for gpus in stream if [gpu.healthy for gpu in gpus] != [True, True])
            assert [(gpu.device, gpu.healthy) for gpu in news] == [("gpu-0", True), ("gpu-1", False)]


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        ({"lost": True}, "the GPU at index 0 does not answer"),
        ({"faults": ["failing-queries"]}, "answers NVML with an error"),
    ],
    ids=["lost", "failing"],
)
def test_with_one_gpu_out_from_the_start_the_others_work(node, trouble, why):
    bad, *good = node.plug_in(8).gpus
    node.change_hardware(gpus=(dataclasses.replace(bad, **trouble), *good))
    node.start("serve", "--fake-gpus=8", *QUICK)
    assert why in mode_becomes(node, "Partial").why
    node.running("job", *(f"gpu-{n}" for n in range(1, 8)))
    faults.repair(node.hardware, [bad.uuid])
    eventually(lambda: len(node.offered()) == 8, "the eighth GPU")


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        ({"init_error": 9}, "(Driver Not Loaded): load the nvidia kernel module"),
        ({"init_error": 18}, "version mismatch.): reload the nvidia kernel module"),
        ({"gpus_hidden": True}, "NVML finds no GPU on this node"),
    ],
    ids=["not loaded", "mismatch", "no GPUs"],
)
def test_with_no_usable_nvml_it_unprepares_and_offers_the_gpus_once_they_appear(node, trouble, why):
    whole = node.plug_in(2)
    node.change_hardware(**trouble)
    port = free_port()
    node.start("serve", "--fake-gpus=2", f"--probe-port={port}")
    assert why in mode_becomes(node, "NoGPUs").why
    assert (node.offered(), probe(port, "/healthz")[0]) == ({}, 200)
    node.unprepare(node.allocate("stale", "gpu-0"))
    node.hardware.write(whole)
    eventually(lambda: len(node.offered()) == 2, "the GPUs")
    mode_becomes(node, "Normal")


def test_while_nvml_hangs_or_its_worker_dies_health_is_unknown_and_the_rest_goes_on(node, command):
    port = free_port()
    driver = node.driver(*QUICK, "--nvml-seconds=3", f"--probe-port={port}")
    claim = node.running("job", "gpu-0")
    command("fake", "hang")
    os.kill(int(eventually(lambda: workers(driver))[0]), signal.SIGKILL)
    assert {gpu.health for gpu in mode_becomes(node, "Blind").gpus} == {"Unknown"}
    says(driver, "NVML did not answer in 3 s")
    # Two that listen, and one that looks for all GPUs or one for each.
    assert len(workers(driver)) <= 2 + 4
    assert probe(port, "/healthz")[0] == 200
    node.unprepare(claim)
    command("fake", "repair")
    assert {gpu.health for gpu in mode_becomes(node, "Normal").gpus} == {"Healthy"}


def test_a_scan_that_hangs_withdraws_nothing(node):
    node.plug_in(2)
    flags = argparse.Namespace(host_root=node.home, boot_id_file=node.home / "none")
    first = scan(the_machine(flags, node.paths, fake=True), lambda: True)
    faults.hang(node.hardware)
    second = scan(the_machine(flags, node.paths, fake=True, seconds=0.2), lambda: True, first)
    assert (len(second.gpus), second.gpus, "did not answer" in second.troubles[0]) == (2, first.gpus, True)


def test_a_degraded_gpu_is_still_listened_to_and_once_excluded_a_failed_one_is_no_trouble(node, command):
    driver = node.driver(*QUICK, gpus=2)
    command("fake", "fault", "gpu-0", "remap-pending")
    says(driver, "gpu-0 is Degraded")
    command("fake", "xid", "gpu-0", "79")
    says(driver, "gpu-0 is Unhealthy: XID 79")
    driver.kill()
    node.driver(*QUICK, f"--exclude-gpus={node.hardware.read().gpus[0].uuid}", gpus=2, devices=1)
    assert [gpu.name for gpu in mode_becomes(node, "Normal").gpus] == ["gpu-1"]


def test_a_worker_that_cannot_be_killed_gets_no_company(node, monkeypatch):
    node.plug_in(1)
    faults.hang(node.hardware)
    nvml = NvmlClient(node.hardware.directory, deadline=0.1)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "kill", lambda _: None)
        patch.setattr("draplugin.gpu.client.closing", lambda _: threading.Lock())  # Its pipes stay open too.
        for message in ("did not answer", "is stuck in the kernel: reboot the node"):
            with pytest.raises(Problem, match=message):
                nvml.inventory(Path())
    nvml._worker.kill()
    nvml._worker.communicate()
    faults.repair(node.hardware, [])
    assert not nvml.is_running()


def test_an_nvml_that_opens_every_gpu_is_let_go_of_for_a_reset(node, command):
    node.plug_in(2)
    node.change_hardware(opens_all=True)
    driver = node.driver(*QUICK, gpus=2)
    command("fake", "xid", "gpu-0", "119")
    says(driver, "this NVML opens every GPU")
    eventually(lambda: not command("fake", "repair"), "the reset")
    mode_becomes(node, "Normal")


def test_a_pause_lets_go_of_nvml_and_a_resume_finds_the_new_driver(node, command):
    driver = node.driver()
    claim = node.running("old", "gpu-0")
    assert command("gpu", "pause") == "pause: done\n"
    assert workers(driver) == []
    eventually(lambda: not node.offered(), "the GPUs to be withdrawn")
    node.unprepare(claim)
    node.change_hardware(driver_version="590.01.02")
    command("gpu", "resume")
    assert "libcuda.so.590.01.02" in str(node.spec(node.running("new", "gpu-0")))


def test_a_cordon_outlasts_a_reboot_a_fault_does_not_and_clear_forgets_one(node, command):
    boot = node.home / "boot"
    boot.write_text("first")
    flags = (*QUICK, f"--boot-id-file={boot}")
    driver = node.driver(*flags)
    assert command("gpu", "cordon", " 1C:00.0", "--reason=fan\x1b[2J") == "cordon gpu-1: done\n"
    assert "this node has gpu-0, gpu-1, gpu-2, gpu-3" in command("gpu", "cordon", "gpu-9", exit_code=1)
    for name in ("gpu-2", "gpu-3"):
        # The second comes while the listener is being replaced for the first.
        command("fake", "xid", name, "119")
        eventually(lambda name=name: taints(node, name), "the taint")
    assert r"fan\x1b[2J" in command("gpu", "list")
    command("gpu", "clear", "3")
    eventually(lambda: not taints(node, "gpu-3"), "the cleared GPU to return")
    assert taints(node, "gpu-2")
    command("gpu", "clear", "gpu-1")
    assert node.report().mode == "Partial"

    driver.kill()
    boot.write_text("second")
    node.driver(*flags)
    eventually(lambda: not taints(node, "gpu-2"), "the rebooted GPU to return")
    assert taints(node, "gpu-1") == [("cordoned", None, "NoSchedule")]
    command("gpu", "uncordon", node.hardware.read().gpus[1].uuid.upper())
    eventually(lambda: not taints(node, "gpu-1"), "the cordon to end")


def test_gpus_are_excluded_by_uuid_index_or_address(node):
    uuid = node.plug_in(4).gpus[0].uuid
    node.start("serve", "--fake-gpus=4", f"--exclude-gpus={uuid.lower()}, 1,00000000:1E:00.0")
    assert list(eventually(node.offered)) == ["gpu-3"]


def test_with_the_api_server_down_it_says_so_and_catches_up_afterwards(node, command):
    node.driver(*QUICK)
    claim = node.running("job", "gpu-0")
    node.api.interfere = lambda *_: 429
    node.api.break_watches()
    assert "429" in mode_becomes(node, "NoAPIServer").why
    command("fake", "fault", "gpu-1", "recovery-action")
    assert node.prepare(claim).error == ""
    node.api.interfere = lambda *_: None
    eventually(lambda: taints(node, "gpu-1"), "the taint")
