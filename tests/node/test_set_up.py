"""Nodes as they really are: what is missing after a boot, GPUs that NVML does not list, and unusual models."""

import json

import pytest

from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeInstance
from draplugin.ops.doctor.checks import check_releases
from draplugin.ops.doctor.model import Facts, Plan
from draplugin.ops.status.nodes import node_statuses
from tests.fast import objects as o
from tests.fast.helpers import QUICK, mode_becomes, says, taints
from tests.waiting import eventually

WATCHFUL = (*QUICK, "--evict=true", "--node-condition=true")


def with_fault(node, count, *names, model="h100"):
    """On gpu-1, from before the driver starts."""
    gpu = node.plug_in(count, model).gpus[1]
    for name in names:
        faults.add_fault(node.hardware, gpu.uuid, name)
    return gpu


def condition(node):
    return eventually(lambda: node.api.items("nodes")[0].get("status", {}).get("conditions"), "the condition")[0]


def told(node):
    """What `status` and `doctor` make of the node's slices."""
    survey = o.snapshot(nodes=[o.node("demo-node")], slices=node.api.items("resourceslices"), our_pods=[])
    (status,) = node_statuses(survey, o.DRIVER)
    (check,) = (each for each in check_releases([Facts(Plan(o.DRIVER), survey)]) if each.name == "gpus")
    return "; ".join(status.troubles), f"{check.result}: {check.detail}"


def test_a_gpu_whose_device_node_the_host_lacks_works(node, command):
    node.driver(*WATCHFUL, gpus=2)
    command("fake", "fault", "gpu-1", "no-device-node")
    (device,) = node.spec(node.running("job", "gpu-1"))["devices"]
    (gpu_node,) = device["containerEdits"]["deviceNodes"]
    assert (gpu_node["path"], gpu_node["major"], gpu_node["minor"], "hostPath" in gpu_node) == (
        "/dev/nvidia1",
        61,
        1,
        False,
    )
    assert (mode_becomes(node, "Normal").why, condition(node)["status"]) == ("", "False")


@pytest.mark.parametrize(
    ("names", "why"),
    [
        (["no-device-node", "init-failed"], "/dev/nvidia1 is missing"),
        (["no-access"], "NVML may not open"),
        (["unbound"], "the GPU at 0000:1c:00.0 is bound to no driver"),
    ],
    ids=["no node", "no access", "unbound"],
)
def test_a_set_up_fault_is_named_and_is_no_hardware_verdict(node, command, names, why):
    driver = node.driver(*WATCHFUL, gpus=2)
    command("gpu", "cordon", "gpu-1")  # So that each poll opens it anew.
    for name in names:
        command("fake", "fault", "gpu-1", name)
    says(driver, "gpu-1 is Unknown")
    driver.kill()
    driver = node.driver(*WATCHFUL, gpus=2, devices=1)
    says(driver, "gpu-1 is Unknown")
    report = mode_becomes(node, "Partial")
    assert (why in report.why, why in report.gpus[1].reason) == (True, True)
    eventually(lambda: condition(node)["status"] == "False", "the node's condition")
    assert "Unhealthy" not in "".join(process.log for process in node.processes)
    command("fake", "repair")
    eventually(lambda: len(node.offered()) == 2, "the GPU to return")


def test_a_gpu_on_the_bus_that_nvml_does_not_list_is_missed_on_a_new_node(node):
    with_fault(node, 4, "init-failed")
    # A chart's list has the GPUs of other nodes too.
    node.driver("--node-condition=true", "--exclude-gpus=GPU-00000000-0000-0000-0000-000000000000", devices=3)
    missing = "the GPU at 0000:1c:00.0 is on the PCI bus, and NVML does not list it"
    assert missing in mode_becomes(node, "Partial").why
    assert [missing in text for text in told(node)] == [True, True]
    assert "only 3 of 4 GPUs usable" in told(node)[0]
    eventually(lambda: condition(node)["reason"] == "GPUsMissing", "the node's condition")


@pytest.mark.parametrize("how", ["vfio", "address", "uuid"])
def test_one_that_is_excluded_or_bound_to_vfio_is_not_missed_even_if_it_was_known(node, how):
    node.driver(*QUICK).kill()
    gpu = with_fault(node, 4, "vfio" if how == "vfio" else "init-failed")
    node.driver(*WATCHFUL, f"--exclude-gpus={ {'address': gpu.address, 'uuid': gpu.uuid}.get(how, '') }", devices=3)
    eventually(lambda: len(node.report().gpus) == 3, "the GPU to be forgotten")
    assert (node.report().mode, condition(node)["status"]) == ("Normal", "False")


def test_a_node_with_no_gpu_says_so_unless_all_are_passed_through(node):
    def told_of_no_gpus(status):
        eventually(lambda: condition(node).items() >= {"reason": "NoGPUs", "status": status}.items(), "the condition")

    faults.add_fault(node.hardware, uuid := node.plug_in(1).gpus[0].uuid, "unbound")
    node.start("serve", "--fake-gpus=1", *WATCHFUL)
    told_of_no_gpus("True")
    faults.repair(node.hardware, [uuid])
    faults.add_fault(node.hardware, uuid, "vfio")
    told_of_no_gpus("Unknown")


