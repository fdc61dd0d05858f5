"""Resetting a GPU, on request and after a fault, through a real driver process and the fake's rules."""

import fcntl
import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeInstance
from draplugin.health.timeline import Timeline
from draplugin.storage.safe_dir import SafeDir
from tests.fast.helpers import QUICK, free_port, says, taints
from tests.node.test_observing import value
from tests.waiting import eventually

AUTO = (*QUICK, "--auto-reset=true", "--node-condition=true")


def gpu(node, index=1):
    return node.hardware.read().gpus[index]


def row(node, name="gpu-1"):
    return next(each for each in node.report().gpus if each.name == name)


def reason_has(node, text):
    eventually(lambda: node.report() and text in row(node).reason, f"{text!r} in the verdict")


def history(node, index=1):
    return [entry.event for entry in Timeline(SafeDir(node.paths.history)).entries(gpu(node, index).uuid)]


def heals(node, resets, device="gpu-1"):
    """`resets` counts those since the GPU was plugged in."""
    eventually(lambda: history(node).count("ResetDone") == resets, "the reset")
    eventually(lambda: row(node).health == "Healthy" and device in node.offered() and not taints(node, device))


def condition(node):
    return node.api.items("nodes")[0].get("status", {}).get("conditions", [{}])[-1].get("reason")


def reboot(node, driver, *flags):
    driver.kill()
    (boot_id := node.home / "boot_id").write_text(str(len(node.processes)))
    return node.driver(*flags, f"--boot-id-file={boot_id}", gpus=2)


@contextmanager
def opened_by_this_process(node):
    with os.fdopen(node.hardware.open_device(gpu(node))) as device:
        fcntl.flock(device, fcntl.LOCK_SH)
        yield


def test_a_failed_gpu_is_reset_only_once_its_claim_has_gone_and_its_neighbour_never(node, command):
    node.driver(*AUTO, f"--metrics-port={(port := free_port())}", gpus=2)
    node.running("neighbour", "gpu-0")
    claim, before = node.running("job", "gpu-1"), [gpu(node, index).resets for index in (0, 1)]
    command("fake", "xid", "gpu-1", "48")
    reason_has(node, "XID 48: double-bit memory error; it will be reset, but claim default/job")
    assert "move its pods with 'draplugin gpu drain'" in command("gpu", "reset", "gpu-1", exit_code=1)
    assert gpu(node).resets == before[1]

    node.unprepare(claim)
    heals(node, 1)
    assert [gpu(node, index).resets for index in (0, 1)] == [before[0], before[1] + 1]
    assert "persistence-off" not in gpu(node).faults
    eventually(lambda: history(node) == ["Unhealthy", "ResetStarted", "ResetDone", "Healthy"], "the history")
    assert history(node, 0) == []
    assert (value(port, "gpu_resets_total", outcome="ok"), value(port, "gpu_recent_failures", gpu="gpu-1")) == (1, 1)
    node.running("next", "gpu-1")


def test_admin_access_and_a_force_deleted_pods_container_keep_a_gpu_from_its_reset(node, command):
    node.driver(*QUICK, gpus=2)
    admin = node.allocate("monitor", "gpu-1")
    node.edit_claim(admin, lambda devices: devices["results"][0].update(adminAccess=True))
    assert node.prepare(admin).error == ""
    assert "has admin access to it, and no controller replaces its pods" in command(
        "gpu", "reset", "gpu-1", exit_code=1
    )
    node.unprepare(admin)

    claim, pod_uid = node.allocate("job", "gpu-1"), "11111111-2222-3333-4444-555555555555"
    found = next(each for each in node.api.items("resourceclaims") if each["metadata"]["name"] == "job")
    found["status"]["reservedFor"] = [{"resource": "pods", "name": "job", "uid": pod_uid}]
    node.api.put("resourceclaims", found)
    assert node.prepare(claim).error == ""
    (mounted := node.paths.kubelet_dir / f"pods/{pod_uid}/containers/main").mkdir(parents=True)
    script = f"mount --bind {mounted} {mounted} && echo && read line"
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as pod:
        assert pod.stdout.readline()
        node.unprepare(claim)
        assert "a container of a deleted pod still has it" in command("gpu", "reset", "gpu-1", exit_code=1)
    assert command("gpu", "reset", "gpu-1").endswith("reset gpu-1: done\n")


@pytest.mark.parametrize("fault", ["recovery-action", "reset-required", "failing-queries"])
@pytest.mark.parametrize("is_persistent", [True, False])
def test_a_polled_fault_is_cured_too_and_persistence_mode_is_left_as_it_was(node, command, fault, is_persistent):
    uuid = node.plug_in(2).gpus[1].uuid
    if not is_persistent:
        faults.add_fault(node.hardware, uuid, "persistence-off")
    node.driver(*AUTO, gpus=2)
    command("fake", "fault", "gpu-1", fault)
    heals(node, 1)
    assert list(gpu(node).faults) == ([] if is_persistent else ["persistence-off"])


