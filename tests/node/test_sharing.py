"""MIG, time slices and shares through a real driver process, and what is left on the hardware afterwards."""

import fcntl
import shutil
import subprocess

import pytest

from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeInstance
from tests.fast.driver.test_config import gpu_config
from tests.fast.helpers import QUICK, says, taints
from tests.waiting import eventually

DYNAMIC = ("--dynamic-mig=true", *QUICK)
# An H100 whole, and in each profile and placement, and for monitoring.
PER_GPU = 27
SMALL, LARGE = "gpu-0-mig-1g10gb-19-0", "gpu-0-mig-3g40gb-9-4"


def mig(node, index=0):
    gpu = node.hardware.read().gpus[index]
    return gpu.mig_mode, sorted((each.profile, each.start, *each.computes) for each in gpu.instances)


def nodes(node, claim):
    return [each["path"] for device in node.spec(claim)["devices"] for each in device["containerEdits"]["deviceNodes"]]


def allocated(node, name, device, interval=None, **result):
    claim = node.allocate(name, device)
    config = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": gpu_config(interval)}}]
    node.edit_claim(claim, lambda devices: (devices["results"][0].update(result), devices.update(config=config)))
    return claim


def test_an_admins_instances_are_published_as_they_change_and_each_has_its_own_health(node, command):
    node.driver(*QUICK, gpus=2)
    command("fake", "mig", "gpu-1", "1g.10gb+me", "3g.40gb")
    large, media = "gpu-1-mig-3g40gb-9-0", "gpu-1-mig-1g10gb-me-20-4"
    eventually(lambda: set(node.offered()) == {"gpu-0", large, media}, "the instances")
    device, parent = node.offered()[large], node.hardware.read().gpus[1]
    assert [device["attributes"][key]["string"] for key in ("type", "profile", "parentUUID")] == [
        "mig",
        "3g.40gb",
        parent.uuid,
    ]
    assert device["attributes"]["uuid"]["string"].startswith("MIG-")
    assert {key: entry["value"] for key, entry in device["capacity"].items()} == {
        "memory": "40448Mi",
        "multiprocessors": "60",
        "copyEngines": "3",
        "decoders": "3",
        "encoders": "0",
        "jpegEngines": "3",
        "ofaEngines": "0",
        **{f"memorySlice{n}": "1" for n in range(4)},
    }
    claim = node.running("job", large)
    assert nodes(node, claim) == ["/dev/nvidia1", "/dev/nvidia-caps/nvidia-cap147", "/dev/nvidia-caps/nvidia-cap148"]

    command("fake", "xid", "gpu-1", "119", "--instance=1")
    eventually(lambda: taints(node, large), "the instance's taint")
    assert taints(node, media) == []
    with node.kubelet.connect() as plugin:
        expected = {"gpu-0": True, "gpu-1": True, large: False}
        assert next(gpus for gpus in plugin.health() if {gpu.device: gpu.healthy for gpu in gpus} == expected)
    command("fake", "xid", "gpu-1", "95")
    eventually(lambda: taints(node, media), "the GPU's fault to reach all its instances")
    node.unprepare(claim)
    assert mig(node, 1) == (True, [(9, 0, 3), (20, 4, 1)])

    node.hardware.change_gpu(parent.uuid, lambda _: {"instances": [FakeInstance(3, 9, 0, [1, 2])]})
    split = {"gpu-0", "gpu-1-mig-1c3g40gb-9-0-0", "gpu-1-mig-2c3g40gb-9-0-1"}
    eventually(lambda: set(node.offered()) == split, "the compute instances")


