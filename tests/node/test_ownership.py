"""A GPU is never given twice or changed under its holder, whatever happens to the node's files and hardware."""

import dataclasses
import os
import shutil

import pytest

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.claims.records import Record
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import powered_on
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir
from tests.fast.helpers import QUICK, free_port, list_as_prepared, probe, says
from tests.node.test_sharing import DYNAMIC, LARGE, PER_GPU, SMALL, allocated, mig, nodes
from tests.waiting import eventually


def has_spec(node, claim):
    return any(node.paths.cdi_dir.glob(f"*{claim.uid}.json"))


@pytest.mark.parametrize("with_driver", [True, False])
def test_removing_our_files_under_running_pods_costs_them_nothing(node, with_driver):
    driver = node.driver(*DYNAMIC, gpus=2, devices=2 * PER_GPU)
    node.shim()
    instance, whole = node.running("instance", SMALL), node.running("whole", "gpu-1")
    list_as_prepared(node.paths, {instance: [SMALL], whole: ["gpu-1"]})
    specs = node.spec(instance), node.spec(whole)
    if not with_driver:
        driver.kill()
    for file in list(node.paths.claims.iterdir()):
        file.unlink()
    eventually(lambda: len(node.held()) == 2, "the holds to be made again")
    if not with_driver:
        node.driver(*DYNAMIC, gpus=2, devices=2 * PER_GPU)
    assert ((node.spec(instance), node.spec(whole)), mig(node)) == (specs, (True, [(19, 0, 1)]))
    with node.kubelet.connect() as plugin:
        rival = node.allocate("rival", "gpu-1")
        # A new driver first has to read the GPUs' health.
        eventually(lambda: "still held by claim default/whole" in plugin.prepare([rival], 1)[rival.uid].error)
        # The kubelet still lists it, as it does until the unprepare has been answered.
        plugin.unprepare([instance])
    eventually(lambda: mig(node) == (False, []) and not node.files_of(instance), "the unprepare to count")


def test_a_lost_gpus_spec_goes_once_its_neighbour_has_its_minor(node):
    driver = node.driver(*QUICK, gpus=3)
    lost, neighbour = node.running("lost", "gpu-1"), node.running("neighbour", "gpu-2")
    first, second, last = node.hardware.read().gpus
    failed = dataclasses.replace(second, minor=2, faults=["init-failed"])
    node.change_hardware(gpus=(first, failed, dataclasses.replace(last, minor=1)))
    says(driver, f"claim {lost} has lost its device")
    eventually(lambda: nodes(node, neighbour) == ["/dev/nvidia1"], "the neighbour's new node")
    assert not has_spec(node, lost)


def test_a_spec_goes_before_its_mig_instances_id_is_given_to_another_claim_after_a_reset(node):
    node.driver(*DYNAMIC, gpus=1, devices=PER_GPU)
    old = node.running("old", SMALL)
    its_nodes = nodes(node, old)
    node.hardware.change(lambda state: dataclasses.replace(state, gpus=tuple(map(powered_on, state.gpus))))
    assert (nodes(node, node.running("new", LARGE)), has_spec(node, old)) == (its_nodes, False)
    assert node.prepare(old).error == ""
    assert nodes(node, old) != its_nodes


def test_a_spec_goes_once_an_admin_has_partitioned_its_gpu_anew(node):
    uuid = node.plug_in(1).gpus[0].uuid
    faults.partition(node.hardware, uuid, ["1g.10gb"])
    node.driver(*QUICK, gpus=1)
    claim = node.running("old", SMALL)
    faults.partition(node.hardware, uuid, ["7g.80gb"])
    eventually(lambda: not has_spec(node, claim), "the spec to go")


def test_a_prepare_that_is_unprepared_on_its_way_sets_no_time_slice_on_anothers_gpu(node):
    node.driver(gpus=2)
    # The claim's first GPU keeps it waiting, while its second is unprepared and taken.
    (gate := node.hardware.directory / f"timeslice.{node.hardware.read().gpus[0].uuid}").parent.mkdir(exist_ok=True)
    os.mkfifo(gate)
    slow = allocated(node, "slow", "gpu-0", "Long")
    node.edit_claim(slow, lambda devices: devices["results"].append(devices["results"][0] | {"device": "gpu-1"}))
    with node.preparing(slow) as prepare:
        eventually(lambda: list(node.paths.changes.glob("*.json")), "the first time slice to be under way")
        node.unprepare(slow)
        node.running("plain", "gpu-1")
        with open(gate) as fifo:
            gate.unlink()
            fifo.read()
        assert "was released" in prepare.result().error
    assert node.hardware.read().gpus[1].uuid not in node.hardware.time_slices()


