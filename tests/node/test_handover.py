"""Drivers and shims coming and going, as real processes. tests/cluster shows what a real kubelet makes of it."""

import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from draplugin.claims.model import Claim
from tests.fast.helpers import exits, free_port, frozen, probe, read_only, says
from tests.foreign_plugin import foreign_plugin
from tests.waiting import eventually


def nothing_is_left(node):
    directories = (node.paths.registry, node.paths.run, node.paths.claims, node.paths.cdi_dir)
    return [file for directory in directories for file in directory.iterdir()] == [] and not node.offered()


def watches_the_shim(node, process):
    """Whether it waits for a shim's `staying` lock, as the kernel's list of locks shows."""
    inodes = []
    for file in node.paths.run.glob("shim-*.staying"):
        with suppress(FileNotFoundError):
            inodes.append(file.stat().st_ino)
    locks = Path("/proc/locks").read_text()
    return any(re.search(rf"-> FLOCK .* {process.popen.pid} \S+:{inode} ", locks) for inode in inodes)


def test_the_shim_loads_openssl_only_to_withdraw_slices(node):
    driver, shim = node.driver(), node.shim("--patience=3")
    maps = Path(f"/proc/{shim.popen.pid}/maps")
    node.unprepare(node.running("job", "gpu-0"))
    assert "libcrypto" not in maps.read_text()
    driver.kill()
    says(shim, "withdrew this node's ResourceSlices")


@pytest.mark.parametrize("part", ["driver", "shim"])
def test_a_sigterm_at_any_moment_of_an_orderly_exit_does_not_look_like_a_crash(node, part):
    process = {"driver": node.driver(), "shim": node.shim()}[part]

    def has_exited_after_another():
        process.popen.terminate()
        return process.popen.poll() is not None

    eventually(has_exited_after_another, interval=0.002)
    assert exits(process) == 0


def test_a_stand_in_that_is_not_needed_leaves_the_registration_and_the_slices_alone(node):
    driver = node.driver()
    node.shim("--patience=300")
    claim = node.running("job", "gpu-0")
    driver.kill()
    stand_in = node.start("drain", "--stand-in")
    assert exits(stand_in) == 0
    assert "no stand-in is needed" in stand_in.log
    assert (len(node.kubelet.history), len(node.offered())) == (1, 4)
    node.unprepare(claim)


def test_one_registration_lasts_through_rollouts_and_crashes(node):
    old_driver = node.driver()
    claim = node.running("job", "gpu-0")
    old_shim = node.shim()
    new_driver, new_shim = node.driver(), node.shim()
    for old in (old_driver, old_shim):
        old.popen.terminate()
    assert (exits(old_driver), exits(old_shim)) == (0, 0)
    # A driver that has never seen the shim alive cannot tell how long ago it died, and so registers anew.
    eventually(lambda: watches_the_shim(node, new_driver), "the driver to notice the new shim")
    new_shim.kill()
    says(new_driver, "took over the kubelet from shim")
    assert "still held by claim default/job" in node.prepare(node.allocate("rival", "gpu-0"), seconds=2).error
    node.unprepare(claim)
    assert len(node.kubelet.history) == 1
    assert "deleted ResourceSlice" not in old_driver.log + new_driver.log


def test_a_new_driver_that_is_not_fit_leaves_the_old_one_at_work(node):
    old, port = node.driver(), free_port()
    says(node.start("serve", f"--host-root={node.home}", f"--probe-port={port}"), "standing by: libnvidia-ml.so.1")
    assert probe(port, "/readyz")[0] == 503
    node.running("job", "gpu-0")
    assert "no longer the active driver" not in old.log


def test_a_cold_start_registers_under_a_new_name_and_removes_the_old(node):
    node.driver().kill()
    says(node.driver(), "registered with the kubelet")
    eventually(lambda: len(node.kubelet.history) == 2, "a second registration")
    assert list(node.paths.registry.iterdir()) == node.kubelet.history[1:]


def test_removed_links_are_made_again(node):
    node.driver()
    node.kubelet.history[0].unlink()
    eventually(lambda: len(node.kubelet.history) == 2, "a second registration")
    node.running("job", "gpu-0")


def test_a_refused_registration_is_made_again(node):
    node.driver()
    with node.kubelet.connect() as plugin:
        plugin.notify("no")
    eventually(lambda: len(node.kubelet.history) == 2, "a second registration")


