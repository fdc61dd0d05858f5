"""Work moves off a failed GPU, which is then reset and offered again, with the taint gate off and on."""

import json

import pytest

from tests.cluster.healing import HEALING_ALL, JOBS, place_of, running_pods, start_deployment, start_job
from tests.cluster.install import NAMESPACE, Install
from tests.cluster.test_node_trouble import SLOW_TO_STOP, container_id, let_it_stop
from tests.cluster.workloads import PODS, on
from tests.harness.cluster import ApiFailure
from tests.waiting import eventually

WITH_AND_WITHOUT_GATES = pytest.mark.parametrize(
    "gates",
    [
        pytest.param("off", marks=[pytest.mark.no_gates, pytest.mark.repeat]),
        pytest.param("on", marks=pytest.mark.gates(since=33)),
    ],
)


def node_taints(cluster, name="node1"):
    return [taint["key"] for taint in cluster.get(f"/api/v1/nodes/{name}")["spec"].get("taints", [])]


def pods_made_for(cluster, app):
    events = cluster.items("/api/v1/namespaces/default/events?fieldSelector=reason%3DScheduled")
    return len({event["involvedObject"]["name"] for event in events if event["involvedObject"]["name"].startswith(app)})


@WITH_AND_WITHOUT_GATES
def test_a_job_and_a_shared_claim_move_and_their_gpus_return_while_others_run_on(cluster, chart, workloads, gates):
    with cluster.another_node() as node2:
        installs = {"node1": chart, "node2": Install(cluster, node2)}
        chart.install(*HEALING_ALL, "fakeGpus.count=2")
        installs["node2"].wait_until_ready()
        first = start_job(workloads)
        node, gpu = place_of(first)
        install = installs[node]
        neighbour = workloads.running(**on(install.node))
        watch = [
            "kubectl",
            "get",
            "pod",
            first.name,
            "--watch",
            "-o=jsonpath={.status.phase} {.status.conditions[*].reason}",
        ]
        with cluster.background(*watch) as seen:
            eventually(seen.read_text, "the watch")
            # Or the GPU might be back in service before the Job's next pod is placed, and take that one too.
            install.on_node("fake", "fault", gpu, "reset-hangs")
            install.on_node("fake", "xid", gpu, "48")
            (second,) = running_pods(workloads, "training", other_than=[first])
            assert "EvictionByGPUFailure" in seen.read_text()
        assert place_of(second)[0] != node
        assert "Evicted, since" in str(first.events())
        assert not cluster.get(f"{JOBS}/training")["status"].get("failed")
        install.hardware.change_gpu(install.hardware.read().gpus[int(gpu[4:])].uuid, lambda _: {"faults": ()})
        eventually(lambda: gpu in install.offered(), "the GPU to return")
        shown = cluster.run("draplugin", "gpu", "history", gpu, f"--node={node}", "-o=json")
        entries = {entry["event"]: entry["pods"] for entry in json.loads(shown)["history"]}
        assert entries["Unhealthy"] == entries["Evicted"] == [f"default/{first.name}"]
        assert "ResetDone" in entries

        replicas = start_deployment(workloads, workloads.claim(), f"serving-{gates}")
        node, gpu = place_of(replicas[0])
        installs[node].on_node("fake", "fault", gpu, "reset-unsupported")
        installs[node].on_node("fake", "xid", gpu, "119")
        moved = running_pods(workloads, f"serving-{gates}", count=2, other_than=replicas)
        assert place_of(moved[0]) == place_of(moved[1]) != (node, gpu)
        eventually(lambda: not node_taints(cluster, node), "the node's taint to go")
        assert pods_made_for(cluster, f"serving-{gates}") <= 6
        status = neighbour.get()["status"]
        assert (status["phase"], status["containerStatuses"][0]["restartCount"]) == ("Running", 0)
        workloads.clear()


