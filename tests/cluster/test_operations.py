"""Things that operators do, or that happen to their clusters, while GPU pods run."""

import json
import shutil

import pytest

from tests.cluster.asking import ask, detail, stuck
from tests.cluster.install import NAMESPACE, is_ready
from tests.fast.driver.test_config import gpu_config
from tests.harness import images
from tests.waiting import eventually

LONG_TIME_SLICE = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": gpu_config("Long")}}]


def test_pods_go_and_start_after_the_plugin_registry_is_made_anew(cluster, install, workloads):
    pod = workloads.running()
    cluster.stop("kubelet")
    shutil.rmtree(cluster.path(f"{cluster.kubelet_dir}/plugins_registry"))
    cluster.start("kubelet")
    for part in ("driver", "shim"):
        install.says(part, "plugins_registry was replaced")
    pod.delete().goes()
    install.wait_until_ready()
    new = workloads.create()
    new.wait_for(lambda: new.get()["status"]["phase"] == "Running" or new.nudge(), "to run")


def test_a_driver_whose_service_account_was_made_anew_says_so_and_attracts_no_pods(cluster, chart, workloads):
    chart.install()
    accounts = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts"
    account = cluster.get(f"{accounts}/draplugin-driver")
    cluster.request("DELETE", f"{accounts}/draplugin-driver")
    kept = {key: account["metadata"][key] for key in ("name", "labels", "annotations")}
    cluster.request("POST", accounts, {"metadata": kept})

    def a_prepare_is_refused():
        """The server remembers a good token for some seconds."""
        pod = workloads.create()
        pod.wait_for(lambda: pod.get()["status"]["phase"] == "Running" or not chart.slices(), "to start or not")
        return pod if not chart.slices() else pod.delete().goes()

    waiting = eventually(a_prepare_is_refused, "the slices to be withdrawn")
    eventually(lambda: not is_ready(chart.pods("driver")[0]), "the driver to be unready")
    assert ask(cluster, "status")[0] == 3
    assert "delete the pod" in cluster.attempt("draplugin", "status", "--node=node1")[1]
    chart.restart("driver")
    chart.wait_until_ready()
    waiting.delete().goes()


def test_a_claim_with_a_config_gets_its_condition(cluster, chart, workloads):
    """This client's JSON has spaces, which the server keeps in the config."""
    if cluster.minor < 33:
        pytest.skip("devices have a status from Kubernetes 1.33")
    chart.install("fakeGpus.count=1")
    pod = workloads.running(workloads.claim(config=LONG_TIME_SLICE))

    def conditions():
        devices = pod.claims()[0]["status"].get("devices", [])
        return [(each["type"], each["status"], each["reason"]) for device in devices for each in device["conditions"]]

    eventually(lambda: conditions() == [("Healthy", "True", "Healthy")], "the condition")
    chart.on_node("fake", "fault", pod.devices()[0], "thermal")
    eventually(lambda: conditions() == [("Healthy", "True", "Degraded")], "its change")


