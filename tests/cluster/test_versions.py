"""Pods that ask for nvidia.com/gpu, as each version of Kubernetes treats them, and clusters of mixed versions."""

import re
from contextlib import contextmanager

import pytest

from tests.cluster.asking import ask, checks, detail, fix, stuck
from tests.cluster.install import GPUS, NAMESPACE, Install
from tests.cluster.test_sharing import example
from tests.cluster.test_why import create
from tests.cluster.workloads import on
from tests.harness import images, tools
from tests.waiting import eventually

pytestmark = pytest.mark.versions
GATES = pytest.mark.gates(since=34)
QUOTAS = "/api/v1/namespaces/default/resourcequotas"


@contextmanager
def with_the_gates_on(node):
    """For a kubelet that is older than the control plane. Any other has them on already."""
    before = node.kubelet_gates
    if is_off := node.kubelet.minor < 36 and not before:
        node.restart_kubelet(node.kubelet, True)
    yield
    if is_off:
        node.restart_kubelet(node.kubelet, before)


def classes_with(cluster, resource="nvidia.com/gpu"):
    classes = cluster.items(f"/apis/{cluster.resource_api}/deviceclasses")
    return [each["metadata"]["name"] for each in classes if each["spec"].get("extendedResourceName") == resource]


def verdict_on_the_resource(cluster):
    check = checks(cluster, "--release=draplugin")[1]["extended-resource"]
    return f"{check['result']}: {check['detail']}"


@GATES
def test_a_pod_gets_its_gpu_or_waits_where_a_kubelet_lacks_the_gate(cluster, chart, workloads, pytestconfig):
    with with_the_gates_on(cluster), cluster.another_node(kubelet_gates=False) as old:
        there = Install(cluster, old)
        chart.install("fakeGpus.count=3", "deviceClass.extendedResourceGate=true")
        there.wait_until_ready()
        there.on_node("fake", "mig", "gpu-2", "1g.10gb")
        eventually(lambda: "gpu-2" not in there.offered(), "the MIG instance")
        for _ in range(3):
            placed = workloads.limited().wait_until_running()
            assert (placed.get()["spec"]["nodeName"], len(placed.gpu_nodes())) == ("node1", 1)
        whole, part = workloads.limited(), workloads.limited(resource="nvidia.com/mig-1g.10gb")
        answers = stuck(cluster, {whole.name: "no-free-device kubelet-too-old", part.name: "kubelet-too-old"})
        assert f"node2 (v{old.kubelet.version})" in detail(answers, part)
        assert verdict_on_the_resource(cluster).startswith("warn: node2: the kubelet has DRAExtendedResource off")
        assert len(workloads.running(**on(old)).gpu_nodes()) == 1
        classes = f"/apis/{cluster.resource_api}/deviceclasses"
        selectors = cluster.get(f"{classes}/gpu.nvidia.com")["spec"]["selectors"]
        own = {"metadata": {"name": "own"}, "spec": {"extendedResourceName": "a.io/gpu", "selectors": selectors}}
        cluster.request("POST", classes, own)
        assert "DeviceClass own takes any kubelet" in cluster.attempt("draplugin", "doctor")[1]
        cluster.request("DELETE", f"{classes}/own")

        old.restart_kubelet(tools.kubelet(pytestconfig.getoption("--k8s")), True)
        for pod in (whole, part):
            pod.wait_for(lambda pod=pod: pod.get()["status"]["phase"] == "Running" or pod.nudge(), "to run")
            assert len(pod.gpu_nodes()) == 1
        workloads.clear()