def test_an_admins_power_limit_is_restored(node, command):
    node.hardware.set_power_limit(uuid := node.plug_in(2).gpus[1].uuid, 412_500)
    node.driver(*AUTO, gpus=2)
    command("fake", "xid", "gpu-1", "119")
    heals(node, 1)
    assert node.hardware.power_limits() == {uuid: 412_500}


@pytest.mark.parametrize("model", ["h100", "a100-80"])
def test_an_admins_mig_layout_is_restored_after_one_instances_fault(node, model):
    uuid = node.plug_in(2, model).gpus[1].uuid
    layout = (FakeInstance(1, 9, 4, [1, 2]), FakeInstance(2, 19, 0, [1]))
    node.hardware.change_gpu(uuid, lambda _: {"mig_mode": True, "instances": layout})
    node.driver(*AUTO, f"--fake-model={model}", gpus=2, devices=4)
    before = node.offered().keys()
    faults.raise_xid(node.hardware, uuid, 95, instance=2)
    heals(node, 1, "gpu-1-mig-1g10gb-19-0")
    assert (gpu(node).mig_mode, gpu(node).instances, node.offered().keys()) == (True, layout, before)


def test_a_gpu_in_mig_mode_with_no_instance_is_tested_through_one_that_goes_again(node, command):
    node.hardware.change_gpu(node.plug_in(2).gpus[1].uuid, lambda _: {"mig_mode": True})
    node.driver(*QUICK, gpus=2, devices=1)
    command("gpu", "reset", "gpu-1")
    assert (gpu(node).mig_mode, gpu(node).instances) == (True, ())


def test_a_process_that_has_the_gpu_open_is_named_and_a_healthy_gpu_stays_in_service(node, command):
    node.driver(*QUICK, gpus=2)
    with opened_by_this_process(node):
        assert f"(PID {os.getpid()})" in command("gpu", "reset", "gpu-1", exit_code=1).partition("in use by")[2]
    assert list(gpu(node).faults) == []
    node.running("job", "gpu-1")


def test_a_refusal_names_its_cause_and_leaves_a_healthy_gpu_in_service(node, command):
    causes = {
        "primary": "is the primary GPU",
        "vgpu": "in vGPU mode",
        "nvidia-drm": "nvidia_drm",
        "fabric-down": "fabric state",
    }
    for each, fault in zip(node.plug_in(4, "a100-80").gpus, causes, strict=True):
        faults.add_fault(node.hardware, each.uuid, fault)
    node.driver(*QUICK, "--fake-model=a100-80", "--require-fabric=false")
    for index, cause in enumerate(causes.values()):
        assert cause in command("gpu", "reset", f"gpu-{index}", exit_code=1)
        assert ("persistence-off" in gpu(node, index).faults, "Unhealthy" in history(node, index)) == (False, False)
        node.running(f"job-{index}", f"gpu-{index}")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_gpu_that_asks_for_a_reset_outlasts_scans_and_gets_its_layout_back(node, command, restarts):
    faults.partition(node.hardware, node.plug_in(2).gpus[1].uuid, ["3g.40gb"])
    layout, driver = gpu(node).instances, node.driver(*QUICK, gpus=2)
    command("fake", "fault", "gpu-1", "reset-required")
    eventually(lambda: "reset-required" in (node.paths.state / "health.json").read_text(), "the verdict")
    if restarts:
        driver.kill()
        driver = node.driver(*QUICK, gpus=2, devices=1)
    else:
        node.hardware.root.touch()
    says(driver, "answers NVML with an error")
    reason_has(node, "the GPU has stopped working; reset it")
    command("gpu", "reset", "gpu-1")
    heals(node, 1, "gpu-1-mig-3g40gb-9-0")
    assert gpu(node).instances == layout


