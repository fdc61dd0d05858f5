"""From evidence to a verdict, with time as a number."""

import dataclasses

import pytest

from draplugin.cli.serve import grades
from draplugin.driver.publish.events import _EventLimiter
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.model import Event, EventKind, Failure, Reading
from draplugin.gpu.scanner import GpuScanner, Machine, Scan, UsableGpu
from draplugin.health.history import HEALTHY, Expected, History, after_event, after_reading, after_silence, verdict
from draplugin.health.model import STARTING
from draplugin.health.monitor import HealthMonitor, HealthSettings
from draplugin.health.overrides import OverrideStore
from draplugin.health.store import HistoryStore
from draplugin.health.xids import Grade, XidPolicy
from draplugin.storage.safe_dir import SafeDir
from tests.fast.machine import GPUS

SETTLE = 60


class Gpu:
    def __init__(self, policy=None):
        self.history, self.policy, self.now, self.boot = History("first"), policy or XidPolicy(), 1e9, "first"
        self.expected = Expected()

    def xid(self, number):
        if finding := self.policy.judge(Event(EventKind.XID, number)):
            self.history = after_event(self.history, finding, self.now, SETTLE)
        return self

    def reads(self, after=1, **reading):
        self.now += after
        self.history = after_reading(self.history, Reading(**reading), self.boot, self.now, SETTLE, self.expected)
        return self

    def verdict(self, silence=None):
        return verdict(self.history, silence, self.now, SETTLE)

    @property
    def health(self):
        return self.verdict().health


@pytest.mark.parametrize(
    ("health", "xids"),
    [("Healthy", (13, 31, 43, 45, 63, 94)), ("Unhealthy", (48, 64, 79, 95, 119)), ("Degraded", (54, 109, 145, 999))],
)
def test_xids_are_graded_by_the_catalogue(health, xids):
    assert {Gpu().xid(xid).health for xid in xids} == {health}


def test_the_reason_says_what_to_do():
    assert Gpu().xid(79).verdict().reason == "XID 79: fell off the bus; reboot the node"


def test_the_operator_overrides_any_xid_and_the_unknown_ones():
    policy = XidPolicy(grades(" 13 = Unhealthy, 109=ignore,"), Grade.UNHEALTHY)
    assert [Gpu(policy).xid(xid).health for xid in (13, 109, 999, 31)] == ["Unhealthy", "Healthy"] * 2


def test_neither_a_mild_event_nor_a_clean_reading_nor_silence_ends_a_grave_one():
    gpu = Gpu().xid(48).xid(54).xid(119).reads(energy=5).reads(after=86400, energy=9)
    assert (gpu.verdict().code, gpu.verdict("NVML hangs").code) == ("xid-48", "xid-48")


@pytest.mark.parametrize(
    ("reading", "health", "code"),
    [
        ({"failure": Failure.LOST}, "Unhealthy", "lost"),
        ({"failure": Failure.RESET_REQUIRED}, "Unhealthy", "reset-required"),
        ({"failure": "Unknown Error"}, "Unhealthy", "failing-queries"),
        ({"recovery_action": 2}, "Unhealthy", "recovery-action"),
        ({"remap_failed": True, "slowdown_reasons": 0x40}, "Unhealthy", "remap-failed"),
        ({"fabric_state": 3, "fabric_summary": 2}, "Unhealthy", "fabric"),
        ({"fabric_state": 3, "fabric_summary": 3}, "Degraded", "fabric"),
        ({"remap_pending": True}, "Degraded", "remap-pending"),
        ({"retirement_pending": True}, "Degraded", "remap-pending"),
        ({"nvlinks_up": 11}, "Degraded", "nvlink"),
        ({"slowdown_reasons": 0x20}, "Degraded", "thermal"),
        ({"slowdown_reasons": 0x80}, "Degraded", "power-brake"),
        ({"slowdown_reasons": 0x4, "fabric_state": 0, "recovery_action": 0}, "Healthy", ""),
    ],
)
def test_what_polling_finds(reading, health, code):
    found = Gpu().reads(nvlinks_up=12).reads(**reading).verdict()
    assert (found.health, found.code) == (health, code)


def reset(gpu):
    return gpu.reads(energy=900).reads(energy=1)


