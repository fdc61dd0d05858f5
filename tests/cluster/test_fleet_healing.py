"""Healing does less harm than the fault: the brake, PodDisruptionBudgets, and resets beside monitoring."""

import json

import pytest

from tests.cluster.healing import DEPLOYMENTS, HEALING, HEALING_ALL, running_pods
from tests.cluster.install import GPUS, NAMESPACE, Install
from tests.cluster.test_healing import WITH_AND_WITHOUT_GATES
from tests.cluster.workloads import PODS, Pod
from tests.waiting import eventually

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
DAEMONSETS = "/apis/apps/v1/namespaces/default/daemonsets"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
EXPORTER = "nvidia.com/gpu.deploy.dcgm-exporter"


def start(workloads, path, app, spec, **more):
    template = {"metadata": {"labels": {"app": app}}, "spec": spec}
    body = {"selector": {"matchLabels": {"app": app}}, "template": template} | more
    workloads.cluster.request("POST", path, {"metadata": {"name": app}, "spec": body})


def start_service(workloads, replicas, **budget):
    start(workloads, DEPLOYMENTS, "service", workloads.spec(), replicas=replicas)
    pods = running_pods(workloads, "service", count=replicas)
    spec = {"selector": {"matchLabels": {"app": "service"}}} | budget
    workloads.cluster.request("POST", BUDGETS, {"metadata": {"name": "service"}, "spec": spec})
    eventually(lambda: workloads.cluster.get(f"{BUDGETS}/service")["status"].get("currentHealthy") == replicas)
    return pods


def staying(pods):
    return [pod for pod in pods if (found := pod.get()) and "deletionTimestamp" not in found["metadata"]]


def brake(cluster, *arguments):
    return cluster.attempt("draplugin", "brake", *arguments)


def brake_checks(cluster):
    checks = json.loads(cluster.attempt("draplugin", "doctor", "-o", "json")[1])["checks"]
    return [check for check in checks if check["name"] == "brake"]


def is_granted_anew(lease, earlier):
    is_new = lease["metadata"]["uid"] != earlier["metadata"]["uid"]
    return is_new and "GPU-" in lease["metadata"]["annotations"].get("draplugin/granted", "")


def resets(*installs):
    """A fake GPU counts its power-on as one."""
    return sum(gpu.resets - 1 for install in installs for gpu in install.hardware.read().gpus)


@WITH_AND_WITHOUT_GATES
def test_a_storm_costs_no_more_than_the_brake_allows_and_one_value_puts_it_right(cluster, chart, workloads, gates):
    with cluster.another_node() as node2:
        installs, settings = [chart, Install(cluster, node2)], [*HEALING, "health.settleSeconds=3600"]
        chart.install(*settings)
        installs[1].wait_until_ready()
        replicas = start_service(workloads, 6, minAvailable=5)
        for install in installs:
            for number in range(GPUS):
                install.on_node("fake", "xid", f"gpu-{number}", "119")
        eventually(lambda: "wait for it: 15, on" in brake(cluster)[1], "the brake to keep back all but one")
        assert (brake(cluster)[0], "is engaged" in brake(cluster)[1]) == (1, True)
        eventually(lambda: resets(*installs) == 1, "the one failure that is always handled")
        eventually(lambda: all("its healing waits for" in str(each.slices()) for each in installs), "the reason")
        assert (len(staying(replicas)) >= 5, chart.offered(), installs[1].offered()) == (True, [], [])
        assert str([each.slices() for each in installs]).count("NoExecute") <= 1

        chart.upgrade(*settings, "health.xids.119=ignore")
        eventually(lambda: sum(len(each.offered()) for each in installs) == 2 * GPUS, "every GPU to be back")
        running_pods(workloads, "service", count=6)
        assert (len(staying(replicas)) >= 5, resets(*installs)) == (True, 1)
        eventually(lambda: not cluster.items(LEASES), "the nodes' requests to go")
        (check,) = brake_checks(cluster)
        assert check["result"] == "warn"
        cluster.run(*check["fix"].split())
        assert (brake(cluster)[0], [check["result"] for check in brake_checks(cluster)]) == (0, ["ok"])
        workloads.clear()


