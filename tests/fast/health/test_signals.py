"""Wear, mixes of faults, new grades and suspicions, with time as a number."""

import itertools
from dataclasses import replace
from functools import partial

import pynvml
import pytest

from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware, new_machine
from draplugin.gpu.model import Failure
from draplugin.gpu.worker.fake_nvml.nvml import FakeNvml
from draplugin.gpu.worker.wear import Wear, per_minute
from draplugin.health.history import HEALTHY, History, after_program_error, after_regrading, after_test, gpus_of
from draplugin.health.store import HistoryStore
from draplugin.health.xids import Grade, XidPolicy
from draplugin.storage.safe_dir import SafeDir
from tests.fast.health.test_verdicts import SETTLE, Gpu, reset


@pytest.mark.parametrize(
    ("reading", "code"),
    [
        ({"pcie_lanes": 8}, "pcie-lanes"),
        ({"pcie_lanes": None}, ""),
        ({"pcie_lanes": 16, "pcie_generation": 5, "pcie_replays_a_minute": 31}, ""),
        ({"pcie_lanes": 16, "pcie_generation": 5, "pcie_replays_a_minute": 32}, "pcie-replays"),
        ({"corrected_errors_a_minute": 1000}, ""),
        ({"corrected_errors_a_minute": 1001}, "ecc-storm"),
        ({"banks_short_of_rows": 1}, "spare-rows"),
        ({"remapped_rows": 512}, "spare-rows"),
        ({"is_past_sram_threshold": True}, "sram-threshold"),
        ({"remap_pending": True, "recovery_action": 3, "fabric_state": 3, "fabric_summary": 3}, "remap-pending"),
    ],
)
def test_what_wear_means(reading, code):
    found = Gpu().reads(pcie_lanes=16).reads(**reading).verdict()
    assert (found.health, found.code) == ("Degraded" if code else "Healthy", code)


def test_a_slot_that_has_always_been_narrow_is_no_fault_and_lasting_wear_changes_no_history():
    gpu = Gpu().reads(pcie_lanes=8).reads(pcie_lanes=8)
    assert gpu.verdict() == HEALTHY
    assert gpu.reads(banks_short_of_rows=1).history == gpu.reads(after=3600, banks_short_of_rows=2).history


def test_a_rate_is_not_made_up_from_a_short_time_or_a_counter_that_restarts():
    assert [per_minute(*each) for each in ((0, 5, 1), (0, 10, 120), (9, 1, 60), (None, 9, 60))] == [5, 5, None, None]


def test_wear_is_read_rarely_and_a_query_that_fails_costs_only_itself(tmp_path):
    class Fake(FakeNvml):
        calls = 0

        def nvmlDeviceGetPcieReplayCounter(self, handle):
            self.calls += 1
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)

    (hardware := FakeHardware(tmp_path)).write(new_machine("node", 1, "h100"))
    faults.add_fault(hardware, hardware.read().gpus[0].uuid, "sram-threshold")
    (nvml := Fake(hardware)).nvmlInit()
    wear = Wear(nvml, 0, 5)
    assert wear.fields() == wear.fields()
    assert (nvml.calls, wear.fields()["pcie_lanes"], wear.fields()["is_past_sram_threshold"]) == (1, 16, True)
    nvml.nvmlShutdown()


def test_the_lanes_of_a_gpu_that_saves_power_are_not_judged(tmp_path):
    (hardware := FakeHardware(tmp_path)).write(new_machine("node", 1, "h100"))
    (nvml := FakeNvml(hardware)).nvmlInit()
    wear = Wear(nvml, 0, 0)
    assert wear.fields()["pcie_lanes"] == 16
    faults.add_fault(hardware, hardware.read().gpus[0].uuid, "saving-power")
    assert (wear.fields()["pcie_lanes"], Wear(nvml, 0, 0).fields()["pcie_lanes"]) == (16, None)
    nvml.nvmlShutdown()


@pytest.mark.parametrize("xids", list(itertools.permutations((64, 79, 119))))
def test_the_gravest_fault_decides_in_any_order(xids):
    gpu = Gpu()
    for xid in xids:
        gpu.xid(xid)
    assert (gpu.verdict().code, gpu.history.outage.cure) == ("xid-79", "reboot")
    gpu.reads(remap_failed=True).reads(failure=Failure.RESET_REQUIRED)
    assert (gpu.verdict().code, gpu.history.outage.cure) == ("remap-failed", "replace")