def reboot(gpu):
    gpu.boot += "+"
    return gpu.reads()


def state_cleared(gpu):
    return gpu.reads(recovery_action=1).reads(recovery_action=0)


@pytest.mark.parametrize("repair", [reset, reboot, state_cleared])
def test_a_repaired_gpu_returns_after_a_settling_time_that_grows_if_it_flaps(repair):
    gpu = Gpu()
    for wait in (SETTLE, 2 * SETTLE, 4 * SETTLE):
        assert repair(gpu.xid(48)).reads(after=wait - 1).health == "Unhealthy"
        assert f"back in service after {wait} s" in gpu.verdict().reason
        assert gpu.reads().health == "Healthy"
    gpu.reads(after=2 * 86400)
    assert repair(gpu.xid(48)).reads(after=SETTLE).health == "Healthy"


def test_a_reset_is_seen_even_if_it_comes_before_the_next_reading():
    assert Gpu().reads(energy=900).xid(48).reads(energy=1).reads(after=SETTLE, energy=2).health == "Healthy"


@pytest.mark.parametrize(
    "readings",
    [
        [{"failure": Failure.LOST}, {}],
        [{"recovery_action": 1}, {"recovery_action": None}],
        [{"energy": 900, "is_persistent": False}, {"energy": 1, "is_persistent": False}],
    ],
    ids=["answers again", "cannot say", "was closed and opened"],
)
def test_what_is_no_sign_of_a_repair(readings):
    gpu = Gpu().xid(119)
    for reading in readings:
        gpu.reads(**reading)
    assert gpu.reads(after=10 * SETTLE).verdict().code == "xid-119"
    assert gpu.health == "Unhealthy"


def monitor_in(directory):
    machine = Machine(None, "/", "none", frozenset(), None, lambda: NvmlClient(None), directory)
    return HealthMonitor(
        settings=HealthSettings(),
        machine=machine,
        folder=SafeDir(directory),
        boot_id="first",
        scanner=GpuScanner(machine=machine, paused=True),
        overrides=OverrideStore(SafeDir(directory)),
    )


def test_a_reading_that_was_overtaken_is_no_reset(tmp_path):
    monitor = monitor_in(tmp_path)
    for evidence in (Event(EventKind.XID, 119), Reading(3, 4, energy=900), Reading(1, 2, energy=899)):
        monitor.on_evidence({"GPU-a": evidence}, 5)
    assert monitor._histories.of("GPU-a").fault.code == "xid-119"


def test_an_error_that_names_no_fault_counts_only_at_the_third_poll_in_a_row(tmp_path):
    monitor, codes = monitor_in(tmp_path), []
    for n, fails in enumerate([False, True, True, False, True, True, True]):
        monitor.on_evidence({"GPU-a": Reading(n + 1, n + 1.5, failure="Unknown Error" if fails else None)}, 5)
        codes.append(verdict(monitor._histories.of("GPU-a"), None, 0, SETTLE).code)
    assert codes == [""] * 6 + ["failing-queries"]
    assert monitor._histories.of("GPU-a").outage.cure == "reset"


def test_time_without_evidence_is_not_clean_time():
    gpu = reset(Gpu().xid(48))
    gpu.history = after_silence(gpu.history)
    assert gpu.reads(after=10 * SETTLE).health == "Unhealthy"
    assert gpu.reads(after=SETTLE).verdict("NVML hangs").health == "Unknown"


def test_a_mild_event_fades():
    gpu = Gpu().xid(54)
    assert [gpu.reads(after=SETTLE).health, gpu.reads(after=10 * SETTLE).health] == ["Degraded", "Healthy"]


def test_xid_109_takes_a_gpu_out_only_if_the_recovery_action_asks_for_that():
    assert Gpu().xid(109).reads(recovery_action=0).health == "Degraded"
    assert Gpu().xid(109).reads(recovery_action=1).health == "Unhealthy"