def test_the_shim_holds_prepares_for_a_driver_and_unprepares_meanwhile(node):
    node.shim("--patience=300")
    claims = [node.allocate(f"held-{n}", f"gpu-{n}") for n in range(50)]
    with ThreadPoolExecutor(50) as threads:
        held = [threads.submit(node.prepare, claim) for claim in claims]
        eventually(lambda: len(list(node.paths.claims.glob("*.hold"))) == 50, "50 held prepares")
        node.unprepare(claims[0])
        assert not any(call.done() for call in held)
        node.driver(gpus=50)
        assert [bool(call.result().error) for call in held] == [True] + [False] * 49
    assert node.files_of(claims[0]) == []


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_once_the_driver_is_gone_the_shim_refuses_withdraws_and_unprepares(node, fate):
    driver, _ = node.driver(), node.shim("--patience=1")
    claim = node.running("job", "gpu-0")
    driver.popen.send_signal(fate)
    assert "no gpu.nvidia.com driver is running on node demo-node" in node.prepare(node.allocate("new", "gpu-1")).error
    eventually(lambda: not node.offered(), "the slice to go")
    node.unprepare(claim)
    assert not list(node.paths.cdi_dir.iterdir())


def test_the_driver_registers_afresh_past_a_frozen_shim(node):
    driver, shim = node.driver(), node.shim()
    claim = node.running("job", "gpu-0")
    with frozen(shim):
        eventually(lambda: len(node.kubelet.history) == 2, "a second registration")
        node.unprepare(claim)
    says(shim, "took over the kubelet from driver", times=2)
    says(driver, "asking the kubelet to register", times=2)
    assert driver.log.count("asking the kubelet to register") == 2


@pytest.mark.parametrize("commands", [("driver",), ("shim",), ("driver", "shim")])
def test_when_all_are_told_to_stop_one_stays_until_the_last_unprepare(node, commands):
    processes = {"driver": node.driver()} | ({"shim": node.shim()} if "shim" in commands else {})
    claim, never_seen = node.running("job", "gpu-0"), Claim("u1", "default", "never-seen")
    node.kubelet.remember(never_seen)
    if "driver" not in commands:
        processes.pop("driver").kill()
    for process in processes.values():
        process.popen.terminate()

    def staying():
        return [process for process in processes.values() if not process.has_exited]

    eventually(lambda: len(staying()) == 1, "all but one to leave")
    (last,) = staying()
    says(last, f"staying until these claims are released: default/job ({claim.uid}), default/never-seen (u1)")
    node.unprepare(claim)
    says(last, "staying until these claims are released: default/never-seen (u1)")
    node.unprepare(never_seen)
    assert exits(last) == 0
    assert nothing_is_left(node)


def test_the_drain_falls_back_on_the_holds_and_needs_no_api(node):
    driver = node.driver()
    claim = node.running("job", "gpu-0")
    node.paths.kubelet_checkpoint.write_text("a format from the future")
    node.api.interfere = lambda *_: 403
    driver.popen.terminate()
    says(driver, f"staying until these claims are released: {claim.uid}")
    with node.kubelet.connect() as plugin:
        plugin.unprepare([claim])
    assert exits(driver) == 0


def test_a_claim_that_arrives_at_the_last_moment_is_waited_for(node):
    driver, late = node.driver(), Claim("u1", "default", "late")
    deleting = threading.Event()
    # The slice is deleted after the look that finds no unprepare pending, and before the registration goes.
    node.api.interfere = lambda method, _: (
        (node.kubelet.remember(late) or deleting.set()) if method == "DELETE" else None
    )
    driver.popen.terminate()
    deleting.wait()
    says(driver, "staying until these claims are released: default/late")
    eventually(lambda: node.in_front() and node.kubelet.endpoints.keys() == set(node.paths.registry.iterdir()))
    node.unprepare(late)
    assert exits(driver) == 0


def test_the_hook_returns_once_the_process_has_drained(node):
    driver = node.driver()
    claim = node.running("job", "gpu-0")
    hook = node.start("drain")
    says(driver, "staying until")
    assert not hook.has_exited
    node.unprepare(claim)
    assert (exits(hook), exits(driver)) == (0, 0)


def test_a_foreign_plugin_under_our_name_wins_while_it_lives(node):
    port = free_port()
    driver, shim = node.driver("--patience=1"), node.shim("--patience=1", f"--probe-port={port}")
    theirs = node.api.items("resourceslices")[0] | {"metadata": {"name": "theirs"}}
    with foreign_plugin(node.paths.registry / "other.sock", "disk.example.com"):
        with foreign_plugin(node.paths.registry / "theirs.sock", "gpu.nvidia.com"):
            node.api.put("resourceslices", theirs)
            says(shim, "stepping aside")
            says(driver, "offering no GPUs: another plugin serves gpu.nvidia.com")
            eventually(lambda: not node.in_front(), "our registration to go")
            eventually(lambda: [s["metadata"]["name"] for s in node.api.items("resourceslices")] == ["theirs"])
        eventually(lambda: node.in_front() == "shim", "our registration to return")


