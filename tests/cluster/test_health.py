"""A GPU's health reaches the real scheduler, kubelet and API server, with the taint and health gates on and off."""

import json

import pytest

from tests.cluster.install import NAMESPACE
from tests.waiting import eventually

QUICK = ("health.settleSeconds=0", "health.pollSeconds=1")


def pod_health(pod):
    """By device."""
    statuses = pod.get()["status"]["containerStatuses"][0].get("allocatedResourcesStatus", [])
    return {"gpu" + r["resourceID"].rpartition("-gpu")[2]: r["health"] for s in statuses for r in s["resources"]}


def claim_health(pod):
    return {d["device"]: d["conditions"][0]["status"] for d in pod.claims()[0]["status"].get("devices", [])}


def is_unschedulable(pod):
    return "cannot allocate all claims" in str(pod.events())


@pytest.mark.no_gates
def test_with_the_gates_off_a_failed_gpu_leaves_the_slice_and_returns(cluster, chart, workloads):
    chart.install(*QUICK, "health.nodeCondition=true")
    victim = workloads.running(workloads.only("gpu-2"))
    chart.on_node("fake", "xid", "gpu-2", "79")
    eventually(lambda: "gpu-2" not in chart.devices(), "the GPU to leave")
    assert len(chart.offered()) == 7
    eventually(lambda: "is Unhealthy: XID 79: fell off the bus; reboot" in str(victim.events()), "the pod's Event")
    eventually(lambda: "XID 79" in cluster.run("kubectl", "events", "--for=node/node1"), "the node's Event")
    if cluster.minor > 32:
        eventually(lambda: claim_health(victim) == {"gpu-2": "False"}, "the claim's condition")
    cluster.run("kubectl", "wait", "--for=condition=GPUUnhealthy", "node/node1", "--timeout=120s")
    assert victim.gpu_nodes() == ["nvidia2"]
    victim.delete().goes()

    waiting = workloads.create(workloads.only("gpu-2"))
    eventually(lambda: is_unschedulable(waiting), "the scheduler to pass the GPU over")
    chart.repair()
    waiting.wait_until_running()
    cluster.run("kubectl", "wait", "--for=condition=GPUUnhealthy=false", "node/node1", "--timeout=120s")
    cluster.run("kubectl", "wait", "--for=condition=Ready", "node/node1", "--timeout=0")
    chart.uninstall()
    removal = '{"status":{"conditions":[{"type":"GPUUnhealthy","$patch":"delete"}]}}'
    assert "GPUUnhealthy" not in cluster.run(
        "kubectl", "patch", "node/node1", "--subresource=status", "-p", removal, "-o=yaml"
    )


@pytest.mark.gates(since=33)
def test_a_taint_keeps_off_all_but_the_tolerant_and_evicts_only_when_asked_to(chart, workloads):
    chart.install(*QUICK)
    victim = workloads.running(workloads.only("gpu-0"))
    for name in ("gpu-0", "gpu-1"):
        chart.on_node("fake", "xid", name, "48")
    eventually(lambda: chart.tainted() == ["gpu-0", "gpu-1"], "the taints")
    waiting = workloads.create(workloads.only("gpu-1"))
    eventually(lambda: is_unschedulable(waiting), "the scheduler to pass the GPU over")
    tolerant = workloads.only("gpu-1", tolerations=[{"key": "gpu.nvidia.com/unhealthy", "operator": "Exists"}])
    workloads.running(tolerant).delete().goes()
    assert "deletionTimestamp" not in victim.get()["metadata"]

    chart.upgrade(*QUICK, "health.evict=true", "brake.percent=100")
    eventually(lambda: victim.get() is None, "the eviction")
    chart.wait_until_ready()
    chart.repair()
    waiting.wait_until_running()
    eventually(lambda: not chart.tainted(), "both GPUs to return")