@pytest.mark.parametrize("state", [1, 2])
def test_joining_the_fabric_after_each_boot_leaves_no_trace(state):
    gpu = Gpu().reads(fabric_state=3, nvlinks_up=18)
    for _ in range(3):
        gpu.boot += "+"
        assert gpu.reads(after=3600, fabric_state=state, nvlinks_up=0).verdict() == STARTING
        assert gpu.reads(after=299, fabric_state=state, nvlinks_up=0).verdict() == STARTING
        assert gpu.reads(fabric_state=3, nvlinks_up=18).verdict() == HEALTHY
    assert (gpu.history.relapses, gpu.history.returned_at) == (0, 0)


def test_a_fabric_that_stays_down_is_a_fault_and_a_reboot_alone_does_not_end_it():
    gpu = Gpu().reads(fabric_state=2).reads(after=300, fabric_state=2)
    assert (gpu.health, gpu.verdict().code) == ("Unhealthy", "fabric")
    gpu.boot += "+"
    assert gpu.reads(fabric_state=2).reads(after=2 * SETTLE, fabric_state=2).health == "Unhealthy"
    assert gpu.reads(fabric_state=3).reads(after=SETTLE, fabric_state=3).verdict() == HEALTHY


def test_under_fabric_mode_1_only_a_failed_fabric_counts():
    gpu = Gpu().reads(nvlinks_up=18)
    gpu.expected = Expected(nvlinks=18, fabric_seconds=None)
    assert gpu.reads(fabric_state=2, nvlinks_up=0).reads(after=86400, fabric_state=2).verdict() == HEALTHY
    assert gpu.reads(fabric_state=3, nvlinks_up=0).verdict() == HEALTHY
    assert gpu.reads(fabric_state=3, fabric_failed=True).health == "Unhealthy"


def test_in_mig_mode_a_gpu_needs_neither_fabric_nor_nvlinks():
    gpu, in_mig_mode = Gpu().reads(nvlinks_up=18), {"fabric_state": 2, "nvlinks_up": 0, "mig_instances": []}
    assert gpu.reads(**in_mig_mode).reads(after=86400, **in_mig_mode).verdict() == HEALTHY


def test_nvlinks_that_do_not_come_up_after_a_reboot_are_missed():
    assert reboot(Gpu().reads(nvlinks_up=12)).reads(nvlinks_up=0).verdict().code == "nvlink"


@pytest.mark.parametrize(
    ("products", "has_nvswitch", "health"),
    [
        (("NVIDIA H200", "NVIDIA H200"), True, "Degraded"),
        (("NVIDIA L4", "NVIDIA H200"), True, "Healthy"),
        (("NVIDIA A100 80GB PCIe", "NVIDIA A100 80GB PCIe"), False, "Healthy"),
    ],
    ids=["the same model", "another model", "a card with no bridge"],
)
def test_nvlinks_are_held_against_the_siblings_from_the_first_reading(tmp_path, products, has_nvswitch, health):
    monitor = monitor_in(tmp_path)
    gpus = (
        dataclasses.replace(GPUS[f"gpu-{n}"].gpu, product=product, has_nvswitch=has_nvswitch)
        for n, product in enumerate(products)
    )
    scan = Scan(tuple(UsableGpu(gpu, None, None) for gpu in gpus))
    assert monitor._judge(scan) is None
    monitor.on_evidence({"GPU-0": Reading(1, 2, nvlinks_up=0), "GPU-1": Reading(1, 2, nvlinks_up=12)}, 5)
    assert {uuid: found.health for uuid, found in monitor._judge(scan).items()} == {"GPU-0": health, "GPU-1": "Healthy"}


def test_a_history_is_stored_whole(tmp_path):
    history = dataclasses.replace(Gpu().xid(54).xid(48).reads(energy=3, remap_pending=True).history, concern_until=120)
    history = dataclasses.replace(history, awaits_fabric_since=5.5, pci_bus_id="0000:1a:00.0")
    HistoryStore(SafeDir(tmp_path)).save({"GPU-a": history}, 7)
    assert HistoryStore(SafeDir(tmp_path)).load() == ({"GPU-a": history}, 7)


def test_events_are_rate_limited_and_end_on_the_latest_state():
    sent, limiter = [], _EventLimiter(reported=None)
    for state in range(50):
        limiter.report(state, "Reason", str(state), True, sent.append)
    limiter.counted_at -= 60
    limiter.report(49, "Reason", "49", True, sent.append)
    assert [event.message for event in sent] == ["0", "1", "2", "3", "4", "49"]