@pytest.mark.parametrize(("settle_seconds", "status"), [(3600, "Unknown"), (0, "True")])
def test_auto_repair_is_not_called_at_once_while_the_nvidia_driver_is_missing(node, tmp_path, settle_seconds, status):
    node.start("serve", f"--driver-root={tmp_path}", "--node-condition=true", f"--settle-seconds={settle_seconds}")
    eventually(lambda: condition(node).get("reason") == "NoGPUs", "the condition")
    assert condition(node)["status"] == status


def test_a_gpu_that_nvml_may_not_open_does_not_hide_the_loss_of_another(node):
    node.driver(*QUICK, gpus=3).kill()
    with_fault(node, 3, "no-access")
    faults.lose(node.hardware, node.hardware.read().gpus[2].uuid)
    node.driver(*QUICK, gpus=3, devices=1)
    assert [gpu.health for gpu in mode_becomes(node, "Partial").gpus] == ["Healthy", "Unknown", "Unhealthy"]


def test_a_known_gpu_that_nvml_no_longer_lists_is_lost(node, command):
    driver = node.driver(*QUICK, gpus=2)
    command("fake", "fault", "gpu-1", "init-failed")
    says(driver, "gpu-1 is Unhealthy: the GPU is missing")


def test_a_gpu_that_awaits_its_fabric_is_withheld_and_nothing_more(node, command):
    with_fault(node, 2, "fabric-down")
    driver = node.driver("--poll-seconds=1", "--evict=true", "--node-condition=true", gpus=2)
    assert (taints(node, "gpu-0"), taints(node, "gpu-1")) == ([], [("starting", "fabric", "NoSchedule")])
    assert (mode_becomes(node, "Normal").why, condition(node)["status"]) == ("", "False")
    with node.preparing(node.allocate("from-before-the-boot", "gpu-1")) as prepare:
        says(driver, "is waiting: gpu-1 has not joined its NVLink fabric yet")
        command("fake", "repair")
        assert prepare.result().error == ""
    eventually(lambda: not taints(node, "gpu-1"), "the GPU, with no settling time")
    assert (node.api.items("events"), "WARNING" in driver.log) == ([], False)


@pytest.mark.parametrize(
    ("model", "version"), [("h100", "535.261.03"), ("h100", "580.65.06"), ("a100-80", "580.65.06")]
)
def test_with_no_fabric_manager_it_fails_in_the_end_unless_that_is_accepted(node, model, version):
    with_fault(node, 2, "fabric-down", model=model)
    node.change_hardware(driver_version=version)
    driver = node.driver(*QUICK, f"--fake-model={model}", "--fabric-seconds=1", gpus=2)
    eventually(lambda: taints(node, "gpu-1") == [("unhealthy", "fabric", "NoSchedule")], "the fault")
    driver.kill()
    node.driver(*QUICK, f"--fake-model={model}", "--fabric-seconds=0", "--require-fabric=No", gpus=2)
    eventually(lambda: not taints(node, "gpu-1"), "the GPU")


def test_an_a100_leaves_service_when_fabric_manager_stops_and_returns_with_it(node, command):
    node.driver(*QUICK, "--fake-model=a100-80", gpus=1)
    command("fake", "fault", "gpu-0", "fabric-down")
    eventually(lambda: taints(node, "gpu-0") == [("starting", "fabric", "NoSchedule")], "CUDA's refusal to show")
    command("fake", "repair")
    eventually(lambda: not taints(node, "gpu-0"), "the GPU")


def test_four_v100s_with_unequal_links_are_healthy_until_one_loses_a_link(node, command):
    driver = node.driver(*QUICK, "--fake-model=v100")
    assert [gpu.health for gpu in mode_becomes(node, "Normal").gpus] == ["Healthy"] * 4
    command("fake", "fault", "gpu-2", "nvlink-down")
    says(driver, "gpu-2 is Degraded: 4 of 5 NVLinks are up")


def test_what_says_nothing_against_a_gpu_leaves_it_healthy(node, command):
    harmless = ("failing-descriptions", "failing-events", "flaky-queries", "no-fabric")
    for gpu, name in zip(node.plug_in(5).gpus, harmless, strict=False):
        faults.add_fault(node.hardware, gpu.uuid, name)
    driver = node.driver(*WATCHFUL, gpus=5)
    # This takes three polls, which the others have then had too.
    command("fake", "fault", "gpu-4", "failing-queries")
    says(driver, "gpu-4 is Unhealthy: NVML's queries fail")
    assert driver.log.count("is Unhealthy") == 1
    told, untold = (node.offered()[name]["attributes"] for name in ("gpu-1", "gpu-0"))
    assert (told.keys() - untold.keys(), untold["productName"]) == ({"addressingMode"}, {"string": "Unknown"})
    node.running("job", "gpu-0")
    command("fake", "repair", "gpu-0")
    eventually(lambda: node.offered()["gpu-0"]["attributes"]["productName"] == told["productName"], "its name")