def test_a_gpu_that_another_install_has_given_away_is_neither_offered_nor_prepared(node):
    uuid = node.plug_in(2).gpus[1].uuid
    theirs = dataclasses.replace(node.paths, driver_name="gpu.other.example")
    theirs.create()
    ChecksummedFile(SafeDir(theirs.state), "names.json").update(gpus={"gpu-7": uuid})
    claim, checkpoint = Claim("theirs", "default", "theirs"), Checkpoint(theirs)
    checkpoint.hold(claim.uid)
    checkpoint.records.write(Record(claim, (AllocatedDevice("gpu", "gpu-7-mig-1g10gb-19-0"),), "", 1))
    list_as_prepared(node.paths, {claim: (theirs.driver_name, [])})
    node.driver(gpus=2, devices=1)
    ours = node.allocate("ours", "gpu-1")
    with node.kubelet.connect() as plugin:
        refusal = plugin.prepare([ours], 2)[ours.uid].error
        assert "gpu-1 is still held by claim default/theirs (theirs) of the driver gpu.other.example" in refusal
        list_as_prepared(node.paths, {})
        assert plugin.prepare([ours])[ours.uid].error == ""
    eventually(lambda: len(node.offered()) == 2, "the GPU")


def test_a_shared_gpu_is_withheld_once_shares_are_off_until_its_last_share_ends(node):
    driver = node.driver("--consumable-shares=2", gpus=2)
    share = allocated(node, "share", "gpu-1", shareID="a")
    assert node.prepare(share).error == ""
    driver.kill()
    node.driver(gpus=2, devices=1)
    assert list(node.offered()) == ["gpu-0"]
    node.unprepare(share)
    eventually(lambda: len(node.offered()) == 2, "the GPU")


def test_two_requests_on_one_gpu_are_each_told_their_own_booking(node):
    driver = node.driver("--consumable-shares=unlimited", gpus=1)
    claim = allocated(node, "two", "gpu-0", shareID="a", consumedCapacity={"memory": "40Gi"})
    small = {"request": "small", "shareID": "b", "consumedCapacity": {"memory": "1Gi"}}
    node.edit_claim(claim, lambda devices: devices["results"].append(devices["results"][0] | small))
    ids = {device.requests: device.cdi_ids[0].partition("=")[2] for device in node.prepare(claim).devices}
    told = {device["name"]: device["containerEdits"]["env"] for device in node.spec(claim)["devices"]}
    assert [told[ids[request,]][-1] for request in ("gpu", "small")] == [
        f"DRAPLUGIN_MEMORY_BYTES={size << 30}" for size in (40, 1)
    ]
    driver.kill()
    assert [(each.device, each.memory >> 30) for each in Checkpoint(node.paths).specs.allocated_devices(claim.uid)] == [
        ("gpu-0", 40),
        ("gpu-0", 1),
    ]


def test_an_adopted_admin_claim_blocks_nobody(node):
    monitor = allocated(node, "monitor", "gpu-0", adminAccess=True)
    list_as_prepared(node.paths, {monitor: ["gpu-0"]})
    node.driver(gpus=1)
    node.running("job", "gpu-0")


def test_undo_passes_over_a_hold_that_another_vendors_plugin_has_unprepared(node, command):
    driver = node.driver(*DYNAMIC, gpus=1, devices=PER_GPU)
    claim = node.running("job", SMALL)
    driver.kill()
    list_as_prepared(node.paths, {claim: [SMALL]})
    assert "for a pod that still runs" in command("undo", f"--cdi-dir={node.paths.cdi_dir}", exit_code=1)
    list_as_prepared(node.paths, {})
    assert "Nothing that draplugin changed is left" in command("undo", f"--cdi-dir={node.paths.cdi_dir}")
    assert mig(node) == (False, [])


def test_a_process_whose_claims_directory_was_removed_asks_for_a_restart(node):
    node.driver(f"--probe-port={(port := free_port())}", gpus=1)
    shutil.rmtree(node.paths.claims)
    assert probe(port, "/healthz") == probe(port, "/readyz") == (503, f"{node.paths.claims} was removed")
