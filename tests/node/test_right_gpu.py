"""A pod gets a GPU that it may have and can use, or its owner is told."""

import shutil

import pytest

from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.claims.records import Record
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.prepare.reservations import Capacity
from draplugin.errors import DeviceHeld
from draplugin.gpu.fake import faults
from draplugin.gpu.model import ComputeMode
from tests.fast.helpers import QUICK
from tests.node.test_resets import row
from tests.waiting import eventually


@pytest.mark.parametrize("is_on_the_bus", [True, False])
def test_an_excluded_index_stays_with_its_card_when_another_is_lost(node, command, is_on_the_bus):
    gpus, flags = node.plug_in(4).gpus, ("--fake-gpus=4", "--exclude-gpus=2", *QUICK)
    driver = node.start("serve", *flags)
    eventually(lambda: list(node.offered()) == ["gpu-0", "gpu-1", "gpu-3"], "the GPUs")
    faults.add_fault(node.hardware, gpus[1].uuid, "init-failed")
    if not is_on_the_bus:
        (node.hardware.root / "sys/bus/pci/devices" / gpus[1].address).unlink()
    for _ in range(2):
        eventually(lambda: node.offered() and "gpu-1" not in node.offered(), "the lost GPU to leave")
        assert list(node.offered()) == ["gpu-0", "gpu-3"]
        driver.kill()
        node.api.remove("resourceslices", node.api.items("resourceslices")[0])
        driver = node.start("serve", *flags)
    eventually(node.offered)
    assert "gpu-2" in node.prepare(node.allocate("job", "gpu-2")).error
    assert command("gpu", "cordon", "3") == "cordon gpu-3: done\n"


def test_an_exclusive_gpu_is_opened_up_for_a_claim_and_a_prohibited_one_is_not_offered(node):
    first, second = (gpu.uuid for gpu in node.plug_in(2).gpus)
    node.hardware.set_compute_mode(first, ComputeMode.EXCLUSIVE_PROCESS)
    node.hardware.set_compute_mode(second, ComputeMode.PROHIBITED)
    found = node.hardware.compute_modes()
    node.driver(*QUICK, gpus=2, devices=1)
    eventually(lambda: node.report() and "PROHIBITED" in row(node).reason, "the reason")
    assert "PROHIBITED" in node.prepare(node.allocate("late", "gpu-1")).error
    for name in ("job", "next"):
        claim = node.running(name, "gpu-0")
        assert first not in node.hardware.compute_modes()
        node.unprepare(claim)
        eventually(lambda: node.hardware.compute_modes() == found, "the mode to be put back")
    node.hardware.set_compute_mode(second, ComputeMode.DEFAULT)
    eventually(lambda: "gpu-1" in node.offered(), "the other GPU")


def test_a_force_deleted_pods_share_stays_booked_while_its_container_runs(tmp_path):
    (tmp_path / "pods/pod").mkdir(parents=True)
    (process := tmp_path / "7").joinpath("ns").mkdir(parents=True)
    (process / "ns/mnt").symlink_to("mnt:[1]")
    (process / "mountinfo").write_text("/pods/pod/containers/main")
    orphans = OrphanContainers(tmp_path, tmp_path)
    orphans.note(Record(Claim("old"), (AllocatedDevice("gpu", "gpu-0", share="1", memory=60),), "", 1), ["pod"])

    orphans.check_beside("gpu-0", Capacity(memory=60, shares=0), is_booked=lambda _: False)
    orphans.check_beside("gpu-0", Capacity(memory=0, shares=0), is_booked=lambda _: True)
    with pytest.raises(DeviceHeld, match="too much of gpu-0"):
        orphans.check_beside("gpu-0", Capacity(memory=59, shares=0), is_booked=lambda _: False)
    with pytest.raises(DeviceHeld):
        orphans.check(Claim("whole"), ["gpu-0"])
    shutil.rmtree(process)
    orphans.check_beside("gpu-0", Capacity(memory=0, shares=0), is_booked=lambda _: False)
