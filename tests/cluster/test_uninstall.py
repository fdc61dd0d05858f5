"""The driver is removed, in every way that people remove things, while GPU pods run."""

import pytest
import yaml

from tests.cluster.install import NAMESPACE, TASKS
from tests.cluster.test_node_trouble import container_id
from tests.cluster.workloads import PODS, Pod
from tests.waiting import eventually

JOBS = "/apis/batch/v1/namespaces/default/jobs"


def test_after_helm_uninstall_pods_go_jobs_finish_and_then_nothing_is_left(cluster, install, workloads):
    at_once, much_later = workloads.several_running(2)
    spec = workloads.spec(script="until [ -e /done ]; do sleep 0.2; done", restartPolicy="Never")
    cluster.request("POST", JOBS, {"metadata": {"name": "job"}, "spec": {"template": {"spec": spec}}})
    (job_pod,) = eventually(lambda: cluster.items(f"{PODS}?labelSelector=job-name"), "the Job's pod")
    job_pod = Pod(workloads, job_pod["metadata"]["name"]).wait_until_running()

    install.uninstall()
    assert [pod for pod in cluster.items("/api/v1/pods") if "deletionTimestamp" in pod["metadata"]] == []
    at_once.delete().goes()
    cluster.attempt("kubectl", "exec", job_pod.name, "--", "touch", "/done")
    eventually(lambda: cluster.get(f"{JOBS}/job")["status"].get("succeeded"), "the Job to complete")
    install.says("retirer", f"on node1, these claims are not released yet: default/{much_later.name}")
    assert much_later.gpu_nodes()
    # The driver's pod and its log have gone, and the node still knows.
    status, shown = cluster.attempt("draplugin", "status", "--node=node1", "--journal=100")
    assert (status, "No driver is running" in shown, f"prepared claim default/{at_once.name}" in shown) == (
        3,
        True,
        True,
    )
    much_later.delete().goes()
    install.wait_until_nothing_is_left()


def test_after_helm_uninstall_pods_go_when_the_shim_is_killed_or_the_node_reboots(cluster, install, workloads):
    first, second = workloads.several_running(2)
    install.uninstall()
    install.signal("KILL", "shim")
    first.delete().goes()
    cluster.reboot()
    second.delete().goes()
    install.wait_until_nothing_is_left()


def test_a_new_install_adopts_the_claims_and_keeps_its_shim(cluster, install, workloads):
    pod, whole = workloads.running(), install.objects()
    shim = install.pids("shim")
    install.uninstall()
    install.says("retirer", "these claims are not released yet")
    install.install()
    assert install.pids("shim") == shim
    assert workloads.running().devices() != pod.devices()
    pod.delete().goes()
    workloads.clear()

    # And again, this time just as the retirer has begun to remove things.
    install.uninstall()
    install.says("retirer", "deleted daemonsets/draplugin-shim")
    install.install()
    pod = workloads.running()

    def without_pods(objects):
        return [name for name in objects if not name.startswith("Pod/")]

    assert without_pods(install.objects()) == without_pods(whole)
    with install.kept_down("driver"):
        pod.delete().goes()


def test_the_shim_makes_way_for_another_vendors_plugin_and_retires(cluster, install, workloads):
    pod = workloads.running()
    theirs = {"metadata": {"name": "theirs"}, "spec": install.slices()[0]["spec"]}
    install.uninstall()
    socket = f"{cluster.kubelet_dir}/plugins_registry/theirs.sock"
    with cluster.background("python", "-m", "tests.foreign_plugin", socket, "gpu.nvidia.com") as log:
        cluster.request("POST", f"/apis/{cluster.resource_api}/resourceslices", theirs)
        install.says("shim", "stepping aside")
        eventually(lambda: not install.objects(), "everything to retire", interval=1)
        assert [found["metadata"]["name"] for found in install.slices()] == ["theirs"]
        pod.delete()
        eventually(lambda: pod.get() is None, "the pod to go")
        assert f"released {pod.name}" in log.read_text()
    cluster.request("DELETE", f"/apis/{cluster.resource_api}/resourceslices")
    for file in pod.files():
        file.unlink()


