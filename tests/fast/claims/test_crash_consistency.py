"""No GPU is handed out twice and none leaks, wherever a process dies or an unprepare cuts in."""

import itertools
import os

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.fast.machine import GPUS, Machine, interrupted, killed

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def machine():
    machine = Machine()
    machine.allocations = {"a": {"gpu-0", "gpu-1"}, "rival": {"gpu-1"}}
    yield machine
    machine.close()


def assert_nothing_leaked(machine):
    machine.shim.unprepare("a")
    assert machine.prepare("rival") is None
    machine.shim.unprepare("rival")
    machine.reconciler.forget_unprepared()
    assert machine.files() == []


@pytest.mark.parametrize("then", ["retry", "unprepare", "rival"])
def test_a_kill_at_every_write_of_a_prepare(machine, monkeypatch, then):
    for step in itertools.count(1):
        died = killed(lambda: machine.prepare("a"), step, monkeypatch)
        machine.start_driver()
        if then == "retry":
            assert machine.prepare("a") is None
            assert "held by claim default/a" in machine.prepare("rival")
        if then == "rival":
            machine.prepare("rival")
            assert sum("gpu-1" in devices for devices in machine.granted().values()) <= 1
        assert_nothing_leaked(machine)
        if not died:
            break
    assert step > 20


def test_a_kill_at_every_write_of_an_unprepare_and_of_the_clean_up(machine, monkeypatch):
    def unprepare():
        machine.shim.unprepare("a")
        machine.reconciler.forget_unprepared()

    for step in itertools.count(1):
        assert machine.prepare("a") is None
        died = killed(unprepare, step, monkeypatch)
        machine.start_driver()
        machine.prepare("rival")
        assert sum("gpu-1" in devices for devices in machine.granted().values()) == 1
        assert_nothing_leaked(machine)
        if not died:
            break
    assert step > 8


def test_an_unprepare_at_every_write_of_a_prepare_leaves_nothing(machine, monkeypatch):
    # From the second step on: before that, there is no prepare for the unprepare to overtake.
    for step in itertools.count(2):
        if not interrupted(lambda: machine.prepare("a"), step, lambda: machine.shim.unprepare("a"), monkeypatch):
            break
        assert machine.files() == []
    assert step > 20


def test_a_full_disk_at_every_write_of_a_prepare_leaves_nothing(machine, monkeypatch):
    def disk_full():
        raise OSError(28, "No space left on device")

    errors = []
    for step in itertools.count(1):
        if not interrupted(lambda: errors.append(machine.prepare("a")), step, disk_full, monkeypatch):
            break
        # Making a directory that is already there may fail without harm.
        if errors[-1] is not None:
            assert "No space left on device" in errors[-1]
            assert machine.files() in ([], ["a.hold"])
        assert_nothing_leaked(machine)
    assert len(list(filter(None, errors))) > 15


def test_a_prepare_answers_only_once_its_record_is_on_the_disk_wherever_an_earlier_one_died(machine, monkeypatch):
    def fsync(descriptor):
        synced.append(os.readlink(f"/proc/self/fd/{descriptor}"))

    monkeypatch.setattr(os, "fsync", fsync)
    for step in itertools.count(1):
        synced = []
        died = killed(lambda: machine.prepare("a"), step, monkeypatch)
        machine.start_driver()
        assert machine.prepare("a") is None
        assert synced[-2:] == [str(machine.paths.claims / "a.json"), str(machine.paths.claims)]
        assert_nothing_leaked(machine)
        if not died:
            break
    assert step > 20


def test_a_loss_of_power_before_the_record_is_synced_costs_only_that_prepare(machine):
    assert machine.prepare("a") is None
    (machine.paths.claims / "a.json").write_bytes(b"")
    machine.reboot()
    assert machine.prepare("a") is None
    assert "held by claim default/a" in machine.prepare("rival")
    assert_nothing_leaked(machine)


UIDS = st.sampled_from("abcd")
DEVICES = st.sets(st.sampled_from(sorted(GPUS)), min_size=1, max_size=2)
STEPS = st.integers(1, 28)


