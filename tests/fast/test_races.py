"""Each of these puts a second actor at the one moment where it would do harm."""

import fcntl
import os
import signal
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from draplugin.claims.cdi import Specs
from draplugin.errors import Problem
from draplugin.gpu.changes import Changes
from draplugin.gpu.client import process_has_open
from draplugin.gpu.configurator import ChangeHooks, GpuConfigurator
from draplugin.kubelet.checkpoint import restore_hold
from draplugin.ops.node import undo
from draplugin.plugin.peers import Flag, Peers, Role
from draplugin.storage.safe_dir import SafeDir
from tests.fast.driver.test_crashes_in_gpu_changes import MachineWithAnH100
from tests.fast.helpers import list_as_prepared
from tests.fast.machine import Machine, claim
from tests.harness import tools
from tests.waiting import eventually


def test_a_watched_peer_knows_it_also_under_two_hooks(tmp_path):
    me = Peers(SafeDir(tmp_path), Role.SHIM).me
    assert not me.has(Flag.WATCHED)
    me.watch()
    me.watch()
    assert me.has(Flag.WATCHED)


def test_a_peer_that_freezes_while_it_reads_a_flag_does_not_keep_it_from_being_set(tmp_path):
    peers = Peers(SafeDir(tmp_path), Role.DRIVER)
    with open(tmp_path / f"{peers.me.name}.active") as frozen:
        fcntl.flock(frozen, fcntl.LOCK_SH)
        peers.set(Flag.ACTIVE, True)
        assert peers.me.has(Flag.ACTIVE)
    peers.set(Flag.ACTIVE, False)
    assert not peers.me.has(Flag.ACTIVE)


def test_a_hold_that_is_restored_in_the_middle_of_an_unprepare_goes_with_it(monkeypatch):
    machine, remove = Machine(), Specs.remove
    machine.allocations["job"] = {"gpu-0"}
    assert machine.prepare("job") is None
    list_as_prepared(machine.paths, {claim("job"): ["gpu-0"]})
    monkeypatch.setattr(Specs, "remove", lambda *them: (restore_hold(machine.shim, "job"), remove(*them)))
    machine.shim.unprepare("job")
    assert machine.shim.holds.uids() == set()
    machine.close()


def test_a_descriptor_that_closes_meanwhile_hides_no_other(tmp_path):
    (tmp_path / "fd").mkdir()
    for number in range(50):
        (tmp_path / f"fd/{number}").touch()  # It cannot be read as a link, like one that has gone.
    (tmp_path / "fd/25").unlink()
    (tmp_path / "fd/25").symlink_to("/dev/nvidia3")
    assert [process_has_open(tmp_path, name) for name in ("nvidia3", "nvidia4")] == [True, False]


def test_an_undo_goes_on_after_a_step_that_fails():
    def refuse(*_):
        raise Problem("refused")

    levels = []
    worker = SimpleNamespace(compute_mode=refuse, set_time_slice=lambda *arguments: levels.append(arguments[-1]))
    log = SimpleNamespace(read=lambda _: Changes(time_slice=2, exclusive_process=True), write=lambda *_: None)
    configurator = GpuConfigurator(SimpleNamespace(changes=log, worker=lambda _: worker), "GPU-0", ChangeHooks())
    scan, gpu = SimpleNamespace(library=None, nvidia_smi=None), SimpleNamespace(uuid="GPU-0")
    with pytest.raises(Problem, match="compute mode"):
        configurator.undo(scan, gpu, lambda _: False, mig_mode=False, time_slice=False)
    assert (levels, configurator.made) == ([0], Changes(exclusive_process=True))


@pytest.mark.parametrize("is_listed", [True, False], ids=["by the kubelet's list", "by the holds"])
def test_stand_ins_that_keep_failing_are_started_only_while_there_is_a_claim(node, is_listed):
    (program := node.home / "draplugin").write_text(
        f'#!/bin/sh\necho "$1" >> {node.home}/runs\n[ "$1" = drain ] && exit 1\nexec sleep 999\n'
    )
    program.chmod(0o755)
    node.paths.create()
    (hold := node.paths.claims / "job.hold").touch()
    node.paths.kubelet_checkpoint.unlink(missing_ok=True)
    if is_listed:
        list_as_prepared(node.paths, {claim("job"): ["gpu-0"]})
    variables = {"DRAPLUGIN_KUBELET_DIR": str(node.paths.kubelet_dir), "DRAPLUGIN_DRIVER_NAME": "gpu.nvidia.com"}
    script = tools.REPO / "charts/draplugin/supervise.sh"
    with subprocess.Popen(["sh", script, "shim"], env=variables | {"PATH": f"{node.home}:{os.defpath}"}) as shell:
        eventually((runs := Path(node.home, "runs")).exists)
        shell.terminate()
        eventually(lambda: runs.read_text().count("drain") >= 3, "a third stand-in")
        if is_listed:
            list_as_prepared(node.paths, {claim("other"): ("gpu.nvidia.com.example", ["gpu-0"])})
        else:
            hold.unlink()
        assert shell.wait() == 1


def test_a_stand_in_starts_beside_a_process_that_cannot_be_killed(node):
    (program := node.home / "draplugin").write_text(
        f'#!/bin/sh\necho $$ >> {node.home}/$1\n[ "$1" = drain ] && exit 0\ntrap "" TERM\nexec sleep 999\n'
    )
    program.chmod(0o755)
    script = tools.REPO / "charts/draplugin/supervise.sh"
    with subprocess.Popen(["sh", script, "shim"], env={"PATH": f"{node.home}:{os.defpath}"}) as shell:
        stuck = int(eventually(lambda: tools.read_if_there(node.home / "shim")))
        try:
            eventually(lambda: Path(f"/proc/{stuck}/comm").read_text() == "sleep\n")
            shell.terminate()
            eventually(lambda: shell.send_signal(signal.SIGUSR1) or (node.home / "drain").exists(), "a stand-in")
        finally:
            os.kill(stuck, signal.SIGKILL)


@pytest.fixture
def last_claim():
    """A node after an uninstall, whose one claim has a MIG instance. Its shim has no time to tidy up."""
    with closing(MachineWithAnH100()) as machine:
        machine.allocations["job"] = ("gpu-0-mig-7g80gb-0-0", None)
        assert machine.prepare("job") is None
        list_as_prepared(machine.paths, {claim("job"): ["gpu-0-mig-7g80gb-0-0"]})
        yield machine


def unprepare_the_last(machine):
    machine.shim.unprepare("job")
    list_as_prepared(machine.paths, {})


def test_an_undo_that_has_the_active_lock_as_the_shim_leaves_removes_the_last_claims_files(last_claim):
    unprepare_the_last(last_claim)
    assert undo.undo_unprepared(last_claim.paths, last_claim.driver.hardware.machine) == []
    assert last_claim.files() == []


@pytest.mark.timeout(30)
def test_an_unprepare_just_after_an_undo_has_read_the_kubelets_list_is_undone_too(last_claim, monkeypatch):
    read = undo.read_kubelet_checkpoint
    monkeypatch.setattr(undo, "read_kubelet_checkpoint", lambda paths: (read(paths), unprepare_the_last(last_claim))[0])
    undo.undo_after_last_claims(last_claim.paths, last_claim.driver.hardware.machine, lambda: True)
    assert ([gpu.mig_mode for gpu in last_claim.hardware.read().gpus], last_claim.files()) == ([False], [])