@pytest.mark.gates(since=34)
def test_the_pods_status_is_right_for_each_gpu_and_has_no_gap_when_the_driver_restarts(cluster, chart, workloads):
    if cluster.kubelet.minor < 36 and not cluster.kubelet_gates:
        pytest.skip("this kubelet has the gate off")
    chart.install(*QUICK)
    claim = workloads.claim(workloads.request(count=2))
    # The kubelet reports health only where the pod's name for the claim is the claim's own.
    pod = workloads.running(claim | {"name": claim["resourceClaimName"]})
    good, bad = pod.devices()
    eventually(lambda: pod_health(pod) == {good: "Healthy", bad: "Healthy"}, "the pod's status")
    watch = ["kubectl", "get", "pod", pod.name, "--watch", "-o=jsonpath={..health}{'\\n'}"]
    with cluster.background(*watch) as seen:
        eventually(seen.read_text, "the watch")
        before = chart.pids("driver")
        chart.signal("KILL", "driver")
        eventually(lambda: chart.pids("driver") not in ([], before), "the driver to restart")
        chart.wait_until_ready()
        pod.nudge()
        chart.on_node("fake", "fault", bad, "reset-required")
        eventually(lambda: pod_health(pod) == {good: "Healthy", bad: "Unhealthy"}, "the fault to show")
        if cluster.kubelet.minor >= 36:
            assert "the GPU has stopped working" in str(pod.get()["status"]["containerStatuses"])
        eventually(lambda: claim_health(pod) == {good: "True", bad: "False"}, "the claim's conditions")
        chart.repair()
        eventually(lambda: pod_health(pod) == {good: "Healthy", bad: "Healthy"}, "the repair to show")
        assert set(seen.read_text().split()) == {"Healthy", "Unhealthy"}
        assert {len(line.split()) for line in seen.read_text().splitlines()} == {2}


def test_from_a_laptop_a_gpu_is_cordoned_and_stays_so_through_a_reboot(cluster, install):
    def gpu(*arguments):
        return cluster.run("draplugin", "gpu", *arguments, "--node=node1")

    assert gpu("cordon", "gpu-5", "--reason=$(fan) noise") == "cordon gpu-5: done\n"
    eventually(lambda: "gpu-5" not in install.offered(), "the GPU to leave")
    cluster.reboot()
    install.says("driver", "is now the active driver", times=2)
    install.wait_until_ready()
    assert [g["cordon"] for g in json.loads(gpu("list", "-o", "json"))["gpus"] if g["cordon"]] == ["$(fan) noise"]
    assert "gpu-5" not in install.offered()
    gpu("uncordon", "gpu-5")
    eventually(lambda: "gpu-5" in install.offered(), "the GPU to return")
    status, output = cluster.attempt("draplugin", "gpu", "cordon", "gpu-99", "--node=node1")
    assert (status, "'gpu-99' is not the name" in output) == (1, True)


def test_under_gpu_operator_the_driver_follows_its_label_and_the_shim_stays(cluster, chart, workloads):
    def label(value):
        cluster.run("kubectl", "label", "--overwrite", "node", "node1", f"nvidia.com/gpu.deploy.client={value}")

    label("true")
    chart.install(r"string:driver.nodeSelector.nvidia\.com/gpu\.deploy\.client=true")
    pod, shim = workloads.running(), chart.pids("shim")
    label("paused-for-driver-upgrade")
    eventually(lambda: not chart.pods("driver"), "the driver's pod to go")
    pod.delete().goes()
    chart.change_hardware(driver_version="590.01.02")
    label("true")
    chart.wait_until_ready()
    assert "libcuda.so.590.01.02" in workloads.running().run("ls /usr/lib64")
    assert chart.pids("shim") == shim
    chart.change_hardware(driver_version="580.65.06")
    chart.uninstall()
    cluster.run("kubectl", "label", "node", "node1", "nvidia.com/gpu.deploy.client-")


def test_a_nodes_token_writes_only_its_own_part_of_a_status(cluster, chart, workloads):
    chart.install("health.nodeCondition=true")
    (claim,), (pod,) = workloads.running().claims(), chart.pods("driver")
    binding = ["--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"]
    token = cluster.run("kubectl", "-n", NAMESPACE, "create", "token", "draplugin-driver", *binding).strip()
    path = f"{workloads.claims_path}/{claim['metadata']['name']}"

    def unreserve():
        found = cluster.get(path)
        found["status"]["reservedFor"] = []
        arguments = ["replace", "--raw", f"{path}/status?dryRun=All", "-f", "-"]
        return cluster.attempt("kubectl", f"--token={token}", *arguments, input=json.dumps(found))[1]

    # From 1.36 the API server has a rule of its own, which comes before the chart's policy.
    refusal = "resourceclaims/binding" if cluster.minor >= 36 else "may not change what a claim is allocated"
    eventually(lambda: refusal in unreserve(), "a refusal", interval=1)