@GATES
def test_no_release_takes_the_name_unasked_and_fake_gpus_never_take_it_from_real_ones(cluster, chart, workloads):
    def second(*settings, verb="install"):
        values = chart.values("driverName=gpu.second.io", "nodeSelector.pool=none", "shim.enabled=false", *settings)
        return cluster.attempt("helm", "-n", NAMESPACE, verb, "second", "charts/draplugin", *values)

    def first(*settings):
        return cluster.attempt(
            "helm", "-n", NAMESPACE, "upgrade", "draplugin", "charts/draplugin", *chart.values(*settings)
        )

    ours, told = ["extended.gpu.nvidia.com"], "deviceClass.extendedResourceName=nvidia.com/gpu"
    with with_the_gates_on(cluster):
        chart.install()
        assert (second("fakeGpus.count=0")[0], classes_with(cluster)) == (0, ours)
        chart.helm("uninstall", "second")
        assert workloads.limited().wait_until_running().gpu_nodes()

        assert second("fakeGpus.count=0", told)[0] == 0
        assert verdict_on_the_resource(cluster).startswith("fail: release draplugin/draplugin: both DeviceClass")
        assert "fake GPUs may not take nvidia.com/gpu from DeviceClass extended.gpu.second.io" in first(told)[1]
        assert (first()[0], classes_with(cluster)) == (0, ["extended.gpu.second.io"])
        chart.helm("uninstall", "second")

        # The name moves from one class to the other, and the scheduler must not lose it on the way.
        gate = "deviceClass.extendedResourceGate=true"
        for settings, holder in (((), ours), (("deviceClass.sharedQuota=true", gate), ["gpu.nvidia.com"]), ((), ours)):
            assert (first(*settings)[0], classes_with(cluster)) == (0, holder)
            assert workloads.limited().wait_until_running().gpu_nodes()

        plugins = {"nvidia.com/gpu": "8"}
        cluster.request("POST", "/api/v1/nodes", {"metadata": {"name": "real"}, "status": {"capacity": plugins}})
        assert (first()[0], classes_with(cluster)) == (0, [])
        cluster.request("DELETE", "/api/v1/nodes/real")
        cluster.run("kubectl", "delete", "pods", "-A", "--force", "--field-selector=spec.nodeName=real")


@GATES
def test_the_name_moves_in_an_upgrade_from_the_last_release_and_back_in_a_rollback(cluster, chart, workloads):
    with with_the_gates_on(cluster):
        chart.install_release(images.LAST_RELEASE)
        pods = [workloads.limited().wait_until_running()]
        chart.upgrade()
        chart.wait_until_ready()
        assert classes_with(cluster) == ["extended.gpu.nvidia.com"]
        pods.append(workloads.limited().wait_until_running())
        chart.helm("rollback", "draplugin")
        chart.wait_until_ready()
        # The step in the changelog.
        cluster.run("kubectl", "annotate", "--overwrite", "deviceclass", "gpu.nvidia.com", "draplugin/retry=1")
        pods.append(workloads.limited().wait_until_running())
        assert len({node for pod in pods for node in pod.gpu_nodes()}) == 3
        for pod in pods:
            assert pod.get()["status"]["containerStatuses"][0]["restartCount"] == 0
            pod.delete().goes()


@pytest.mark.gates(since=36)
def test_why_has_the_scheduler_reminded_of_a_name_that_it_has_forgotten(cluster, install, workloads):
    classes = f"/apis/{cluster.resource_api}/deviceclasses"
    with with_the_gates_on(cluster):
        cluster.request(
            "POST", classes, {"metadata": {"name": "brief"}, "spec": {"extendedResourceName": "nvidia.com/gpu"}}
        )
        cluster.request("DELETE", f"{classes}/brief")
        pod = workloads.limited()
        cluster.run("sh", "-c", fix(stuck(cluster, {pod.name: "extended-resource-off"}), pod))
        assert workloads.limited().wait_until_running().gpu_nodes()


@pytest.mark.no_gates
@pytest.mark.parametrize("helm", [pytest.param(3, marks=pytest.mark.repeat), 4])
def test_doctor_notices_a_class_that_was_stored_while_the_gate_was_off(cluster, chart, workloads, helm):
    if cluster.minor < 34:
        pytest.skip("extendedResourceName came with Kubernetes 1.34")
    chart.install(major=helm)
    assert "extended-resource" not in checks(cluster)[1]
    cluster.restart_control_plane(gates=True)
    cluster.restart_kubelet(cluster.kubelet, True)
    assert re.match("warn: DeviceClass extended.gpu.nvidia.com.* has no extendedR", verdict_on_the_resource(cluster))
    chart.helm("upgrade", "draplugin", "charts/draplugin", *chart.values(), major=helm)
    eventually(lambda: verdict_on_the_resource(cluster).startswith("ok:"), "the name", interval=1)
    assert workloads.limited().wait_until_running().gpu_nodes()
    if cluster.minor >= 36:
        cluster.restart_kubelet(cluster.kubelet, None)  # The cluster now serves the tests that need no gate set.