@pytest.mark.repeat
def test_a_job_leaves_a_gpu_that_has_fallen_off_the_bus(cluster, chart, workloads):
    chart.install("health.evict=true")
    first, neighbour = start_job(workloads), workloads.running()
    _, gpu = place_of(first)
    chart.on_node("fake", "xid", gpu, "79")
    (second,) = running_pods(workloads, "training", other_than=[first])
    assert place_of(second)[1] != gpu
    assert not cluster.get(f"{JOBS}/training")["status"].get("failed")
    assert "deletionTimestamp" not in neighbour.get()["metadata"]
    workloads.clear()


def test_the_right_to_evict_comes_with_the_value_and_ends_at_the_nodes_own_pods(cluster, chart, workloads):
    def refusal(part, method, path, body=None):
        (pod,) = chart.pods(part)
        binding = ["--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"]
        token = cluster.run("kubectl", "-n", NAMESPACE, "create", "token", f"draplugin-{part}", *binding).strip()
        try:
            cluster.request(method, f"{path}?dryRun=All", body, token=token)
        except ApiFailure as failure:
            return str(failure)
        return ""

    chart.install()
    ours, node = workloads.running(), "/api/v1/nodes/node1"
    assert "cannot delete resource" in refusal("driver", "DELETE", ours.path)
    assert "cannot patch resource" in refusal("shim", "PATCH", node, {})
    taint = {"key": "gpu.nvidia.com/evicting", "effect": "NoSchedule"}
    eventually(lambda: "may only remove the taint" in refusal("driver", "PATCH", node, {"spec": {"taints": [taint]}}))
    conditions = [*cluster.get(node)["status"]["conditions"], {"type": "GPUUnhealthy", "status": "True"}]
    assert "only remove the condition" in refusal(
        "driver", "PATCH", f"{node}/status", {"status": {"conditions": conditions}}
    )
    capacity = {"status": {"capacity": {"cpu": "99"}}}
    assert "only remove what a device plugin" in refusal("driver", "PATCH", f"{node}/status", capacity)
    assert "only set a pod's" in refusal("driver", "PATCH", f"{node}/status", {"status": {"phase": "Running"}})

    chart.upgrade("health.evict=true", r"nodeSelector.kubernetes\.io/hostname=node1")
    chart.wait_until_ready()
    cluster.request("POST", "/api/v1/nodes", {"metadata": {"name": "elsewhere"}})
    cluster.request("POST", PODS, {"metadata": {"name": "theirs"}, "spec": workloads.spec(nodeName="elsewhere")})
    assert (
        refusal("driver", "DELETE", ours.path) == refusal("driver", "PATCH", node, {"spec": {"taints": [taint]}}) == ""
    )
    leases, brake = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases", "draplugin-brake"
    answered = {"metadata": {"name": f"{brake}-node1", "annotations": {"draplugin/granted": '["GPU-1"]'}}}
    eventually(lambda: "may not answer for the brake" in refusal("driver", "POST", leases, answered), "its policy")
    for part, method, path, body, message in [
        ("driver", "POST", leases, {"metadata": {"name": f"{brake}-elsewhere"}}, "only write its own node's request"),
        ("driver", "PATCH", f"/api/v1/namespaces/{NAMESPACE}/configmaps/{brake}", {}, "cannot patch resource"),
        ("driver", "POST", f"{PODS}/theirs/eviction", {"metadata": {"name": "theirs"}}, "cannot create resource"),
        ("driver", "PATCH", node, {"metadata": {"labels": {"nvidia.com/gpu.deploy.dcgm": "true"}}}, "the metadata"),
        ("driver", "DELETE", f"{PODS}/theirs", None, "only evict the pods of node node1"),
        ("driver", "PATCH", f"{PODS}/theirs/status", {}, "only evict the pods of node node1"),
        (
            "driver",
            "PATCH",
            f"{ours.path}/status",
            {"status": {"phase": "Failed"}},
            "only set a pod's DisruptionTarget",
        ),
        ("driver", "PATCH", f"{ours.path}/status", {"metadata": {"labels": {"a": "b"}}}, "not change the metadata"),
        ("driver", "PATCH", "/api/v1/nodes/elsewhere", {}, "only change node node1"),
        ("driver", "PATCH", node, {"spec": {"taints": [taint | {"effect": "NoExecute"}]}}, "only set and remove"),
        ("shim", "PATCH", node, {"spec": {"unschedulable": True}}, "only remove"),
        ("shim", "PATCH", node, {"metadata": {"labels": {"a": "b"}}}, "not change the metadata"),
        ("shim", "DELETE", ours.path, None, "cannot delete resource"),
    ]:
        assert message in refusal(part, method, path, body)
    cluster.request("DELETE", "/api/v1/nodes/elsewhere")
    cluster.run("kubectl", "delete", "pods", "--all-namespaces", "--force", "--field-selector=spec.nodeName=elsewhere")

    # A pod that is slow to stop keeps its shared claim, and so the taint, until the driver has died.
    slow = workloads.running(workloads.claim(), script=SLOW_TO_STOP, terminationGracePeriodSeconds=600)
    chart.on_node("fake", "xid", *slow.devices(), "48")
    eventually(lambda: node_taints(cluster) == [taint["key"]] and "deletionTimestamp" in slow.get()["metadata"])
    with chart.kept_down("driver"):
        eventually(lambda: not node_taints(cluster), "the shim to remove the taint")
    slow.run("touch /done")
    slow.goes()
    chart.wait_until_ready()


