"""The driver or the shim dies, hangs or is replaced while GPU pods run."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.bench.calls import Calls
from tests.cluster.install import NAMESPACE
from tests.cluster.workloads import PODS
from tests.waiting import eventually


def restarts(install, part):
    return install.pods(part)[0]["status"]["containerStatuses"][0]["restartCount"]


def is_held(install, pod):
    return any((install.state / f"claims/{claim['metadata']['uid']}.hold").exists() for claim in pod.claims())


def test_control_with_nobody_to_answer_the_pod_sticks(install, workloads):
    pod = workloads.running()
    with install.kept_down("driver", "shim"):
        pod.delete()
        eventually(lambda: sum(pod.name in line for line in workloads.failed_calls()) >= 2, "unprepares to fail")
        assert "deletionTimestamp" in pod.get()["metadata"]
    pod.goes()


def test_with_the_driver_dead_and_its_image_gone_pods_go_and_so_do_the_slices(install, workloads):
    soon, later = workloads.several_running(2)
    with install.kept_down("driver"):
        soon.delete().goes()
        # Scheduled on the stale slice, and never started.
        unstarted = workloads.create()
        unstarted.wait_for(lambda: "driver is running on node node1" in str(unstarted.events()), "to be refused")
        eventually(lambda: not install.slices(), "the slices to go")
        unstarted.delete().goes()
        later.delete().goes()
        assert install.pids("driver") == []


@pytest.mark.repeat
def test_with_the_driver_crash_looping_pods_go_and_so_do_the_slices(cluster, install, workloads):
    pod = workloads.running()
    # With a file where its fake hardware belongs, the driver exits at every start.
    hardware = install.state.with_name("draplugin-fake")
    aside = hardware.rename(hardware.with_name("aside"))
    hardware.touch()
    install.signal("KILL", "driver")
    eventually(lambda: "CrashLoopBackOff" in str(install.pods("driver")), "a crash loop")
    pod.delete().goes()
    eventually(lambda: not install.slices(), "the slices to go")
    hardware.unlink()
    aside.rename(hardware)


def test_with_the_driver_frozen_pods_go_even_in_mid_prepare_and_it_is_restarted(install, workloads):
    pod, claim = workloads.running(), workloads.claim()
    install.signal("STOP", "driver")
    preparing = workloads.create(claim)
    preparing.wait_for(lambda: is_held(install, preparing), "to be in its prepare")
    for deleted in (pod.delete(), preparing.delete()):
        deleted.goes()
    eventually(lambda: restarts(install, "driver"), "the driver to be restarted")
    assert workloads.running(claim).gpu_nodes()


@pytest.mark.repeat
def test_a_prepare_that_wakes_after_its_unprepare_leaves_nothing(install, workloads):
    claim = workloads.claim()
    install.signal("STOP", "driver")
    pod = workloads.create(claim)
    pod.wait_for(lambda: is_held(install, pod), "to be in its prepare")
    pod.delete()
    eventually(lambda: pod.get() is None, "the pod to go")
    install.cluster.attempt("kill", "-CONT", *install.pids("driver"))
    eventually(install.offered, "the driver to be back")
    pod.goes()
    assert workloads.running(claim).gpu_nodes()


@pytest.mark.repeat
def test_a_pod_goes_while_50_other_prepares_are_held(cluster, install, workloads):
    cluster.run("kubectl", "-n", NAMESPACE, "set", "env", "ds/draplugin-shim", "DRAPLUGIN_PATIENCE=600")
    install.wait_until_ready()
    pod, shared, (shim,) = workloads.running(), workloads.claim(), install.pids("shim")

    def threads():
        return len(list(cluster.path(f"/proc/{shim}/task").iterdir()))

    with install.kept_down("driver"):
        idle = threads()
        # Each pod of a claim that is not prepared yet makes a call of its own, and each held call has a thread.
        for _ in range(60):
            cluster.request("POST", PODS, {"metadata": {"generateName": "held-"}, "spec": workloads.spec(shared)})
        eventually(lambda: threads() >= idle + 50, "50 prepares to be held")
        pod.delete().goes()
        workloads.clear()


def test_with_the_shim_dead_the_driver_takes_over(install, workloads):
    pod = workloads.running()
    with install.kept_down("shim"):
        pod.delete().goes()
        assert workloads.running().gpu_nodes()
        assert install.in_front() == "driver"


@pytest.mark.repeat
def test_with_the_shim_frozen_the_driver_takes_over(install, workloads):
    pod = workloads.running()
    install.signal("STOP", "shim")
    pod.delete()
    eventually(lambda: install.in_front() == "driver", "the driver to take over")
    pod.goes()
    assert workloads.running().gpu_nodes()
    eventually(lambda: restarts(install, "shim"), "the shim to be restarted")


def test_a_pod_that_starts_while_the_driver_is_down_waits_for_it_and_does_not_fail(install, workloads):
    with install.kept_down("driver"):
        pod = workloads.create()
        pod.wait_for(lambda: is_held(install, pod), "to be held")
    pod.wait_until_running()
    assert [line for line in workloads.failed_calls() if f'/{pod.name}"' in line] == []


@pytest.mark.gates(since=34)
def test_a_handover_in_the_middle_of_a_call_leaves_the_kubelet_knowing_that_it_is_connected(
    cluster, install, workloads
):
    other, (driver,), (old,) = workloads.running(), install.pids("driver"), install.pids("shim")
    cluster.run("kill", "-STOP", driver)
    pod = workloads.create()
    pod.wait_for(lambda: is_held(install, pod), "to be in its prepare")
    install.restart("shim")
    install.says("shim", "took over the kubelet from shim")
    other.delete()
    eventually(lambda: other.get() is None, "a call beside the held one")
    cluster.run("kill", "-CONT", driver)
    pod.wait_until_running()
    eventually(lambda: old not in install.pids("shim"), "the old shim to exit")

    # If not, it wipes the node's slices 30 s later.
    def last_word():
        return re.findall(r'"Connection changed".* connected=(\w+)', (cluster.home / "kubelet.log").read_text())[-1]

    eventually(lambda: last_word() == "true", "the kubelet to be connected", seconds=25)


def test_rollouts_under_churn_lose_no_call_and_no_slice(cluster, install, workloads):
    steady, (slice_before,) = workloads.running(), install.slices()
    failed_hooks = f"/api/v1/namespaces/{NAMESPACE}/events?fieldSelector=reason%3DFailedPreStopHook"
    cluster.request("DELETE", failed_hooks)  # Those of earlier tests.
    failures_before, done = workloads.failed_calls(), threading.Event()

    def churn():
        cycles = 0
        while not done.is_set():
            workloads.running().delete().goes()
            cycles += 1
        return cycles

    with ThreadPoolExecutor() as threads:
        churning = [threads.submit(churn) for _ in range(2)]
        try:
            for roll in (
                lambda: install.upgrade("image.tag=shim", "shim.image.tag=driver"),
                lambda: install.helm("rollback", "draplugin"),
                lambda: cluster.run("kubectl", "-n", NAMESPACE, "rollout", "restart", "ds/draplugin-driver"),
                lambda: cluster.run("kubectl", "-n", NAMESPACE, "rollout", "restart", "ds/draplugin-shim"),
            ):
                before = install.pids("driver") + install.pids("shim")
                roll()
                install.wait_until_ready()
                assert install.pids("driver") + install.pids("shim") != before
        finally:
            done.set()
        assert all(thread.result() for thread in churning)
    assert workloads.failed_calls() == failures_before
    assert install.slices() == [slice_before]
    assert cluster.items(failed_hooks) == []
    steady.delete().goes()


@pytest.mark.repeat
def test_no_call_that_crosses_a_handover_is_lost(install, workloads):
    """A kubelet calls too seldom to meet that moment in a test. This fails without the GOAWAY of kubelet/server.py."""
    done = threading.Event()
    with Calls(install, workloads, None).plugin() as connection, ThreadPoolExecutor() as threads:

        def call_without_pause():
            while not done.is_set():
                assert connection.unprepare([], 60) == {}

        callers = [threads.submit(call_without_pause) for _ in range(3)]
        try:
            for _ in range(3):
                old = install.pids("shim")
                install.restart("shim")
                eventually(lambda old=old: set(old).isdisjoint(install.pids("shim")), "the old shim to exit")
                install.wait_until_ready()
        finally:
            done.set()
        assert [caller.result() for caller in callers] == [None] * 3