@pytest.mark.parametrize(
    ("fault", "tries", "why"),
    [
        ("reset-unsupported", 1, "it cannot be reset by itself here"),
        ("primary", 1, "is the primary GPU"),
        ("nvlink-peers", 1, "NVLink peers"),
        ("reset-fails", 3, "3 resets have failed: nvidia-smi ended with status 255"),
        ("wrong-results", 3, "3 resets have failed: the kernel ran, and its results are wrong"),
    ],
)
def test_where_no_reset_helps_the_verdict_and_the_node_ask_for_a_reboot(node, command, fault, tries, why):
    driver = node.driver(*AUTO, gpus=2)
    command("fake", "fault", "gpu-1", fault)
    command("fake", "xid", "gpu-1", "119")
    eventually(lambda: row(node).reason.endswith("; reboot the node"), "the driver to give up")
    assert (why in row(node).reason, history(node).count("ResetFailed")) == (True, tries)
    eventually(lambda: taints(node, "gpu-1") == [("unhealthy", "reboot", "NoSchedule")], "the taint")
    eventually(lambda: condition(node) == "GPUNeedsReboot", "the node's condition")
    assert "persistence-off" not in gpu(node).faults

    reboot(node, driver, *AUTO)
    eventually(lambda: condition(node) == "GPUsHealthy" and not taints(node, "gpu-1"), "the reboot to end it")
    assert history(node).count("ResetStarted") == tries


def test_a_gpu_that_fails_its_test_after_a_reboot_too_is_to_be_replaced(node, command):
    driver = node.driver(*AUTO, gpus=2)
    command("fake", "fault", "gpu-1", "wrong-results")
    assert "It is out of service, and the driver will try again" in command("gpu", "reset", "gpu-1", exit_code=1)
    reason_has(node, "reboot the node")
    driver.kill()
    (boot_id := node.home / "boot_id").write_text("next")
    node.change_hardware(boot_id="next")  # So that this reboot mends nothing.
    node.driver(*AUTO, f"--boot-id-file={boot_id}", gpus=2)
    reason_has(node, "even after a reboot: the kernel ran, and its results are wrong; replace the GPU")


def test_a_reboot_is_not_asked_for_again_before_nvml_has_answered(node, command):
    driver = node.driver(*AUTO, gpus=2)
    command("fake", "xid", "gpu-1", "79")
    eventually(lambda: condition(node) == "GPUNeedsReboot", "the node's condition")
    command("gpu", "pause")
    driver.kill()
    (boot_id := node.home / "boot_id").write_text("next")
    node.start("serve", "--fake-gpus=2", *AUTO, f"--boot-id-file={boot_id}")
    eventually(lambda: condition(node) == "GPUUnhealthy", "the condition to follow the reboot")


def test_a_gpu_that_need_not_join_its_fabric_passes_without(node, command):
    faults.add_fault(node.hardware, node.plug_in(2).gpus[1].uuid, "fabric-down")
    node.driver(*QUICK, "--require-fabric=false", gpus=2)
    assert command("gpu", "reset", "gpu-1").endswith("done\n")


def test_a_gpu_that_keeps_failing_is_to_be_replaced_also_after_a_reboot(node, command):
    driver = node.driver(*AUTO, gpus=2)
    for count in (1, 2, 3):
        # An XID is heard only once a listener has the GPU open again, while this fault is found by any poll.
        command("fake", "fault", "gpu-1", "recovery-action")
        heals(node, count)
    command("fake", "fault", "gpu-1", "recovery-action")
    reason_has(node, "it has failed again after 3 resets in a day; replace the GPU")
    reboot(node, driver, *AUTO)
    eventually(lambda: condition(node) == "GPUNeedsReplacement", "the node's condition")
    assert "is unhealthy" in node.prepare(node.allocate("job", "gpu-1")).error
    command("gpu", "clear", "gpu-1")
    heals(node, 3)


def test_a_gpu_that_a_wrong_grade_has_had_given_up_returns_with_the_right_one(node, command):
    driver = node.driver(*AUTO, "--xids=13=unhealthy", gpus=2)
    for count in range(1, 4):
        command("fake", "xid", "gpu-1", "13")
        heals(node, count)
    command("fake", "xid", "gpu-1", "13")
    reason_has(node, "replace the GPU")
    driver.kill()
    node.driver(*AUTO, gpus=2)
    heals(node, 3)


def test_nothing_is_reset_for_a_fault_that_no_reset_cures_or_on_a_cordoned_gpu(node, command):
    node.driver(*AUTO)
    command("gpu", "cordon", "gpu-1")
    command("fake", "fault", "gpu-1", "recovery-action")
    command("fake", "xid", "gpu-2", "79")
    eventually(lambda: condition(node) == "GPUNeedsReboot" and row(node).health == "Unhealthy")
    command("fake", "fault", "gpu-3", "remap-failed")
    eventually(lambda: condition(node) == "GPUNeedsReplacement")
    command("gpu", "reset", "gpu-0")  # The same loop has by now considered the others.
    assert ["ResetStarted" in history(node, index) for index in range(4)] == [True, False, False, False]