@pytest.mark.repeat
def test_a_release_of_another_name_takes_over_and_its_pods_are_not_evicted(cluster, install, workloads):
    pod = workloads.running()
    install.uninstall()
    # With its retirer stopped, the old release stays for the command to find.
    cluster.run("kubectl", "-n", NAMESPACE, "scale", "deployment/draplugin-retirer", "--replicas=0")
    install.helm("install", "successor", "charts/draplugin", *install.values())
    eventually(lambda: len(install.pids("shim")) == 2 and install.offered(), "the successor")
    assert "Nothing of draplugin in namespace draplugin is left" in cluster.run("draplugin", "uninstall", "--evict")
    assert "deletionTimestamp" not in pod.get()["metadata"]
    pod.delete().goes()
    install.helm("uninstall", "successor")
    cluster.run("draplugin", "uninstall")


def delete_the_namespace(cluster, chart):
    chart.install()
    yield
    cluster.request("DELETE", f"/api/v1/namespaces/{NAMESPACE}")
    yield
    touch = {"metadata": {"annotations": {"look": "again"}}}
    cluster.request("PATCH", f"/api/v1/namespaces/{NAMESPACE}", touch)
    eventually(lambda: not cluster.get(f"/api/v1/namespaces/{NAMESPACE}"), "the namespace to go")
    cluster.run("kubectl", "delete", "deviceclass", "gpu.nvidia.com", "mig.nvidia.com")
    yield


def delete_templated_objects_rbac_first(cluster, chart):
    manifest = chart.template()
    cluster.attempt("kubectl", "create", "namespace", NAMESPACE)
    cluster.run("kubectl", "apply", "-f", "-", input=manifest)
    chart.wait_until_ready()
    yield
    objects = sorted(filter(None, yaml.safe_load_all(manifest)), key=lambda item: item["kind"] == "DaemonSet")
    cluster.run("kubectl", "delete", "--wait=false", "-f", "-", input=yaml.safe_dump_all(objects))
    yield
    yield


def remove_the_node_label(cluster, chart):
    cluster.run("kubectl", "label", "node", "node1", "gpus=here")
    chart.install("nodeSelector.gpus=here")
    yield
    cluster.run("kubectl", "label", "node", "node1", "gpus-")
    yield
    yield


def uninstall_with_no_shim(cluster, chart):
    chart.install("shim.enabled=false")
    yield
    chart.helm("uninstall", "draplugin")
    yield
    yield


@pytest.mark.parametrize(
    "removal",
    [
        pytest.param(delete_the_namespace, marks=pytest.mark.repeat),
        delete_templated_objects_rbac_first,
        pytest.param(remove_the_node_label, marks=pytest.mark.repeat),
        uninstall_with_no_shim,
    ],
)
def test_one_pod_drains_says_for_what_and_exits_after_the_last_claim(cluster, chart, workloads, removal):
    steps = removal(cluster, chart)
    next(steps)  # Install.
    first, last = workloads.several_running(2)
    next(steps)  # Remove.

    def ours():
        return chart.pods("driver") + chart.pods("shim")

    eventually(lambda: ["deletionTimestamp" in pod["metadata"] for pod in ours()] == [True], "one pod to drain")
    first.delete().goes()
    chart.says(None, f"staying until these claims are released: default/{last.name}")
    last.delete().goes()
    eventually(lambda: not ours(), "the draining pod to exit")
    assert chart.files() == []
    next(steps)  # Clear up.
    cluster.request("DELETE", f"/apis/{cluster.resource_api}/resourceslices")


