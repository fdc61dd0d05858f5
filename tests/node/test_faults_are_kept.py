"""No fault is lost or made up, whatever else goes wrong on the node."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from draplugin.gpu.fake import faults
from draplugin.gpu.fake.install import plug_in
from tests.fast.helpers import QUICK, free_port, mode_becomes, probe, says, taints
from tests.harness import host
from tests.node.test_resets import row
from tests.waiting import eventually


def out(node):
    return {name: taint[1] for name in node.offered() for taint in taints(node, name) if taint[0] == "unhealthy"}


def test_xids_count_that_come_while_the_driver_is_down_or_paused_or_the_gpu_cordoned(node, command):
    driver = node.driver(*QUICK, gpus=5)
    command("gpu", "cordon", "gpu-0")
    command("fake", "xid", "gpu-0", "74")
    command("gpu", "pause")
    command("fake", "xid", "gpu-1", "95")
    driver.kill()
    command("fake", "xid", "gpu-2", "119")
    # The operator has dealt with the first of these, and not with the second.
    command("fake", "xid", "gpu-3", "120")
    command("gpu", "clear", "gpu-3")
    command("gpu", "clear", "gpu-4")
    command("fake", "xid", "gpu-4", "48")
    command("gpu", "resume")
    driver = node.driver(*QUICK, gpus=5)
    expected = {"gpu-0": "xid-74", "gpu-1": "xid-95", "gpu-2": "xid-119", "gpu-4": "xid-48"}
    assert out(node) == expected

    eventually(lambda: not command("fake", "repair", "gpu-2"), "the reset")
    del expected["gpu-2"]
    eventually(lambda: out(node) == expected, "the GPU to return")
    driver.kill()
    node.api.remove("resourceslices", node.api.items("resourceslices")[0])
    node.driver(*QUICK, gpus=5)
    assert out(node) == expected


def test_a_fault_waits_for_a_gpu_that_is_excluded_and_a_clear_outlasts_a_restart(node, command):
    driver = node.driver(*QUICK, "--exclude-gpus=1", gpus=4, devices=3)
    faults.raise_xid(node.hardware, node.hardware.read().gpus[1].uuid, 48)
    command("fake", "xid", "gpu-2", "74")
    eventually(lambda: out(node) == {"gpu-2": "xid-74"}, "the verdict")
    command("gpu", "pause")
    command("fake", "xid", "gpu-3", "119")
    command("gpu", "clear", "gpu-3")
    says(driver, "forgetting the past")
    driver.kill()
    command("gpu", "resume")
    driver = node.driver(*QUICK, "--exclude-gpus=1,2", gpus=4, devices=2)
    assert out(node) == {}
    driver.kill()
    node.driver(*QUICK, gpus=4)
    assert out(node) == {"gpu-1": "xid-48", "gpu-2": "xid-74"}


def test_an_xid_from_before_the_first_reading_of_a_boot_counts(node):
    node.driver(*QUICK, gpus=2).kill()
    (boot := node.home / "boot").write_text("second")
    plug_in(node.hardware, "demo-node", 2, "h100", "second")
    faults.raise_xid(node.hardware, node.hardware.read().gpus[1].uuid, 119)
    node.driver(*QUICK, f"--boot-id-file={boot}", gpus=2)
    eventually(lambda: out(node) == {"gpu-1": "xid-119"}, "the verdict")


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_gpu_whose_calls_stall_takes_out_only_itself(node, command, from_the_start):
    stalling = node.plug_in(3).gpus[1].uuid
    if from_the_start:
        faults.add_fault(node.hardware, stalling, "stalls")
    node.start("serve", "--fake-gpus=3", "--nvml-seconds=8", *QUICK)
    eventually(node.offered, "the GPUs")
    faults.add_fault(node.hardware, stalling, "stalls")
    command("fake", "xid", "gpu-2", "119")
    eventually(lambda: list(node.offered()) == ["gpu-0", "gpu-2"] and out(node), "the stalling GPU to leave")
    assert "/dev/nvidia1 stall" in mode_becomes(node, "Partial").why
    command("fake", "fault", "gpu-0", "thermal")
    eventually(lambda: row(node, "gpu-0").health == "Degraded", "the others to be polled")
    node.running("job", "gpu-0")
    faults.repair(node.hardware, [stalling])
    eventually(lambda: "gpu-1" in node.offered() and out(node) == {"gpu-2": "xid-119"}, "it to return")


def test_a_storm_of_minor_xids_costs_few_writes_and_delays_no_fault(node, command):
    node.driver(*QUICK, "--settle-seconds=60", gpus=2)
    node.running("job", "gpu-0")
    writes, (first, _) = [], node.hardware.read().gpus
    node.api.interfere = lambda method, path: writes.append(path) if method != "GET" and "dry" not in path else None
    health = node.paths.state / "health.json"
    for xid in (54, 78) * 15:
        faults.raise_xid(node.hardware, first.uuid, xid)
        eventually(lambda: f"xid-{xid}" in health.read_text(), "the XID to be seen")  # noqa: B023
    faults.raise_xid(node.hardware, first.uuid, 119)
    eventually(lambda: out(node), "the fault")
    assert len(writes) < 30, writes


def test_no_cordon_reason_is_too_long_for_a_slice(node, command, capsys):
    node.driver(gpus=2)
    command("gpu", "cordon", "gpu-0", "--reason", reason := "\N{FIRE}" * 300)
    eventually(lambda: taints(node, "gpu-0"), "the cordon")
    (annotations,) = (found["metadata"]["annotations"] for found in node.api.items("resourceslices"))
    assert json.loads(annotations["draplugin/gpus"])["gpu-0"]["cordon"] == reason[:83] + "..."
    assert row(node, "gpu-0").cordon == reason
    with pytest.raises(SystemExit):
        command("gpu", "cordon", "gpu-1", "--reason", "x" * 100_000)
    assert "the limit is 4096" in capsys.readouterr().err


STEPPED = """
import os, time
wall = time.time_ns
time.time_ns = lambda: wall() + int(os.readlink({link!r})) * 10**9
time.time = lambda: time.time_ns() / 1e9
"""


@pytest.mark.parametrize("days", [400, -400])
def test_a_step_of_the_wall_clock_changes_no_verdict_or_wait(node, command, monkeypatch, days):
    (link := node.home / "step").symlink_to("0")
    (node.home / "sitecustomize.py").write_text(STEPPED.format(link=str(link)))
    monkeypatch.setenv("PYTHONPATH", str(node.home), prepend=os.pathsep)
    flags = ("--poll-seconds=1", "--evict=true", f"--probe-port={(port := free_port())}")
    driver = node.driver(*flags, gpus=3)
    for name, device, time in (("patient", "gpu-0", "1h"), ("hasty", "gpu-1", "5s")):
        node.add_pod(claim := node.allocate(name, device))
        (found,) = node.api.items("resourceclaims", {"fieldSelector": f"metadata.name={name}"})
        found["metadata"]["annotations"] = {"draplugin/tolerate-unhealthy": time}
        node.api.put("resourceclaims", found)
        assert node.prepare(claim).error == ""
    for gpu, xid in (("gpu-2", "54"), ("gpu-0", "119"), ("gpu-1", "119")):
        command("fake", "xid", gpu, xid)
    eventually(lambda: "xid-119" in out(node).get("gpu-1", ""), "the faults")

    driver.kill()
    link.unlink()
    link.symlink_to(str(days * 86400))
    node.driver(*flags, gpus=3)
    eventually(lambda: [pod["metadata"]["name"] for pod in node.api.items("pods")] == ["patient"], "one eviction")
    assert row(node, "gpu-2").health == "Degraded"
    (holder,) = json.loads(probe(port, "/usage")[1])["devices"][0]["holders"]
    assert 5 <= holder["held_seconds"] < 3600


@contextmanager
def small_disk(directory):
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def fill(directory):
    with pytest.raises(OSError, match="No space"):
        (directory / "filler").write_bytes(bytes(shutil.disk_usage(directory).total + 1))


@pytest.mark.skipif(host.why_not() is not None, reason="it needs root")
def test_on_a_full_disk_no_gpu_is_offered_and_verdicts_and_cordons_are_kept(node, command):
    with small_disk(node.paths.state), small_disk(node.paths.cdi_dir):
        driver = node.driver(*QUICK, f"--probe-port={(port := free_port())}", gpus=2)
        claim = node.running("job", "gpu-0")
        eventually(node.report)
        fill(node.paths.state)
        assert "No space left" in mode_becomes(node, "NoDisk").why
        eventually(lambda: not node.offered() and probe(port, "/readyz")[0] == 503, "the GPUs to be withdrawn")
        command("fake", "xid", "gpu-1", "119")
        eventually(lambda: "XID 119" in command("gpu", "list"), "the verdict")
        assert command("gpu", "cordon", "gpu-0") == "cordon gpu-0: done\n"

        driver.kill()
        (node.hardware.root / "dev/kmsg").write_text("")
        says(node.start("serve", "--fake-gpus=2", *QUICK), "gpu-1 is Unhealthy: XID 119")
        node.unprepare(claim)
        (node.paths.state / "filler").unlink()
        eventually(lambda: out(node) == {"gpu-1": "xid-119"} and taints(node, "gpu-0"), "the GPUs to be back")
        command("gpu", "uncordon", "gpu-0")
        assert row(node, "gpu-0").cordon is None
        fill(node.paths.cdi_dir)
        assert "--cdi-dir" in mode_becomes(node, "NoDisk").why