def test_an_instance_is_made_on_prepare_redone_after_a_reboot_and_destroyed_after_unprepare(node):
    (boot := node.home / "boot").write_text("first")
    flags = (*DYNAMIC, f"--boot-id-file={boot}")
    driver = node.driver(*flags, gpus=2, devices=2 * PER_GPU)
    before = node.api.items("resourceslices")
    small, large = node.running("small", SMALL), node.running("large", LARGE)
    sliced = allocated(node, "sliced", "gpu-1", "Long")
    assert node.prepare(sliced).error == ""
    hardware = (mig(node), list(node.hardware.time_slices().values()))
    assert hardware == ((True, [(9, 4, 3), (19, 0, 1)]), [3])
    assert nodes(node, large) == ["/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap21", "/dev/nvidia-caps/nvidia-cap22"]
    for device in ("gpu-0", "gpu-0-mig-2g20gb-14-0"):
        rival = node.allocate("rival", device)
        assert (
            f"{device} overlaps {SMALL}, which is still held by claim default/small"
            in node.prepare(rival, seconds=1).error
        )
        node.unprepare(rival)
    peeker = node.allocate("peeker", "gpu-0-monitor")
    assert "is only for monitoring: set adminAccess" in node.prepare(peeker).error
    for device in ("gpu-0", "gpu-0-mig-7g80gb-0-0", "gpu-1-monitor"):
        monitor = allocated(node, "monitor", device, "Short", adminAccess=True)
        assert node.prepare(monitor).error == ""
        assert nodes(node, monitor)[1:] == ["/dev/nvidia-caps/nvidia-cap2"]
        node.unprepare(monitor)
    assert (mig(node), list(node.hardware.time_slices().values())) == hardware

    driver.kill()
    boot.write_text("second")
    shutil.rmtree(node.paths.cdi_dir)
    node.driver(*flags, gpus=2, devices=2 * PER_GPU)
    assert (mig(node), node.hardware.time_slices()) == ((False, []), {})
    assert {outcome.error for outcome in node.kubelet.prepare(small, large, sliced).values()} == {""}
    assert (mig(node), list(node.hardware.time_slices().values())) == hardware

    node.unprepare(small)
    eventually(lambda: mig(node) == (True, [(9, 4, 3)]), "the first instance to go")
    node.kubelet.unprepare(large, sliced)
    node.running("whole", "gpu-0")
    assert mig(node) == (False, [])
    eventually(lambda: not list(node.paths.changes.iterdir()), "everything to be undone")
    assert node.hardware.time_slices() == {}
    assert node.api.items("resourceslices") == before


def test_a_failure_or_a_crash_between_the_two_instances_is_rolled_back(node):
    driver = node.driver(*DYNAMIC, gpus=1, devices=PER_GPU)
    claim, uuid = node.allocate("job", SMALL), node.hardware.read().gpus[0].uuid
    faults.add_fault(node.hardware, uuid, "mig-fails-halfway")
    assert f"cannot create {SMALL}: NVML answered 'Unknown Error'" in node.prepare(claim).error
    eventually(lambda: mig(node) == (False, []), "the roll-back")
    assert node.leftovers(claim) == []

    node.hardware.change_gpu(uuid, lambda _: {"faults": ["mig-hangs-halfway"]})
    with node.preparing(claim):
        eventually(lambda: mig(node) == (True, [(19, 0)]), "the GPU instance")
        driver.kill()
    node.driver(*DYNAMIC, gpus=1, devices=PER_GPU)
    eventually(lambda: not mig(node)[1], "the roll-back")
    faults.repair(node.hardware, [uuid])
    assert node.prepare(claim).error == ""
    assert mig(node) == (True, [(19, 0, 1)])