def test_gpu_drain_obeys_a_disruption_budget_and_moves_a_shared_claim_and_then_the_gpu_is_reset(
    cluster, chart, workloads
):
    def gpu(*arguments):
        return cluster.attempt("draplugin", "gpu", *arguments, "--node=node1")

    chart.install()
    replicas, bystander = start_deployment(workloads, workloads.claim()), workloads.running()
    _, device = place_of(replicas[0])
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    spec = {"minAvailable": 2, "selector": {"matchLabels": {"app": "serving"}}}
    cluster.request("POST", budgets, {"metadata": {"name": "guard"}, "spec": spec})
    status, output = gpu("drain", device, "--reason=fan", "--timeout=10")
    assert (status, "waiting for its PodDisruptionBudget" in output, "is not drained" in output) == (1, True, True)
    assert (node_taints(cluster), gpu("reset", device)[0]) == ([], 1)

    cluster.request("DELETE", f"{budgets}/guard")
    status, output = gpu("drain", device)
    assert (status, output.splitlines()[-1], node_taints(cluster)) == (0, f"drain {device}: done", [])
    assert place_of(running_pods(workloads, "serving", count=2, other_than=replicas)[0])[1] != device
    assert "deletionTimestamp" not in bystander.get()["metadata"]
    status, output = gpu("reset", device)
    assert (status, output.splitlines()[-1]) == (0, f"reset {device}: done")
    assert "fan" in gpu("history", device)[1].partition("Cordoned")[2]
    assert device not in chart.offered()
    gpu("uncordon", device)
    eventually(lambda: device in chart.offered(), "the GPU to return")


@pytest.mark.repeat
def test_the_taint_of_a_drain_that_is_killed_goes_by_itself(cluster, install, workloads):
    def taints():
        return cluster.get("/api/v1/nodes/node1")["spec"].get("taints")

    stubborn = workloads.running(workloads.claim(), script=SLOW_TO_STOP, terminationGracePeriodSeconds=600)
    with cluster.background("draplugin", "gpu", "drain", gpu := stubborn.devices()[0], "--node=node1"):
        values = set()
        eventually(lambda: values.update(each["value"] for each in taints() or []) or len(values) > 5, "renewals")
        cluster.run("kill", "-KILL", *cluster.run("pgrep", "-f", "draplugin gpu drain").split())
    assert taints()
    assert "removed the taint" not in install.log("driver")
    eventually(lambda: not taints(), "the taint to go")
    install.on_node("gpu", "uncordon", gpu)
    let_it_stop(cluster, container_id(stubborn))
    stubborn.goes()
