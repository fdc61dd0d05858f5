"""No change to a GPU is lost under a running claim and none is left over, wherever the driver dies.

NVML's fake runs inside the process here, so each of its own writes is a place to die too.
"""

import itertools
import json
from dataclasses import replace
from pathlib import PurePosixPath

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from draplugin.claims.model import AllocatedDevice
from draplugin.cluster.claims import Allocation, Config
from draplugin.driver.devices import Catalog
from draplugin.driver.mps.config import MpsSettings
from draplugin.errors import Problem
from draplugin.gpu import scanner
from draplugin.gpu.changes import ChangeLog
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import plug_in
from draplugin.gpu.fake.kernel import load_module
from draplugin.gpu.host_files.root import Root
from draplugin.gpu.worker import __main__ as worker
from draplugin.storage.safe_dir import SafeDir
from tests.fast.driver.configs import mps
from tests.fast.driver.test_config import gpu_config
from tests.fast.machine import Machine, interrupted, killed

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

SMALL, BESIDE_IT, OVER_IT = "gpu-0-mig-1g10gb-19-0", "gpu-0-mig-1g10gb-19-4", "gpu-0-mig-3g40gb-9-0"
MPS = "MPS"
# A device, and the time slice that is asked for, or MPS, of which only the compute mode is modelled here.
WISHES = [
    (SMALL, None),
    (BESIDE_IT, None),
    (OVER_IT, None),
    *(("gpu-0", each) for each in ("Long", "Short", None, MPS)),
]
LEVELS = {None: 0, MPS: 0, "Short": 1, "Long": 3}


class NvmlInThisProcess(NvmlClient):
    def _answers(self, task, library, pause, wanted):
        for answer in worker._answers(task | {"fake": str(self._fake_hardware)}):
            if "problem" in answer:
                raise Problem(answer["problem"])
            yield json.loads(json.dumps(answer))


class MachineWithAnH100(Machine):
    def start_driver(self):
        super().start_driver()
        self.driver = replace(self.driver, mps_settings=MpsSettings(enabled=True))

    def _look_at_gpus(self):
        self.hardware = hardware = FakeHardware(self.paths.fake_hardware)
        plug_in(hardware, "node", 1, "h100", str(self.boots))
        load_module(hardware, "nvidia-uvm")
        host = Root(hardware.root, PurePosixPath(hardware.root))
        changes = ChangeLog(SafeDir(self.paths.changes), str(self.boots))
        machine = scanner.Machine(
            host, "/", "none", frozenset(), changes, lambda: NvmlInThisProcess(hardware.directory), self.home
        )
        self.scan = scanner.scan(machine, lambda: True)
        self.catalog = Catalog({"gpu-0": self.scan.gpus[0]})
        return machine, self.scan, self.catalog

    def _read(self, claim, seconds):
        device, interval = self.allocations[claim.uid]
        config = Config(mps() if interval == MPS else gpu_config(interval))
        return Allocation((AllocatedDevice("gpu", device),), (config,) if interval else ())

    def clean_up(self):
        self.reconciler.forget_unprepared()
        self.driver.hardware.undo_unwanted(self.scan, self.catalog)

    def assert_is_set_up_for(self, uid):
        name, interval = self.allocations[uid]
        device, (gpu,) = self.catalog.devices[name], self.hardware.read().gpus
        assert bool(self.hardware.compute_modes()) == (interval == MPS)
        if device.profile is None:
            assert (gpu.mig_mode, self.hardware.time_slices().get(gpu.uuid, 0)) == (False, LEVELS[interval])
            return
        (instance,) = (
            each for each in gpu.instances if (each.profile, each.start) == (device.profile.id, device.start)
        )
        assert any(instance.computes)
        assert f"/dev/nvidia-caps/nvidia-cap{3 + instance.id * 9}" in self.shim.specs.device_nodes(uid)

    def assert_is_untouched(self):
        (gpu,) = self.hardware.read().gpus
        assert (gpu.mig_mode, gpu.instances, self.hardware.time_slices(), self.files()) == (False, (), {}, [])
        assert self.hardware.compute_modes() == {}


@pytest.fixture
def machine():
    machine = MachineWithAnH100()
    yield machine
    machine.close()