def test_what_the_shim_unprepared_is_undone_by_a_driver_or_the_command_and_the_admins_is_left(node, command):
    uuid = node.plug_in(1).gpus[0].uuid
    faults.partition(node.hardware, uuid, ["1g.10gb+me"])
    driver = node.start("serve", "--fake-gpus=1", *DYNAMIC)
    node.shim()
    eventually(lambda: {LARGE, "gpu-0-mig-1g10gb-me-20-0"} <= node.offered().keys(), "both slices")
    assert [name for name in node.offered() if name.endswith("-0") or "-me-" in name] == ["gpu-0-mig-1g10gb-me-20-0"]
    first, second = node.running("first", LARGE), node.running("second", "gpu-0-mig-1g10gb-19-1")
    assert "a driver is running on this node" in command("undo", exit_code=1)
    driver.kill()
    node.unprepare(first)
    faults.add_fault(node.hardware, uuid, "mig-in-use")
    driver = node.start("serve", "--fake-gpus=1")
    says(driver, f"cannot destroy {LARGE}: another process is using it")
    faults.repair(node.hardware, [uuid])
    eventually(lambda: mig(node) == (True, [(19, 1, 1), (20, 0, 1)]), "the returning driver to clean up")
    driver.kill()
    assert "for a pod that still runs" in command("undo", exit_code=1)
    node.unprepare(second)
    assert "Nothing that draplugin changed is left" in command("undo")
    assert mig(node) == (True, [(20, 0, 1)])


def test_what_overlaps_a_shared_device_is_not_offered_until_its_last_share_ends(node):
    node.driver(*DYNAMIC, "--consumable-shares=2", gpus=2, devices=2 * PER_GPU)
    whole, instance = (allocated(node, name, name, shareID="a") for name in ("gpu-1", SMALL))
    for claim in (whole, instance):
        assert node.prepare(claim).error == ""
    eventually(lambda: {"gpu-0", "gpu-0-mig-3g40gb-9-0", "gpu-1-mig-3g40gb-9-4"}.isdisjoint(node.offered()))
    assert {SMALL, LARGE, "gpu-1", "gpu-1-monitor"} <= node.offered().keys()
    for claim in (whole, instance):
        node.unprepare(claim)
    eventually(lambda: len(node.offered()) == 2 * PER_GPU, "every device")


def test_shares_of_a_gpu_have_one_time_slice_which_lasts_until_the_last_of_them(node):
    driver = node.driver("--consumable-shares=4", gpus=1)
    first, second = (
        allocated(node, name, "gpu-0", "Short", shareID=name, consumedCapacity={"memory": "30Gi", "shares": "1"})
        for name in ("first", "second")
    )
    assert node.prepare(first).devices[0].share == "first"
    driver.kill()
    (node.paths.claims / f"{first.uid}.json").write_text("damaged")
    node.driver("--consumable-shares=4", gpus=1)
    assert node.prepare(second).error == ""
    for other, cause in [({"shareID": "x"}, "which has another time slice"), ({}, "is still held by claim")]:
        claim = allocated(node, "other", "gpu-0", **other)
        assert cause in node.prepare(claim, seconds=1).error
        node.unprepare(claim)
    for booked, fits in [
        ({"memory": "20Gi"}, False),
        ({"shares": "3"}, False),
        ({"memory": "19Gi", "shares": "2"}, True),
    ] * 2:
        claim = allocated(node, "third", "gpu-0", "Short", shareID="third", consumedCapacity=booked)
        assert node.prepare(claim, seconds=1).error[:11] == ("" if fits else "too much of")
        node.unprepare(claim)
    node.unprepare(second)
    eventually(lambda: not node.files_of(second), "the record to go")
    assert list(node.hardware.time_slices().values()) == [1]
    node.unprepare(first)
    node.running("plain", "gpu-0")
    assert node.hardware.time_slices() == {}


def test_with_no_taints_a_failed_instance_leaves_with_what_overlaps_it(node, command):
    node.api.drops = {"taints"}
    node.driver(*DYNAMIC, gpus=1, devices=PER_GPU)
    node.running("job", LARGE)
    eventually(
        lambda: command("fake", "xid", "gpu-0", "119", "--instance=1") or LARGE not in node.offered(), "it to go"
    )
    assert [name for name in node.offered() if name[-1] in "456" or "7g" in name or name == "gpu-0"] == []
    assert SMALL in node.offered()


