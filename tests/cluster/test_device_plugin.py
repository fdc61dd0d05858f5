"""Beside a device plugin, and after it: no GPU is booked twice, and its pods run on."""

import json

import pytest

from tests.cluster.device_plugin import FOLDER, DevicePlugin, allocatable, gpus_of, uuids
from tests.cluster.install import GPUS
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("never_used_again")
NAMES = [f"gpu-{number}" for number in range(GPUS)]
PAST_THE_EXPIRY_SECONDS = 420


def names_of(cluster, pod):
    return {NAMES[uuids(cluster).index(uuid.partition("::")[0])] for uuid in gpus_of(pod)}


def offers(install, names):
    eventually(lambda: set(install.offered()) == set(names), f"{sorted(names)} to be offered")


def restarts_of(pod):
    return pod.get()["status"]["containerStatuses"][0]["restartCount"]


def restart_container(pod):
    before = restarts_of(pod)
    eventually(lambda: pod.cluster.attempt("kubectl", "exec", pod.name, "--", "true")[0] == 0, "the kubelet to answer")
    pod.cluster.attempt("kubectl", "exec", pod.name, "--", "kill", "1")

    def runs_again():
        return restarts_of(pod) > before and "running" in pod.get()["status"]["containerStatuses"][0]["state"]

    eventually(runs_again, f"{pod.name} to restart")


def kubelets_file(cluster):
    return json.loads(cluster.path(f"{FOLDER}/kubelet_internal_checkpoint").read_text())["Data"]


def test_a_device_plugin_costs_the_gpus_that_it_offers_and_then_those_that_its_pods_have(cluster, chart, workloads):
    replicas = [f"{uuid}::{number}" for uuid in uuids(cluster)[:3] for number in range(2)]
    plugin = DevicePlugin(cluster, {cluster: replicas}, "nvidia.com/gpu.shared")
    plugin.install()
    DevicePlugin(cluster, {cluster: ["0", "1"]}, "rdma/gpu_fabric", name="rdma").install()
    old = workloads.limited(resource="nvidia.com/gpu.shared").wait_until_running()
    ending = workloads.limited(4, "nvidia.com/gpu.shared", restartPolicy="Never").wait_until_running()
    (kept,), held = names_of(cluster, old), names_of(cluster, old) | names_of(cluster, ending)
    chart.install("health.autoReset=true", "health.pollSeconds=1")
    assert chart.offered() == NAMES[3:]

    plugin.uninstall()
    chart.says("shim", "holding the place of the device plugin for nvidia.com/gpu.shared")
    eventually(lambda: "held by pod default/" in str(chart.slices()) and "offered by" not in str(chart.slices()))
    offers(chart, set(NAMES) - held)
    cluster.attempt("kubectl", "exec", ending.name, "--", "kill", "1")
    offers(chart, set(NAMES) - {kept})
    for command in ("status", "top"):
        assert f"default/{old.name}" in cluster.attempt("draplugin", command, "-o", "wide")[1]

    cluster.stop("kubelet")
    chart.signal("KILL", "driver")
    cluster.start("kubelet")
    chart.says("driver", "is now the active driver", times=2)
    chart.wait_until_ready()
    offers(chart, set(NAMES) - {kept})
    waiting = workloads.create(workloads.only(kept))
    assert f"default/{old.name}" in cluster.attempt("draplugin", "why", waiting.name)[1]

    chart.on_node("fake", "xid", kept, "48")
    eventually(lambda: any("is Unhealthy" in event for event in old.events()), "the old pod to be told")
    eventually(
        lambda: (
            f"it will be reset, but it is held by pod default/{old.name}" in chart.on_node("gpu", "list", "-o", "json")
        )
    )
    assert restarts_of(old) == 0
    assert f"default/{old.name}" in cluster.run("draplugin", "gpu", "drain", kept, "--node=node1")
    old.goes()
    cluster.run("draplugin", "gpu", "uncordon", kept, "--node=node1")
    assert waiting.wait_until_running().devices() == [kept]
    assert f"default/{old.name}" in chart.on_node("gpu", "history", kept, "-o", "json")


@pytest.mark.repeat
@pytest.mark.gates(since=36)
@pytest.mark.timeout(1500)
def test_long_after_the_plugin_has_gone_old_containers_restart_and_new_pods_start(cluster, install, workloads):
    plugin = DevicePlugin(cluster, {cluster: uuids(cluster)})
    plugin.install()
    offers(install, [])
    old = workloads.limited(3).wait_until_running()
    held = names_of(cluster, old)
    # Another resource has no placeholder, and so shows when the five minutes are over.
    (clock := DevicePlugin(cluster, {cluster: ["tick"]}, "example.com/clock", name="clock")).install()
    plugin.uninstall()
    offers(install, set(NAMES) - held)
    clock.uninstall()
    first = workloads.limited().wait_until_running()
    with install.kept_down("driver"):
        eventually(
            lambda: "example.com/clock" not in kubelets_file(cluster)["RegisteredDevices"],
            "the kubelet to forget a plugin",
            seconds=PAST_THE_EXPIRY_SECONDS,
            interval=2,
        )
        restart_container(old)
        restart_container(first)
    install.wait_until_ready()
    cluster.stop("kubelet")
    cluster.start("kubelet")
    restart_container(old)
    rest = workloads.limited(GPUS - 4).wait_until_running()
    assert sorted([*held, *first.devices(), *rest.devices()]) == NAMES

    for pod in (first, rest):
        pod.delete().goes()
    plugin.install()
    offers(install, [])
    assert names_of(cluster, workloads.limited(GPUS - 3).wait_until_running()) == set(NAMES) - held


@pytest.mark.repeat
@pytest.mark.gates(since=34)
def test_before_1_36_the_resource_that_a_plugin_has_left_goes_from_the_node(cluster, chart, workloads):
    if cluster.minor >= 36:
        pytest.skip("this scheduler does not mind it")
    chart.install("deviceClass.extendedResourceGate=true")
    with DevicePlugin(cluster, {cluster: uuids(cluster)}).installed():
        workloads.limited().wait_until_running().delete().goes()
    offers(chart, NAMES)
    pod = workloads.limited()
    assert "device plugin" in cluster.attempt("draplugin", "why", pod.name)[1]
    eventually(lambda: allocatable(cluster) is None, "the resource to go", seconds=PAST_THE_EXPIRY_SECONDS, interval=2)
    pod.nudge()
    assert len(pod.wait_until_running().gpu_nodes()) == 1