def test_a_budget_keeps_a_pod_that_can_still_run_and_a_release_lets_the_rest_go_on(cluster, chart, workloads):
    chart.install(*HEALING)
    ailing, dead, _ = start_service(workloads, 3, minAvailable=3)
    chart.on_node("fake", "xid", *ailing.devices(), "48")
    eventually(lambda: ailing.name in str(cluster.items(LEASES)), "its eviction to be asked for")
    chart.on_node("fake", "xid", *dead.devices(), "79")
    eventually(lambda: "GPUHealingBraked" in str(cluster.items("/api/v1/namespaces/default/events")), "the Event")
    assert staying([ailing, dead]) == [ailing, dead]

    assert "Released." in brake(cluster, "release")[1]
    eventually(lambda: "Evicted, since" in str(dead.events()), "the pod of the dead GPU to go, whatever its budget")
    eventually(lambda: "see its PodDisruptionBudget" in str(ailing.events()), "the Event")
    assert staying([ailing]) == [ailing]
    cluster.request("PATCH", f"{BUDGETS}/service", {"spec": {"minAvailable": 2}})
    eventually(lambda: "Evicted, since" in str(ailing.events()) and resets(chart) == 1, "its eviction and the reset")

    # The dead GPU's grant goes with the Lease, and must not count again after an upgrade.
    (lease,) = cluster.items(LEASES)
    assert brake(cluster, "release")[0] == 0
    chart.upgrade(*HEALING, "health.nodeCondition=true")
    eventually(lambda: any(is_granted_anew(other, lease) for other in cluster.items(LEASES)), "the new driver's grant")
    assert (
        '"recent":{}'
        in cluster.items(f"/api/v1/namespaces/{NAMESPACE}/configmaps?labelSelector=draplugin/brake")[0]["data"]["state"]
    )
    workloads.clear()


@pytest.mark.repeat
def test_nothing_is_evicted_while_the_retirer_is_away_and_it_is_there_with_no_shim_too(cluster, chart, workloads):
    chart.install(*HEALING, "shim.enabled=false")
    pod, retirer = workloads.running(), eventually(lambda: chart.pids("retire .*"), "the retirer")
    cluster.run("kill", "-STOP", *retirer)
    chart.on_node("fake", "xid", *pod.devices(), "79")
    eventually(lambda: "its healing waits for" in str(chart.slices()), "the reason")
    assert (staying([pod]), "see the retirer's pod" in brake(cluster)[1]) == ([pod], True)
    cluster.run("kill", "-CONT", *retirer)
    eventually(lambda: pod.get() is None, "the eviction")
    chart.uninstall()
    eventually(lambda: not (chart.objects() or cluster.items(LEASES)), "everything to go")
    cluster.request("DELETE", f"/apis/{cluster.resource_api}/resourceslices")


@WITH_AND_WITHOUT_GATES
def test_a_gpu_is_reset_beside_monitoring_pods_which_then_have_all_gpus_again(cluster, chart, workloads, gates):
    def labels():
        return cluster.get("/api/v1/nodes/node1")["metadata"]["labels"]

    def monitor_sees_all_but_is_not(old):
        pods = (Pod(workloads, pod["metadata"]["name"]) for pod in cluster.items(f"{PODS}?labelSelector=app%3Dadmin"))
        return [pod for pod in staying(pods) if pod.name != old.name and len(pod.devices()) == 3]

    off = "nvidia.com/gpu.deploy.dcgm"
    cluster.request("PATCH", "/api/v1/nodes/node1", {"metadata": {"labels": {EXPORTER: "true", off: "false"}}})
    admin_namespace = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    cluster.request("PATCH", "/api/v1/namespaces/default", admin_namespace)
    chart.install(*HEALING_ALL, "fakeGpus.count=3", "health.settleSeconds=5")
    tolerations = [{"operator": "Exists", "effect": effect} for effect in ("NoSchedule", "NoExecute")]
    request = workloads.request(count=0, allocationMode="All", adminAccess=True, tolerations=tolerations)
    start(workloads, DAEMONSETS, "admin", workloads.spec(workloads.template(request)))
    plain = workloads.spec({}, nodeSelector={EXPORTER: "true"}) | {"resourceClaims": None}
    plain["containers"][0].pop("resources")
    start(workloads, DAEMONSETS, "exporter", plain)
    try:
        (admin,), (exporter,) = running_pods(workloads, "admin"), running_pods(workloads, "exporter")
        chart.on_node("fake", "fault", "gpu-1", "reset-hangs")
        chart.on_node("fake", "xid", "gpu-1", "48")
        chart.says("driver", "resetting gpu-1")
        assert (staying([admin, exporter]), labels()[EXPORTER]) == ([], "paused-for-gpu-reset")
        # A pod that has ended stays in the API for a moment.
        assert (exporter.get() or {}).get("status", {}).get("phase") != "Running"
        admin.goes()
        chart.signal("KILL", "driver")
        chart.hardware.change_gpu(chart.hardware.read().gpus[1].uuid, lambda _: {"faults": ()})
        eventually(lambda: "gpu-1" in chart.offered(), "the GPU to return")
        (again,) = eventually(lambda: monitor_sees_all_but_is_not(admin), "a monitor with all GPUs")
        assert len(again.wait_until_running().gpu_nodes()) == 3
        running_pods(workloads, "exporter", other_than=[exporter])
        assert (labels()[EXPORTER], labels()[off]) == ("true", "false")
    finally:
        cluster.request("DELETE", DAEMONSETS)
        cluster.request("PATCH", "/api/v1/nodes/node1", {"metadata": {"labels": {EXPORTER: None, off: None}}})
    workloads.clear()