def test_a_gpu_that_cannot_leave_mig_mode_is_not_offered_whole_until_it_has(node):
    driver = node.driver(*DYNAMIC, gpus=1, devices=PER_GPU)
    claim = node.running("job", SMALL)
    with open(node.hardware.open_device(node.hardware.read().gpus[0])) as monitor:
        fcntl.flock(monitor, fcntl.LOCK_SH)
        node.unprepare(claim)
        says(driver, "out of MIG mode: another process is using it")
        eventually(lambda: "gpu-0" not in node.offered() and SMALL in node.offered(), "the whole GPU to leave")
    eventually(lambda: "gpu-0" in node.offered(), "it to return")
    assert mig(node) == (False, [])


def test_with_dynamic_mig_no_worker_needs_a_python_of_its_own(node):
    driver = node.driver(*DYNAMIC, gpus=2, devices=2 * PER_GPU)

    def children():
        command = ["pgrep", "--list-full", "--parent", str(driver.popen.pid)]
        return [
            line.split()[-1] for line in subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        ]

    eventually(lambda: "--fork-server" in children(), "the fork server")
    # Switching the mode replaces the listener, which must hand on what it has heard of the other GPU.
    faults.raise_xid(node.hardware, node.hardware.read().gpus[1].uuid, 119)
    node.running("job", SMALL)
    eventually(lambda: children() == ["--fork-server"], "every worker to be the fork server's")
    eventually(lambda: taints(node, "gpu-1") == [("unhealthy", "xid-119", "NoSchedule")], "the taint")


def test_a_newer_server_gets_the_counters_in_slices_of_their_own(node):
    node.api.wants_counters_apart = True
    node.driver(*DYNAMIC, gpus=2, devices=2 * PER_GPU)
    eventually(lambda: len(node.api.items("resourceslices")) == 3, "the whole pool")
    _monitors, *specs = [each["spec"] for each in node.api.items("resourceslices")]
    assert [("devices" in spec, "sharedCounters" in spec) for spec in specs] == [(True, False), (False, True)]
    assert {(spec["pool"]["generation"], spec["pool"]["resourceSliceCount"]) for spec in specs} == {(1, 3)}
    (counters, _), devices = specs[1]["sharedCounters"], node.offered()
    assert devices["gpu-0"]["consumesCounters"] == [
        {"counterSet": "gpu-0-counter-set", "counters": counters["counters"]}
    ]
    taken = devices[LARGE]["consumesCounters"][0]["counters"]
    assert [name for name in taken if "slice" in name] == [f"memory-slice-{n}" for n in range(4, 8)]
    assert (taken["copy-engines"], counters["counters"]["copy-engines"]) == ({"value": "3"}, {"value": "8"})
    node.change_hardware(driver_version="590.01.02")
    node.running("to-notice", "gpu-1")
    eventually(
        lambda: {each["spec"]["pool"]["generation"] for each in node.api.items("resourceslices")} == {2}, "a new pool"
    )


@pytest.mark.parametrize(
    ("model", "drops", "reports"),
    [
        (
            "h100",
            {"sharedCounters", "allowMultipleAllocations"},
            ["gate DRAPartitionableDevices", "gate DRAConsumableCapacity"],
        ),
        ("a100-40", set(), ["need 'nvidia-smi -mig 1' and a reset first"]),
    ],
)
def test_what_the_gpu_or_the_server_lacks_is_reported_once_and_the_rest_goes_on(node, model, drops, reports):
    node.api.drops = drops
    driver = node.driver(*DYNAMIC, "--consumable-shares=Memory", f"--fake-model={model}", gpus=2, devices=4)
    node.api.remove("resourceslices", node.api.items("resourceslices")[0])
    says(driver, "published", times=2)
    node.running("job", "gpu-0")
    for report in reports:
        says(driver, report)
    assert [driver.log.count(report) for report in reports] == [1] * len(reports)