def test_rescue_refuses_while_the_driver_lives(node):
    with foreign_plugin(node.paths.registry / "theirs.sock", "gpu.example.com"):
        rescue = node.start("rescue", "--on-node", "--driver-name=gpu.example.com")
        assert exits(rescue) == 1
    assert "gpu.example.com is alive on node" in rescue.log
    node.shim()
    assert exits(node.start("rescue", "--on-node", "--driver-name=gpu.nvidia.com")) == 1


def test_no_call_is_lost_while_shims_replace_each_other(node):
    node.driver()
    shim, done = node.shim(), threading.Event()
    with node.kubelet.connect() as connection, ThreadPoolExecutor() as threads:

        def call_without_pause():
            answered = []
            while not done.is_set():
                answered.append(connection.unprepare([], 60) == {})
            return answered

        callers = [threads.submit(call_without_pause) for _ in range(3)]
        try:
            for _ in range(3):
                old, shim = shim, node.shim()
                old.popen.terminate()
                assert exits(old) == 0
        finally:
            done.set()
        assert {answered for caller in callers for answered in caller.result()} == {True}


def test_a_driver_that_is_overtaken_before_it_has_published_still_turns_ready(node):
    port = free_port()
    node.api.interfere = lambda method, _: 500 if method == "POST" else None
    first = node.start("serve", "--fake-gpus=1", f"--probe-port={port}")
    says(first, "answered 500")
    node.start("serve", "--fake-gpus=1")
    says(first, "no longer the active driver")
    assert probe(port, "/readyz")[0] == 503
    node.api.interfere = lambda *_: None
    eventually(lambda: probe(port, "/readyz")[0] == 200, "readiness")


def test_a_shim_may_retire_once_no_unprepare_is_pending_or_a_newer_one_stays(node):
    port, claim = free_port(), Claim("u1", "default", "job")
    node.shim("--patience=0", f"--probe-port={port}")
    eventually(lambda: probe(port, "/retirable")[0] == 200, "it to be retirable")
    node.kubelet.remember(claim)
    assert probe(port, "/retirable") == (503, "these claims are not released yet: default/job (u1)")
    node.shim()
    assert probe(port, "/retirable")[0] == 200


def test_a_drain_does_not_leave_for_a_foreign_plugin_that_has_died(node):
    shim = node.shim("--patience=300")
    node.kubelet.remember(Claim("u1", "default", "job"))
    with foreign_plugin(node.paths.registry / "theirs.sock", "gpu.nvidia.com"):
        eventually(lambda: not node.in_front(), "our registration to go")
    shim.popen.terminate()
    says(shim, "staying until")


def test_a_drain_ends_in_order_on_a_read_only_disk(node):
    shim = node.shim()
    with read_only(node.paths.run):
        shim.popen.terminate()
        assert exits(shim) == 0
    assert list(node.paths.registry.iterdir()) == []


def test_unprepares_are_answered_while_nobody_reads_the_log(node):
    command = [sys.executable, "-m", "draplugin", "shim", "--node-name=n", f"--cdi-dir={node.paths.cdi_dir}"]
    command += [f"--kubelet-dir={node.paths.kubelet_dir}", f"--kubeconfig={node.kubeconfig}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as shim:
        try:
            with node.kubelet.connect() as plugin:
                assert len(plugin.unprepare([Claim(f"{n:0100}") for n in range(2000)])) == 2000
        finally:
            shim.kill()


def test_rescue_that_cannot_read_the_kubelets_state_says_so_and_answers_all_the_same(node):
    node.paths.kubelet_checkpoint.unlink()
    says(node.start("rescue", "--on-node", "--driver-name=gpu.nvidia.com"), "cannot tell which claims are stuck")
    with node.kubelet.connect() as plugin:
        assert plugin.unprepare([Claim("u1")]) == {"u1": ""}


def test_after_a_call_that_outlasted_a_handover_the_kubelet_is_made_to_connect_again(node):
    driver, old = node.driver(), node.shim("--patience=120")
    claim = node.allocate("job", "gpu-0")
    with frozen(driver), node.preparing(claim) as prepare:
        eventually(node.held, "the call")
        new = node.shim("--patience=120")
        # The old shim sends its GOAWAY after 20 s, and soon after that stops listening.
        eventually(lambda: len(list(node.paths.run.glob("shim-*.0"))) == 1, "the GOAWAY")
        driver.popen.send_signal(signal.SIGCONT)
        assert prepare.result().error == ""
    says(new, "had the kubelet connect again")
    node.unprepare(claim)
    assert (len(node.kubelet.history), "connect again" in old.log) == (1, False)
