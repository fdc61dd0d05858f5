"""From NVML's answers to a holder's idle time, which must never be more than was seen."""

import dataclasses
import time
from contextlib import closing
from pathlib import Path

import pytest

from draplugin.driver.usage import HolderUsage, Holding, with_idle_time
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware, new_machine
from draplugin.gpu.fake.load import set_load
from draplugin.gpu.model import InstanceMemory, Usage
from draplugin.health.usage import UsageTracker, after_poll


class Machine:
    def __init__(self, directory, model="h100"):
        self.hardware = FakeHardware(directory)
        self.hardware.write(new_machine("node", 2, model))
        self.client = NvmlClient(directory, deadline=20)
        self.gpus = self.client.inventory(Path()).gpus
        self.first, self.second = (gpu.uuid for gpu in self.gpus)

    def polls(self, seconds=0.05):
        return closing(self.client.watch(Path(), self.gpus, seconds, lambda: True))

    def usage(self, polls, since=0):
        """The first GPU's next."""
        return next(usage for poll in polls if (usage := poll[self.first].usage) and usage.read_at > since)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_the_figures_are_in_nvmls_units_and_leave_out_reserved_memory(machine):
    with machine.polls() as polls:
        idle = machine.usage(polls)
        set_load(machine.hardware, machine.first, 80, 40 << 30)
        busy = machine.usage(polls, time.monotonic())
    assert dataclasses.astuple(idle)[1:] == (0, False, 0, 81559 << 20, 70_000, 30, ())
    assert dataclasses.astuple(busy)[1:] == (80, True, 40 << 30, 81559 << 20, 574_000, 70, ())


def test_work_between_two_polls_counts_once_and_so_does_video(machine):
    for percent in (100, 0):
        set_load(machine.hardware, machine.first, percent)
    with machine.polls() as polls:
        after_the_burst = machine.usage(polls)
        later = machine.usage(polls)
        set_load(machine.hardware, machine.first, 60, is_video=True)
        decoding = machine.usage(polls, time.monotonic())
    seen = [(each.utilization, each.has_worked) for each in (after_the_burst, later, decoding)]
    assert seen == [(0, True), (0, False), (0, True)]


def test_in_mig_mode_there_is_no_utilization_and_each_instance_has_its_memory(machine):
    faults.partition(machine.hardware, machine.first, ["3g.40gb", "1g.10gb"])
    set_load(machine.hardware, machine.first, 100, 5 << 30, instance=2)
    with machine.polls() as polls:
        usage = machine.usage(polls)
    assert (usage.utilization, usage.has_worked, usage.memory_used_bytes) == (None, None, 5 << 30)
    assert usage.instances == (InstanceMemory(1, 0, 40448 << 20), InstanceMemory(2, 5 << 30, 9984 << 20))


def test_a_figure_that_the_board_lacks_costs_no_other(tmp_path):
    machine = Machine(tmp_path, "gb10")
    faults.add_fault(machine.hardware, machine.first, "no-power-reading")
    with machine.polls() as polls:
        assert dataclasses.astuple(machine.usage(polls))[1:] == (0, False, None, None, None, 30, ())


@pytest.mark.parametrize("fault", ["usage-fails", "usage-hangs"])
def test_trouble_with_one_gpus_usage_costs_no_reading_and_no_other_gpus_usage(machine, fault):
    faults.add_fault(machine.hardware, machine.first, fault)
    with machine.polls() as polls:
        poll = next(poll for poll in polls if poll[machine.second].usage)
    with machine.polls(seconds=0) as polls:
        (once,) = polls
    for reading in (poll[machine.first], once[machine.first]):
        assert (reading.failure, reading.nvlinks_up) == (None, 18)
        assert reading.usage is None or reading.usage == Usage(reading.usage.read_at)
    assert not machine.client.is_running()


def watched(*polls):
    """Each poll is its time and what it showed."""
    seen = None
    for at, shown in polls:
        has_worked = {"work": True, "no figure": None}.get(shown, False)
        usage = Usage(at, has_worked=has_worked, memory_used_bytes=1 if shown == "more memory" else 0)
        seen = after_poll(seen, usage, valid_for=15, has_failed=shown == "failed")
    return seen


def quiet(first, last):
    return [(at, "nothing") for at in range(first, last + 1, 5)]


# The polls, when the claim got its hold and its device, and at second 103 its idle time and if that is a lower bound.
IDLE_TIMES = {
    "never used": (quiet(0, 100), 40, 40, (60, False)),
    "used, and then left": ([*quiet(0, 50), (55, "work"), *quiet(60, 100)], 10, 10, (45, False)),
    "used by the holder before": ([(0, "work"), *quiet(5, 100)], 40, 40, (60, False)),
    "in use": ([*quiet(0, 95), (100, "work")], 10, 10, (0, False)),
    "loading a model": ([*quiet(0, 95), (100, "more memory")], 10, 10, (0, False)),
    "prepared since the last poll": (quiet(0, 100), 102, 102, (0, False)),
    "its first prepares failed": (quiet(0, 100), 10, 90, (10, True)),
    "held from before the driver started": (quiet(70, 100), -9000, 69, (30, True)),
    "polls were missed": ([(0, "work"), *quiet(5, 20), *quiet(80, 100)], 0, 0, (20, True)),
    "one poll had no figure": ([*quiet(0, 70), (75, "no figure"), *quiet(80, 100)], 0, 0, (20, True)),
    "the GPU had failed": ([*quiet(0, 70), (75, "failed"), *quiet(80, 100)], 0, 0, (20, True)),
    "the GPU has failed": ([*quiet(0, 95), (100, "failed")], 0, 0, (None, False)),
    "no figure": ([*quiet(0, 95), (100, "no figure")], 0, 0, (None, False)),
    "not watched": ([], 0, 0, (None, False)),
}


@pytest.mark.parametrize(("polls", "held_at", "reserved_at", "expected"), IDLE_TIMES.values(), ids=IDLE_TIMES)
def test_a_holders_idle_time(polls, held_at, reserved_at, expected):
    holding = Holding(HolderUsage("uid", "gpu-0", "exclusive", 103 - held_at), reserved_at)
    holder = with_idle_time(holding, watched(*polls), now=103)
    assert (holder.idle_seconds, holder.idle_is_lower_bound) == expected


def test_admin_access_is_never_idle():
    holding = Holding(HolderUsage("uid", "gpu-0", "admin", 100), 0)
    assert with_idle_time(holding, watched(*quiet(0, 100)), now=100).idle_seconds is None


def test_figures_are_not_current_once_the_next_poll_is_overdue():
    tracker = UsageTracker()
    for uuid, age in (("fresh", 1), ("stale", 16)):
        tracker.note(uuid, Usage(time.monotonic() - age, utilization=50), valid_for=15, has_failed=False)
    assert (tracker.current("fresh").usage.utilization, tracker.current("stale")) == (50, None)


def test_a_resets_reading_makes_no_call_for_the_usage(machine):
    (poll,) = machine.client.watch(Path(), machine.gpus, 0, lambda: True, with_usage=False)
    assert [(each.failure, each.usage) for each in poll.values()] == [(None, None)] * 2