@pytest.mark.parametrize("then", ["retry", "unprepare"])
@pytest.mark.parametrize("wish", [(SMALL, None), ("gpu-0", "Long"), ("gpu-0", MPS)], ids=["mig", "time-slice", "mps"])
def test_a_kill_at_every_write_of_a_prepare(machine, monkeypatch, wish, then):
    machine.allocations = {"a": wish}
    for step in itertools.count(1):
        died = killed(lambda: machine.prepare("a"), step, monkeypatch)
        machine.start_driver()
        if then == "retry":
            assert machine.prepare("a") is None
            machine.assert_is_set_up_for("a")
        machine.shim.unprepare("a")
        machine.clean_up()
        machine.assert_is_untouched()
        if not died:
            break
    assert step > 30


@pytest.mark.parametrize("wish", [(SMALL, None), ("gpu-0", "Long"), ("gpu-0", MPS)], ids=["mig", "time-slice", "mps"])
def test_a_kill_at_every_write_of_an_undo_leaves_the_gpu_fit_for_the_next_claim(machine, monkeypatch, wish):
    machine.allocations = {"a": wish, "next": ("gpu-0", None)}
    for step in itertools.count(1):
        assert machine.prepare("a") is None
        machine.shim.unprepare("a")
        died = killed(machine.clean_up, step, monkeypatch)
        machine.start_driver()
        assert machine.prepare("next") is None
        machine.assert_is_set_up_for("next")
        machine.shim.unprepare("next")
        machine.clean_up()
        machine.assert_is_untouched()
        if not died:
            break
    assert step > 5


UIDS, STEPS = st.sampled_from("abc"), st.integers(2, 140)


@seed(140212)
class Node(RuleBasedStateMachine):
    """A scheduler that allocates overlapping parts of one GPU, whether or not they are in use."""

    def __init__(self):
        super().__init__()
        self.machine, self.patch = MachineWithAnH100(), pytest.MonkeyPatch()
        self.pending, self.running = set(), set()

    def _ask_for(self, uid, wish):
        if uid not in self.pending:
            self.machine.allocations[uid] = wish
        self.pending.add(uid)

    @rule(uid=UIDS, wish=st.sampled_from(WISHES))
    def prepare(self, uid, wish):
        self._ask_for(uid, wish)
        if (error := self.machine.prepare(uid)) is None:
            self.running.add(uid)
        else:
            assert any(f"held by claim default/{other}" in error for other in self.pending - {uid}), error

    @rule(uid=UIDS)
    def unprepare(self, uid):
        self.machine.shim.unprepare(uid)
        self.pending.discard(uid)
        self.running.discard(uid)

    @rule(uid=UIDS, wish=st.sampled_from(WISHES), step=STEPS)
    def driver_dies_in_a_prepare(self, uid, wish, step):
        self._ask_for(uid, wish)
        killed(lambda: self.machine.prepare(uid), step, self.patch)
        self.machine.start_driver()

    @rule(uid=UIDS, wish=st.sampled_from(WISHES), step=STEPS)
    def release_overtakes_a_prepare(self, uid, wish, step):
        self._ask_for(uid, wish)
        self.machine.shim.hold(uid)
        interrupted(lambda: self.machine.prepare(uid), step, lambda: self.machine.shim.unprepare(uid), self.patch)
        self.unprepare(uid)

    @rule(step=STEPS)
    def driver_dies_in_an_undo(self, step):
        killed(self.machine.clean_up, step // 2, self.patch)
        self.machine.start_driver()

    @rule()
    def clean_up(self):
        self.machine.clean_up()

    @rule()
    def reboot(self):
        self.running.clear()
        self.machine.reboot()

    @invariant()
    def running_claims_have_what_they_asked_for(self):
        for uid in self.running:
            self.machine.assert_is_set_up_for(uid)

    def teardown(self):
        try:
            for uid in sorted(self.pending):
                self.unprepare(uid)
            self.machine.clean_up()
            self.machine.assert_is_untouched()
        finally:
            self.machine.close()


TestNode = Node.TestCase
TestNode.settings = settings(max_examples=25, stateful_step_count=25, deadline=None, database=None)