@seed(129402)
class Node(RuleBasedStateMachine):
    """A shim and a driver over one disk, with a scheduler that allocates GPUs whether or not they are in use."""

    def __init__(self):
        super().__init__()
        self.machine = Machine()
        self.patch = pytest.MonkeyPatch()
        # The kubelet's side: claims that it has yet to unprepare, and those whose containers run.
        self.pending, self.running = set(), set()

    def _ask_for(self, uid, devices):
        if uid not in self.pending:
            self.machine.allocations[uid] = devices
        self.pending.add(uid)

    def _released(self, uid):
        self.pending.discard(uid)
        self.running.discard(uid)

    @rule(uid=UIDS, devices=DEVICES)
    def prepare(self, uid, devices):
        self._ask_for(uid, devices)
        wanted = self.machine.allocations[uid]
        error = self.machine.prepare(uid)
        if error is None:
            self.running.add(uid)
        else:
            # Only a claim that the kubelet still has can be in the way, and never of a running one.
            assert uid not in self.running
            assert any(f"held by claim default/{other}" in error for other in self.pending - {uid}), (error, wanted)

    @rule(uid=UIDS)
    def unprepare(self, uid):
        self.machine.shim.unprepare(uid)
        self._released(uid)

    @rule(uid=UIDS, devices=DEVICES, step=STEPS)
    def driver_dies_in_a_prepare(self, uid, devices, step):
        self._ask_for(uid, devices)
        killed(lambda: self.machine.prepare(uid), step, self.patch)
        self.machine.start_driver()

    @rule(uid=UIDS, step=st.integers(1, 4))
    def shim_dies_in_a_release_and_the_driver_takes_over(self, uid, step):
        self.running.discard(uid)
        killed(lambda: self.machine.shim.unprepare(uid), step, self.patch)
        self.machine.driver.checkpoint.unprepare(uid)
        self._released(uid)

    @rule(uid=UIDS, devices=DEVICES, step=st.integers(2, 28))
    def release_overtakes_a_prepare(self, uid, devices, step):
        self._ask_for(uid, devices)
        self.machine.shim.hold(uid)
        interrupted(lambda: self.machine.prepare(uid), step, lambda: self.machine.shim.unprepare(uid), self.patch)
        self.unprepare(uid)

    @rule(uid=UIDS)
    def a_record_is_damaged_between_drivers(self, uid):
        if (record := self.machine.paths.claims / f"{uid}.json").exists():
            record.write_bytes(record.read_bytes()[:-9])
        self.machine.start_driver()

    @rule()
    def hand_over(self):
        self.machine.start_driver()

    @rule()
    def reboot(self):
        self.running.clear()
        self.machine.reboot()

    @rule()
    def reconcile(self):
        self.machine.reconciler.forget_unprepared()
        self.machine.reconciler.restore_held(self.machine.driver.scanner.fresh(None))

    @invariant()
    def running_claims_have_their_gpus_to_themselves(self):
        granted = self.machine.granted()
        assert all(granted.get(uid) == self.machine.allocations[uid] for uid in self.running)
        devices = [device for uid in granted for device in granted[uid]]
        assert len(devices) == len(set(devices))
        assert granted.keys() <= self.pending

    def teardown(self):
        for uid in sorted(self.pending):
            self.unprepare(uid)
        self.machine.reconciler.forget_unprepared()
        files = self.machine.files()
        self.machine.close()
        assert files == []


TestNode = Node.TestCase
TestNode.settings = settings(max_examples=40, stateful_step_count=30, deadline=None, database=None)


def test_a_record_is_removed_only_under_its_claims_lock(machine):
    assert machine.prepare("a") is None
    machine.shim.unprepare("a")
    with machine.driver.reservations.claim_lock("a", 0):
        assert machine.prepare("rival") is None
        machine.reconciler.forget_unprepared()
        assert machine.shim.records.read("a")
    machine.reconciler.forget_unprepared()
    assert machine.shim.records.read("a") is None