def test_the_kubelets_early_unprepare_of_a_shared_claim_undoes_nothing_under_a_running_pod(cluster, chart, workloads):
    chart.install("fakeGpus.count=1")
    claim = workloads.claim(config=LONG_TIME_SLICE)
    running = workloads.running(claim)
    never_starts = workloads.create(
        claim,
        volumes=[{"name": "v", "secret": {"secretName": "missing"}}],
        containers=[workloads.spec(claim)["containers"][0] | {"volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
    )
    eventually(lambda: "missing" in str(never_starts.events()), "the mount to fail")
    never_starts.delete()
    eventually(lambda: never_starts.get() is None, "the pod to go")
    if "released claim" not in chart.log():
        pytest.skip("this kubelet does not have kubernetes#140212")
    eventually(lambda: not list(chart.state.glob("claims/*")), "the driver to take note of the unprepare")
    before = chart.pids("driver")
    chart.restart("driver")
    eventually(lambda: set(chart.pids("driver")).isdisjoint(before), "the driver to leave")
    chart.wait_until_ready()
    # An order is carried out only after the driver's loops have had a turn.
    chart.on_node("gpu", "cordon", "gpu-0")
    chart.on_node("gpu", "uncordon", "gpu-0")
    assert list(chart.hardware.time_slices().values()) == [3]

    cluster.attempt("kubectl", "exec", running.name, "--", "sh", "-c", "kill 1")
    assert "kubernetes#140212" in detail(stuck(cluster, {running.name: "kubelet-bug"}), running)
    eventually(lambda: not chart.hardware.time_slices(), "the time slice to be undone")


@pytest.mark.parametrize("second", ["a.example.com", pytest.param("z.example.com", marks=pytest.mark.repeat)])
def test_a_second_install_leaves_alone_the_gpus_that_the_first_has_given_away(cluster, chart, workloads, second):
    def offered():
        return [
            d["name"] for s in chart.slices() if s["spec"]["driver"] == second for d in s["spec"].get("devices", [])
        ]

    chart.install("fakeGpus.count=2")
    pod = workloads.running(workloads.only("gpu-1"))
    values = chart.values("fakeGpus.count=2", f"driverName={second}", "shim.enabled=false")
    chart.helm("install", "second", "charts/draplugin", "--set=deviceClass.extendedResourceName=", *values)
    chart.says("driver", "gpu-0 is Healthy: not offered: it is offered by the DRA driver")
    assert "gpu-1" not in offered()
    chart.helm("uninstall", "draplugin")
    eventually(lambda: offered() == ["gpu-0"], "the second install to offer the free GPU")
    pod.delete().goes()
    eventually(lambda: offered() == ["gpu-0", "gpu-1"], "and then both")
    chart.helm("uninstall", "second")
    chart.wait_until_nothing_is_left()
    shutil.rmtree(chart.state.parents[1] / second)


def test_the_retirer_stays_off_a_drained_node(cluster, install):
    cluster.run("kubectl", "drain", "node1", "--ignore-daemonsets", "--delete-emptydir-data")

    def is_unschedulable():
        return "Unschedulable" in json.dumps([pod["status"] for pod in install.pods("retirer")])

    try:
        eventually(is_unschedulable, "its replacement to wait")
    finally:
        cluster.run("kubectl", "uncordon", "node1")


@pytest.mark.usefixtures("never_rebooted")
@pytest.mark.repeat
def test_pods_run_and_go_through_an_upgrade_from_the_first_release_and_a_rollback(cluster, chart, workloads):
    chart.install_release(images.FIRST_RELEASE)
    failed_before = len(workloads.failed_calls())
    sliced, first = workloads.running(workloads.claim(config=LONG_TIME_SLICE)), workloads.running()
    (spare,) = sorted(set(chart.offered()) - {*sliced.devices(), *first.devices()})[-1:]
    chart.on_node("fake", "xid", spare, "119")
    eventually(lambda: spare not in chart.offered(), "the fault")
    assert "its driver is too old to report usage: node1" in cluster.attempt("draplugin", "top")[1]

    chart.upgrade()
    chart.wait_until_ready()
    second = workloads.running()
    first.delete().goes()
    chart.helm("rollback", "draplugin")
    chart.wait_until_ready()
    assert {pod["spec"]["containers"][0]["image"] for pod in chart.pods("driver")} == {images.FIRST_RELEASE}
    assert (spare in chart.offered(), list(chart.hardware.time_slices().values())) == (False, [3])
    # That version does not know these files, and leaves them for a later one to remove.
    for file in chart.state.glob("claims/*.metadata"):
        assert file.name.startswith(second.claims()[0]["metadata"]["uid"])
        file.unlink()
    for pod in (workloads.running(), second, sliced):
        assert pod.get()["status"]["containerStatuses"][0]["restartCount"] == 0
        pod.delete().goes()
    assert workloads.failed_calls()[failed_before:] == []