@pytest.mark.parametrize(("has_failed", "cure"), [(True, "replace"), (False, "reset")])
def test_xid_64_is_not_reset_before_a_reading_has_told_of_the_remap(has_failed, cure):
    gpu = Gpu().reads().xid(64)
    assert (gpu.health, gpu.history.outage.cure) == ("Unhealthy", None)
    assert gpu.reads(remap_failed=has_failed).history.outage.cure == cure


def regraded(gpu, xid, grade):
    gpu.policy = XidPolicy({xid: Grade(grade)}) if xid else XidPolicy(unknown=Grade(grade))
    gpu.history = after_regrading(gpu.history, partial(gpu.policy.regraded, in_instance=False), gpu.now, SETTLE)
    return gpu


@pytest.mark.parametrize(
    ("xids", "xid", "grade", "expected"),
    [
        ([48], 48, "ignore", ("Healthy", "")),
        ([48], 48, "degraded", ("Degraded", "xid-48")),
        ([48, 119], 48, "ignore", ("Unhealthy", "xid-119")),
        ([48, 119], 119, "degraded", ("Unhealthy", "xid-48")),
        ([109], 109, "unhealthy", ("Unhealthy", "xid-109")),
        ([999], None, "ignore", ("Healthy", "")),
        ([13], 13, "unhealthy", ("Healthy", "")),
    ],
)
def test_a_new_grade_applies_to_the_verdicts_that_its_xid_caused(xids, xid, grade, expected):
    gpu = Gpu()
    for number in xids:
        gpu.xid(number)
    found = regraded(gpu, xid, grade).reads().verdict()
    assert (found.health, found.code) == expected


def test_a_new_grade_leaves_no_relapse_ends_settling_and_spares_what_polling_finds():
    gpu = reset(reset(Gpu().xid(119)).reads(after=SETTLE).xid(48))
    assert (gpu.health, gpu.history.relapses) == ("Unhealthy", 1)
    assert (regraded(gpu, 48, "ignore").health, gpu.history.relapses, gpu.history.outage) == ("Healthy", 0, None)
    assert regraded(Gpu().xid(48).reads(recovery_action=1), 48, "ignore").verdict().code == "recovery-action"
    assert regraded(Gpu().xid(109).reads(after=11 * SETTLE), 109, "unhealthy").health == "Healthy"


def test_faults_that_the_first_release_stored_or_has_ended_since():
    gpu = Gpu().xid(48).xid(119)
    later = Gpu().xid(74).history.fault
    assert replace(gpu.history, fault=None).faults == ()
    assert replace(gpu.history, fault=later).faults == (later,)
    gpu.history = replace(gpu.history, all_faults=())
    assert regraded(gpu, 48, "ignore").health == "Healthy"


def after_errors(*errors, apart=1):
    histories = {uuid: History("first") for uuid in "AB"}
    for number, (workload, uuid) in enumerate(errors):
        histories = after_program_error(histories, uuid, workload, number * apart)
    return histories


@pytest.mark.parametrize(
    ("errors", "apart", "suspected"),
    [
        ("xA xA xA yA", 1, []),
        ("xA yA zA", 1, ["A"]),
        ("xA yA zA", 50_000, []),
        ("xB xA yA zA", 1, []),
        ("xA yA zA zB", 1, []),
        ("xA yA zA wA wB", 1, ["A"]),
    ],
)
def test_only_workloads_that_fail_nowhere_else_witness_against_a_gpu(errors, apart, suspected):
    histories = after_errors(*errors.split(), apart=apart)
    assert [uuid for uuid, history in histories.items() if history.suspicion] == suspected


def test_a_suspicion_is_stored_and_lasts_until_a_test(tmp_path):
    HistoryStore(SafeDir(tmp_path)).save(after_errors("xA", "yA", "zA"), 0)
    gpu = Gpu()
    gpu.history, gpu.boot = HistoryStore(SafeDir(tmp_path)).load()[0]["A"], "second"
    assert gpu.reads(remap_pending=True).verdict().code == "remap-pending"
    assert gpu.reads(after=10**6).verdict().code == "suspect"
    failed, gpu.history = after_test(gpu.history, "wrong sums", gpu.now), after_test(gpu.history, None, gpu.now)
    assert (gpu.verdict(), gpus_of("x", {"A": gpu.history}, 0)) == (HEALTHY, [])
    assert (failed.out_for.code, failed.outage.cure) == ("failed-test", "reset")
