"""The files that outlive a process, and an upgrade."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest

from draplugin.claims import records
from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.cluster.api import ApiError
from draplugin.driver.devices import DeviceNames
from draplugin.driver.reports import read_report
from draplugin.gpu.changes import ChangeLog, Changes, OurInstance
from draplugin.health.overrides import OverrideStore
from draplugin.health.store import HistoryStore
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.storage.checksummed import Damaged, verify_checksum, with_checksum
from draplugin.storage.journal import Journal
from draplugin.storage.safe_dir import SafeDir
from tests.fast.machine import Machine

RELEASED = Path(__file__).parents[1] / "checkpoints"


@pytest.fixture
def machine():
    machine = Machine()
    machine.allocations = {"a": {"gpu-0"}, "rival": {"gpu-0"}}
    assert machine.prepare("a") is None
    yield machine
    machine.close()


def set_kubelet_checkpoint(machine, *uids, devices=None):
    state = {"gpu.nvidia.com": {"Devices": devices}}
    claims = [{"ClaimUID": uid, "ClaimName": uid, "Namespace": "default", "DriverState": state} for uid in uids]
    data = {"kind": "DRACheckpoint", "apiVersion": "checkpoint.dra.kubelet.k8s.io/v1", "ClaimInfoStateList": claims}
    machine.paths.kubelet_checkpoint.write_text(json.dumps({"Data": json.dumps(data)}))


def test_what_format_1_stored_is_read():
    record = records.decode((RELEASED / "format-1/record.json").read_bytes())
    assert record.claim == Claim("6b320640-015c-4100-8d23-08453c03e1b6", "default", "training")
    assert record.allocated_devices == (
        AllocatedDevice("gpu", "gpu-0"),
        AllocatedDevice("watch/all", "gpu-1", admin_access=True),
    )
    assert DeviceNames(SafeDir(RELEASED / "format-1"))._names == {"gpu-0": "GPU-c508899d-ad2e-53e7-92e0-2fac4e6e6368"}


def test_what_format_1_stored_of_sharing_health_and_history_is_read():
    folder, uuid = SafeDir(RELEASED / "format-1"), "GPU-c01cb63e-08dc-5449-9526-f58e047ba2bb"
    (allocated,) = records.decode(folder.read("shared-record.json")).allocated_devices
    assert allocated == AllocatedDevice("gpu", "gpu-1", share="2f6c1b1e-7d0c-4f43-9a55-0d3c8f1f5a10", time_slice=3)
    assert ChangeLog(folder, "first").read("changes") == Changes(
        True, (OurInstance("gpu-2-mig-1g10gb-19-0", 19, 0, (1, 0)),)
    )
    history = HistoryStore(folder).load()[0][uuid]
    assert (history.boot_id, history.fault.code, history.out_for.health) == ("first", "xid-48", "Unhealthy")
    assert OverrideStore(folder).read().cordons == {uuid: "fan noise"}
    assert (read_report(folder).mode, read_report(folder).gpus[0].cordon) == ("Partial", "fan noise")
    assert [entry["claim"] for entry in Journal(folder).entries() if "claim" in entry] == [
        "default/shared",
        "default/mig",
    ]


def test_the_kubelets_own_file_is_read(machine):
    shutil.copy(RELEASED / "kubelet-1.34.3.json", machine.paths.kubelet_checkpoint)
    (entry,) = read_kubelet_checkpoint(machine.paths).values()
    assert (entry.claim.name, entry.allocated_devices) == ("one-gpu-gpu-w2swv", (AllocatedDevice("gpu", "gpu-0"),))
    assert read_kubelet_checkpoint(dataclasses.replace(machine.paths, driver_name="other.example")) == {}


def test_every_cut_and_every_flipped_bit_is_detected_or_harmless(machine):
    whole = (machine.paths.claims / "a.json").read_bytes()
    flips = (
        whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :] for at in range(len(whole)) for bit in range(8)
    )
    for damaged in (*(whole[:length] for length in range(len(whole))), *flips):
        try:
            assert records.decode(damaged) == records.decode(whole)
        except Damaged:
            continue


def test_what_a_newer_version_added_survives_a_rewrite(machine):
    file = machine.paths.claims / "a.json"
    body, _ = verify_checksum(file.read_bytes())
    body |= {"colour": "green"}
    body["devices"][0]["size"] = 3
    file.write_bytes(with_checksum(body, 2))
    machine.reboot()
    assert machine.prepare("a") is None
    machine.reconciler.restore_held(machine.driver.scanner.fresh(None))
    assert verify_checksum(file.read_bytes()) == (body | {"bootID": "1"}, 2)


def test_a_damaged_record_is_set_aside_still_holds_its_gpu_and_is_rebuilt(machine):
    (machine.paths.claims / "a.json").write_bytes(b"")
    machine.start_driver()
    assert "a.damaged" in machine.files()
    assert "gpu-0 is still held by claim a" in machine.prepare("rival")
    assert machine.prepare("a") is None
    assert machine.shim.records.read("a").claim == Claim("a", "default", "a")


@pytest.mark.parametrize("lost", ["a.hold", "a.*"])
def test_a_claim_that_the_kubelet_has_prepared_keeps_its_gpu_though_our_files_are_lost(machine, lost):
    set_kubelet_checkpoint(machine, "a", devices=[{"DeviceName": "gpu-0", "RequestNames": ["gpu"]}])
    for file in list(machine.paths.claims.glob(lost)):
        file.unlink()
    machine.start_driver()
    assert "gpu-0 is still held by claim default/a" in machine.prepare("rival")
    assert machine.granted() == {"a": {"gpu-0"}}


def test_a_reallocated_claim_whose_prepare_fails_does_not_keep_its_old_gpu(machine):
    machine.shim.unprepare("a")
    machine.allocations["a"] = {"gpu-9"}
    assert "no device 'gpu-9'" in machine.prepare("a")
    assert machine.prepare("rival") is None


def test_the_reconciler_puts_back_a_lost_spec_and_record(machine):
    before = machine.files(), machine.granted()
    (machine.paths.claims / "a.json").unlink()
    shutil.rmtree(machine.paths.cdi_dir)
    machine.reconciler.restore_held(machine.driver.scanner.fresh(None))
    assert (machine.files(), machine.granted()) == before


@pytest.mark.parametrize("kubelet", ["owes", "owes nothing", "unreadable"])
@pytest.mark.parametrize("api", ["same", "different", "gone", "down"])
def test_the_reconciler_frees_a_claim_only_when_kubelet_and_api_agree(machine, kubelet, api):
    if kubelet != "unreadable":
        set_kubelet_checkpoint(machine, *(["a"] if kubelet == "owes" else []))

    def down(claim, seconds):
        raise ApiError("down")

    machine.allocations = {"same": {"a": {"gpu-0"}}, "different": {"a": {"gpu-1"}}}.get(api, {})
    if api == "down":
        machine._read = down
        machine.start_driver()
    machine.reconciler.free_abandoned({"a"})
    assert machine.shim.holds.has("a") != (kubelet == "owes nothing" and api in ("different", "gone"))


def test_no_link_is_followed_to_delete_or_to_write(machine):
    (elsewhere := machine.home / "elsewhere").mkdir()
    for name in ("a.hold", "a.json", "victim"):
        (elsewhere / name).write_text("precious")
    for name in ("rival.json", "rival.json.new"):
        (machine.paths.claims / name).symlink_to(elsewhere / "victim")
    machine.shim.unprepare("a")
    assert machine.prepare("rival") is None

    shutil.rmtree(machine.paths.claims)
    machine.paths.claims.symlink_to(elsewhere)
    machine.shim.unprepare("a")
    machine.driver.reservations.forget("a")
    assert {file.name: file.read_text() for file in elsewhere.iterdir()} == dict.fromkeys(
        ("a.hold", "a.json", "victim"), "precious"
    )


def test_a_fifo_in_a_records_place_hangs_nothing(machine):
    (record := machine.paths.claims / "a.json").unlink()
    os.mkfifo(record)
    machine.start_driver()
    assert "still held" in machine.prepare("rival")