def test_an_attribute_outlasts_a_scan_in_which_its_query_fails(node, command):
    node.driver(*QUICK, gpus=1)
    before = node.offered()["gpu-0"]["attributes"]
    command("fake", "fault", "gpu-0", "failing-descriptions")
    node.change_hardware(driver_version="590.1.2")
    eventually(lambda: node.offered()["gpu-0"]["attributes"] != before, "the next scan")
    assert node.offered()["gpu-0"]["attributes"] == before | {"driverVersion": {"version": "590.1.2"}}


@pytest.mark.parametrize(("version", "crashes"), [("v1.35.5-eks-1", True), ("v1.35.6", False), ("v1.36.1", True)])
def test_no_counters_are_published_to_a_scheduler_that_they_can_crash(node, version, crashes):
    node.api.git_version = version
    driver = node.driver("--dynamic-mig=true", gpus=1, devices=2 if crashes else 27)
    says(driver, "published")  # The log lags a little, and the warning comes before this.
    assert ("onsumesCounters" in str(node.offered()), "138885" in driver.log) == (not crashes, crashes)


def test_a_gpu_with_no_nvlink_beside_siblings_that_have_them_is_degraded_from_the_start(node):
    with_fault(node, 2, "nvlinks-down")
    node.driver(gpus=2)
    assert [(gpu.health, gpu.reason[:22]) for gpu in mode_becomes(node, "Normal").gpus] == [
        ("Healthy", ""),
        ("Degraded", "0 of 18 NVLinks are up"),
    ]


@pytest.mark.parametrize(
    ("instances", "names", "why"),
    [
        ((), [], "it is in MIG mode and has no instance"),
        ((FakeInstance(1, 19, 0),), [], "its GPU instance 1 has no compute instance"),
        ((FakeInstance(1, 19, 0, [1]),), ["mig-profiles-unreadable"], "NVML does not describe its profiles"),
    ],
    ids=["no instance", "no compute instance", "no profiles"],
)
def test_a_gpu_that_mig_mode_leaves_with_no_device_says_why(node, command, instances, names, why):
    node.hardware.change_gpu(with_fault(node, 2, *names).uuid, lambda _: {"mig_mode": True, "instances": instances})
    node.driver(gpus=2, devices=1)
    status, doctor = told(node)
    assert (why in status, why in doctor, doctor[:5]) == (True, True, "warn:")
    assert why in eventually(lambda: node.report() and command("status", "--local"))


def test_with_dynamic_mig_an_empty_gpu_is_in_trouble_only_where_the_gate_is_off(node):
    node.hardware.change_gpu(with_fault(node, 2).uuid, lambda _: {"mig_mode": True})
    driver = node.driver("--dynamic-mig=true", gpus=2, devices=53)
    assert told(node)[1].startswith("ok:")
    driver.kill()
    node.api.drops = {"sharedCounters", "consumesCounters"}
    node.api.remove("resourceslices", node.api.items("resourceslices")[0])
    node.driver("--dynamic-mig=true", gpus=2, devices=3)
    eventually(lambda: "has no instance" in told(node)[1], "the reason")


def test_a_vgpu_guest_is_offered_whole_and_not_as_instances_that_it_cannot_make(node):
    with_fault(node, 2, "vgpu")
    driver = node.driver("--dynamic-mig=true", gpus=2, devices=29)
    assert sorted(name for name in node.offered() if name.startswith("gpu-1")) == ["gpu-1", "gpu-1-monitor"]
    says(driver, "are vGPUs, and can be partitioned only by the hypervisor")


def test_only_whole_gpus_and_instances_with_graphics_get_dri_nodes(node):
    gpu = with_fault(node, 2, model="rtx-pro-6000")
    faults.partition(node.hardware, gpu.uuid, ["2g.48gb", "2g.48gb+gfx"])
    node.driver("--fake-model=RTX PRO 6000", gpus=2, devices=3)
    specs = {name: json.dumps(node.spec(node.running(name, name))) for name in node.offered()}
    assert [name for name, spec in specs.items() if "/dev/dri/renderD" in spec] == [
        "gpu-0",
        "gpu-1-mig-2g48gb-gfx-35-6",
    ]


@pytest.mark.parametrize("shares", ["disabled", "memory", "3"])
def test_a_gb10_has_the_hosts_memory_or_no_figure_and_never_zero(node, shares):
    flags = ("--fake-model=gb10", f"--consumable-shares={shares}")
    node.driver(*flags, gpus=1)
    assert node.offered()["gpu-0"]["capacity"]["memory"]["value"] == "122572Mi"
    (node.hardware.root / "proc/meminfo").write_text("")
    (node.hardware.root / "usr/lib64").touch()
    eventually(lambda: "memory" not in node.offered()["gpu-0"].get("capacity", {}), "the figure to go")
    assert node.offered()["gpu-0"].get("allowMultipleAllocations", False) == (shares == "3")
    node.running("job", "gpu-0")