def test_a_reset_that_hangs_holds_up_no_other_claim_and_is_resumed_after_a_crash(node, command):
    uuid = node.plug_in(2).gpus[1].uuid
    faults.partition(node.hardware, uuid, ["3g.40gb"])
    faults.add_fault(node.hardware, uuid, "reset-hangs")
    layout, driver = gpu(node).instances, node.driver(*QUICK, gpus=2)
    (instance,) = node.offered().keys() - {"gpu-0"}
    assert "still asked for" in command("gpu", "reset", "gpu-1", "--timeout=0", exit_code=1)
    eventually(lambda: "persistence-off" in gpu(node).faults and taints(node, instance), "the reset to begin")
    assert taints(node, instance) == [("resetting", None, "NoSchedule")]
    node.unprepare(node.running("neighbour", "gpu-0"))
    waiting = node.allocate("waiting", instance)
    assert "gpu-1 is being reset" in node.prepare(waiting, seconds=5).error

    # As if the crash came just after the reset: the layout and persistence mode are gone.
    hung = subprocess.run(["pgrep", "-P", str(driver.popen.pid)], capture_output=True, text=True).stdout.split()
    driver.kill()
    subprocess.run(["kill", "-KILL", *hung], capture_output=True)
    node.hardware.change_gpu(uuid, lambda _: {"mig_mode": False, "instances": (), "faults": ["persistence-off"]})
    command("gpu", "clear", "gpu-1")  # This must not make it forget what to put back.
    node.driver(*QUICK, gpus=2)
    heals(node, 1, instance)
    assert (gpu(node).instances, list(gpu(node).faults)) == (layout, [])
    assert node.prepare(waiting).error == ""


def test_a_reset_that_never_ends_is_given_up(node, command):
    node.driver(*AUTO, "--nvml-seconds=5", "--settle-seconds=3600", gpus=2)
    command("fake", "fault", "gpu-1", "reset-hangs")
    command("fake", "xid", "gpu-1", "119")
    reason_has(node, "its reset failed: nvidia-smi did not answer in 15 s; that was try 1 of 3")
    assert "persistence-off" not in gpu(node).faults


def test_the_history_has_faults_pods_and_cordons_and_a_lost_gpu_keeps_its_identity(node, command):
    driver = node.driver(*QUICK, gpus=2)
    claim = node.allocate("job", "gpu-1")
    (found,) = node.api.items("resourceclaims")
    found["status"]["reservedFor"] = [{"resource": "pods", "name": "trainer", "uid": "u"}]
    node.api.put("resourceclaims", found)
    node.prepare(claim)
    healthy = row(node)
    command("gpu", "cordon", "gpu-1", "--reason=fan\x1b[2J")
    says(driver, "is cordoned: fan")
    command("gpu", "uncordon", "gpu-1")
    command("fake", "lose", "gpu-1")
    eventually(lambda: "Unhealthy" in history(node), "the fault")
    driver.kill()
    node.driver(*QUICK, gpus=2, devices=1)
    eventually(lambda: row(node).index is None, "the GPU to be missed")

    shown = json.loads(command("gpu", "history", healthy.pci_bus_id, "-o=json"))
    assert [(each["event"], each["pods"]) for each in shown["history"]] == [
        ("Cordoned", []),
        ("Uncordoned", []),
        ("Unhealthy", ["default/trainer"]),
    ]
    assert healthy.serial
    assert [shown["gpu"][key] for key in ("product", "serial")] == [healthy.product, healthy.serial]
    command("gpu", "clear", "gpu-1")
    assert r"fan\x1b[2J" in command("gpu", "history", healthy.uuid)


@pytest.mark.parametrize("has_the_effect", [True, False])
def test_a_degraded_gpu_has_a_taint_for_information_where_the_server_has_that(node, command, has_the_effect):
    node.api.has_taint_effect_none = has_the_effect
    node.driver(*QUICK, gpus=2)
    command("fake", "fault", "gpu-1", "thermal")
    eventually(lambda: "Degraded" in str(node.api.items("resourceslices")), "the slice")
    assert taints(node, "gpu-1") == [("degraded", "thermal", "None")] * has_the_effect
    node.running("job", "gpu-1")


def test_prepares_go_on_while_a_new_driver_waits_for_a_reset(node, command):
    old = node.driver(*AUTO, gpus=2)
    node.shim()
    command("fake", "fault", "gpu-1", "reset-hangs")
    command("fake", "xid", "gpu-1", "119")
    says(old, "resetting gpu-1")
    new = node.start("serve", "--fake-gpus=2", *AUTO)
    old.popen.terminate()
    says(old, "making way for another driver")
    node.running("job", "gpu-0")
    assert "is now the active driver" not in new.log
    hung = eventually(
        lambda: subprocess.run(["pgrep", "-P", str(old.popen.pid), "-f", "gpu-reset"], capture_output=True).stdout
    )
    os.kill(int(hung), signal.SIGKILL)
    says(new, "is now the active driver")