@GATES
def test_a_quota_and_an_init_container(cluster, chart, workloads):
    def causes(name):
        return [cause["code"] for item in ask(cluster, "why", name)[1]["items"] for cause in item["causes"]]

    def limit(name, count):
        cluster.request("DELETE", QUOTAS)
        cluster.request("POST", QUOTAS, {"metadata": {"name": "gpus"}, "spec": {"hard": {name: count}}})
        eventually(lambda: cluster.get(f"{QUOTAS}/gpus")["status"].get("used"), "the quota to count")

    with with_the_gates_on(cluster):
        chart.install()
        small = workloads.limited(1, init=1).wait_until_running()
        large = workloads.limited(GPUS - 2, init=GPUS - 2)
        if cluster.minor < 35:
            answers = stuck(cluster, {small.name: "claim-unused", large.name: "no-matching-device"})
            assert (len(small.devices()), "needs 1 of nvidia.com/gpu and takes 2" in detail(answers, small)) == (
                2,
                True,
            )
            assert "needs 6 of nvidia.com/gpu and takes 12" in detail(answers, large)
        else:
            assert [len(pod.wait_until_running().devices()) for pod in (small, large)] == [1, GPUS - 2]
            stuck(cluster, {workloads.limited(2, init=GPUS).name: "no-free-device"})
        workloads.clear()

        limit("requests.nvidia.com/gpu", 1)
        template = {"metadata": {"labels": {"app": "two"}}, "spec": workloads.limited_spec(2)}
        body = {
            "metadata": {"name": "two"},
            "spec": {"selector": {"matchLabels": {"app": "two"}}, "template": template},
        }
        cluster.request("POST", "/apis/apps/v1/namespaces/default/deployments", body)
        eventually(lambda: causes("deploy/two") == ["quota-exceeded"], "the refusal", interval=1)
        two = workloads.template(workloads.request(count=2))
        workloads.running(two).delete().goes()
        if cluster.minor >= 36:
            chart.upgrade("deviceClass.sharedQuota=true")
        else:
            limit("gpu.nvidia.com.deviceclass.resource.k8s.io/devices", 1)
        claiming = create(workloads, "claiming", workloads.spec(two))
        assert "exceeded quota: gpus" in detail(stuck(cluster, {"claiming": "quota-exceeded"}), claiming)
        workloads.clear()

        chart.upgrade()
        limit("extended.gpu.nvidia.com.deviceclass.resource.k8s.io/devices", 0)
        stuck(cluster, {create(workloads, "limited", workloads.limited_spec()).name: "quota-exceeded"})
        cluster.request("DELETE", QUOTAS)


@GATES
def test_a_claim_for_all_devices_does_not_crash_the_scheduler_under_dynamic_mig(cluster, chart, workloads):
    chart.install("fakeGpus.count=2", "dynamicMig=true")
    scheduler = (cluster.home / "scheduler.pid").read_text()
    pod = workloads.running(workloads.template(workloads.request(allocationMode="All", count=None)))
    assert (len(pod.gpu_nodes()), (cluster.home / "scheduler.pid").read_text()) == (2, scheduler)
    has_no_counters = "consumesCounters" not in chart.devices()["gpu-0"]
    assert has_no_counters == ("scheduler" in checks(cluster)[1])


@GATES
def test_only_a_toleration_of_no_execute_spares_a_pod_and_the_monitor_has_one(cluster, chart, workloads):
    def tolerating(**effect):
        return workloads.running(workloads.only("gpu-0", tolerations=[{"operator": "Exists"} | effect]))

    chart.install("fakeGpus.count=2", "health.evict=true", "consumableShares=2")
    spared, evicted = tolerating(effect="NoExecute"), tolerating()
    chart.on_node("fake", "xid", "gpu-0", "48")
    eventually(
        lambda: "EvictionByGPUFailure" in cluster.run("kubectl", "events", f"--for=pod/{evicted.name}"), interval=1
    )
    evicted.goes()
    effect = "NoExecute" if cluster.minor >= 35 else "NoSchedule"
    eventually(lambda: chart.devices()["gpu-0"]["taints"][0]["effect"] == effect, f"the effect {effect}")
    workloads.running(workloads.only("gpu-1")).delete().goes()
    assert "deletionTimestamp" not in spared.get()["metadata"]
    spared.delete().goes()
    with example(workloads, "admin-access") as (monitor,):
        assert monitor.gpu_nodes() == ["nvidia0", "nvidia1"]
        assert "deletionTimestamp" not in monitor.get()["metadata"]