@pytest.mark.repeat
def test_a_pod_that_freezes_in_its_drain_is_stood_in_for(chart, workloads):
    chart.install("shim.enabled=false")
    pod = workloads.running()
    chart.helm("uninstall", "draplugin")
    chart.says("driver", "staying until")
    chart.signal("STOP", "driver")
    eventually(lambda: chart.in_front() == "shim", "a stand-in to take over")
    pod.delete()
    eventually(lambda: pod.get() is None and not chart.pods(), "the pod, and then the frozen one, to go")


@pytest.mark.repeat
def test_the_last_pod_outlives_a_stall_a_crash_and_a_freeze_during_its_drain(chart, workloads):
    chart.install("shim.enabled=false")
    first, second, last = workloads.several_running(3)
    chart.helm("uninstall", "draplugin")
    chart.says("driver", "staying until")
    (driver,) = chart.pids("driver")
    task = chart.node.path(f"{TASKS}/{container_id(first).rpartition('/')[2]}")
    assert task.exists()
    chart.signal("STOP", "driver")
    first.delete()
    # The pod's status may wait for the unprepare.
    eventually(lambda: not task.exists(), "its container to stop")
    chart.signal("CONT", "driver")
    first.goes()
    assert chart.pids("driver") == [driver]

    chart.signal("KILL", "driver")
    second.delete().goes()
    crashed = chart.pids("drain --stand-in")
    chart.signal("STOP", "drain --stand-in")
    eventually(lambda: chart.pids("drain --stand-in") not in ([], crashed), "the next stand-in")
    last.delete().goes()
    eventually(lambda: not chart.pods(), "the draining pod to exit")
    assert chart.files() == []
    # With no shim there is no retirer, so the right to delete the slice went with the release.
    chart.cluster.request("DELETE", f"/apis/{chart.cluster.resource_api}/resourceslices")


def test_draplugin_uninstall_shows_the_pods_and_evicts_only_when_told_and_allowed(cluster, install, workloads):
    free, guarded = workloads.running(), workloads.running(labels={"guarded": "yes"})
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"guarded": "yes"}}}
    cluster.request("POST", budgets, {"metadata": {"name": "guard"}, "spec": spec})
    assert cluster.attempt("draplugin", "uninstall", "--evict") == (
        1,
        "draplugin: draplugin/draplugin is still installed: run 'helm uninstall' first\n",
    )
    install.uninstall()

    status, output = cluster.attempt("draplugin", "uninstall")
    assert status == 1
    assert all(f"default/{pod.name} on node1\n" in output for pod in (free, guarded))
    assert install.pods("shim")

    with cluster.background("draplugin", "uninstall", "-n", NAMESPACE, "--evict") as log:
        eventually(lambda: "1 of 2 pods have gone" in log.read_text(), "the first eviction")
        assert f"default/{guarded.name}: waiting for its PodDisruptionBudget" in log.read_text()
        assert "deletionTimestamp" not in guarded.get()["metadata"]
        cluster.request("DELETE", f"{budgets}/guard")
        eventually(lambda: "Nothing of draplugin in namespace draplugin is left" in log.read_text(), "the end")
    install.wait_until_nothing_is_left()


def test_the_nodes_condition_goes_with_its_value_and_with_an_uninstall(cluster, chart, workloads):
    def condition():
        conditions = cluster.get("/api/v1/nodes/node1")["status"]["conditions"]
        return [each["status"] for each in conditions if each["type"] == "GPUUnhealthy"]

    chart.install("health.nodeCondition=true")
    pod = workloads.running(workloads.only("gpu-0"))
    chart.on_node("fake", "xid", "gpu-1", "119")
    eventually(lambda: condition() == ["True"], "the condition")
    chart.upgrade()
    eventually(lambda: not condition(), "the condition to go")
    chart.upgrade("health.nodeCondition=true")
    eventually(lambda: condition() == ["True"], "the condition to return")
    chart.uninstall()
    eventually(lambda: not condition(), "the condition to go while a pod runs")
    pod.delete().goes()
    chart.wait_until_nothing_is_left()
