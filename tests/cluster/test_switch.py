"""`draplugin switch` on real nodes, with stand-ins for NVIDIA's device plugin and DRA driver."""

import json
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest

from draplugin.ops.switch.fleet import SWITCHED, UNDER_WAY
from tests.cluster.asking import ask
from tests.cluster.device_plugin import DAEMONSETS, DevicePlugin, allocatable, gpus_of, uuids
from tests.cluster.install import GPUS, TASKS, Install, is_ready
from tests.cluster.workloads import on
from tests.harness import images, tools
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("never_used_again")
ON_SWITCHED_NODES = f"string:nodeSelector.{SWITCHED}=true"
OPERATORS = "nvidia.com/gpu.deploy.device-plugin"


def switch(cluster, *flags):
    status, output = cluster.attempt("draplugin", "switch", *flags)
    print(output)
    assert status == 0, output
    return output


def failing(cluster, *flags):
    status, report = ask(cluster, "switch", *flags)
    names = {finding["name"] for finding in report["findings"] if finding["result"] == "fail"}
    assert status == (3 if names else 0), report
    return names


def state_of(node):
    """Whether it is switched, cordoned and under way."""
    found = node.cluster.get(f"/api/v1/nodes/{node.name}")
    metadata = found["metadata"]
    return SWITCHED in metadata["labels"], "unschedulable" in found["spec"], UNDER_WAY in metadata["annotations"]


def keep_off_switched_nodes(cluster, path, under=None):
    """Do to the old plugin's DaemonSet what its chart would with the values that the report prints."""
    status, report = ask(cluster, "switch", "--all")
    ((_, values),) = report["old_plugin_values"].items()
    assert status == 3
    cluster.request("PATCH", path, {"spec": {"template": {"spec": values[under] if under else values}}})

    def is_rolled_out():
        found = cluster.get(path)
        counts = {found["status"].get(key) for key in ("updatedNumberScheduled", "numberReady")}
        return found["status"]["observedGeneration"] == found["metadata"]["generation"] and counts == {
            len(cluster.nodes)
        }

    eventually(is_rolled_out, "the old plugin's rollout")


def operators_plugin(cluster):
    cluster.run("kubectl", "label", "node/node1", f"{OPERATORS}=true")
    plugin = DevicePlugin(cluster, {cluster: uuids(cluster)}, nodeSelector={OPERATORS: "true"})
    plugin.install()
    return plugin


class Ledger:
    """Pods that ask for nvidia.com/gpu. None may get a GPU that another has, or be restarted."""

    def __init__(self, workloads):
        self._workloads = workloads
        self._pods, self._passing = {}, deque()
        self.passed = 0

    def start(self, count=1, **options):
        pod = self._workloads.limited(count, **options).wait_until_running()
        node = next(node for node in pod.cluster.nodes if node.name == pod.get()["spec"]["nodeName"])
        gpus = {(node.name, name) for name in pod.devices() or (f"gpu-{uuids(node).index(u)}" for u in gpus_of(pod))}
        assert len(gpus) == count
        assert not [name for name, (task, theirs) in self._pods.items() if gpus & theirs and task.exists()]
        # The runtime has this while the container runs. A deleted pod stays in the API for longer.
        container = pod.get()["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        task = node.path(f"{TASKS}/{container}")
        assert task.exists()
        self._pods[pod.name] = task, gpus
        return pod

    def end(self, pod):
        assert restarts(pod) == 0
        pod.delete()

    def turn(self):
        self._passing.append(self.start())
        self.passed += 1
        if len(self._passing) > 2:
            self.end(self._passing.popleft())

    def during(self, *command):
        with ThreadPoolExecutor() as pool:
            running = pool.submit(*command)
            while not running.done():
                self.turn()
        while self._passing:
            self.end(pod := self._passing.popleft())
            pod.goes()
        return running.result()


def restarts(pod):
    (status,) = pod.get()["status"]["containerStatuses"]
    assert "running" in status["state"], status
    return status["restartCount"]


@pytest.mark.repeat
@pytest.mark.gates(since=36)
@pytest.mark.timeout(1200)
def test_two_nodes_are_switched_and_switched_back_while_pods_run_come_and_go(cluster, chart, workloads):
    with cluster.another_node() as second:
        nodes = (cluster, Install(cluster, second).node)
        chart.install(ON_SWITCHED_NODES, wait=False)
        plugin = DevicePlugin(cluster, {node: uuids(node) for node in nodes})
        plugin.install()
        ledger = Ledger(workloads)
        old = [ledger.start(2, **on(cluster)), ledger.start(3, init=1, **on(second))]
        keep_off_switched_nodes(cluster, plugin.path)
        plugin.wait_until_ready()
        report = switch(cluster, "--all", "--dry-run")
        assert f"through DRA: default/{old[1].name} " in " ".join(report.split())
        assert f"kubectl label --overwrite node node2 {SWITCHED}=true" in report
        assert list(map(state_of, nodes)) == [(False, False, False)] * 2

        with cluster.background("draplugin", "switch", "--all", "--parallel=1") as log:
            eventually(lambda: ledger.turn() or state_of(cluster)[0], "the first node's label")
        assert "Still cordoned: node1." in log.read_text()
        assert list(map(state_of, nodes)) == [(True, True, True), (False, False, False)]
        output = ledger.during(switch, cluster, "--all", "--parallel=1")
        assert "node1: going on where an earlier run stopped" in output
        assert output.count("asks for nvidia.com/gpu") == output.count("the check passed") == 2
        assert (list(map(state_of, nodes)), plugin.pods()) == ([(True, False, False)] * 2, [])
        assert "Already switched: node1, node2." in switch(cluster, "--all")

        # These take every other GPU.
        new = [ledger.start(GPUS - 2, **on(cluster)), ledger.start(GPUS - 3, **on(second))]
        assert all(pod.gpu_nodes() for pod in new)
        status, output = cluster.attempt("draplugin", "switch", "--back", "--all", "--parallel=1", "--timeout=3")
        assert (status, f"node1: failed: waited 3 s for default/{new[0].name} to end" in output) == (3, True), output
        assert list(map(state_of, nodes)) == [(True, True, True), (True, False, False)]
        for pod in new:
            ledger.end(pod)
        output = ledger.during(switch, cluster, "--back", "--all", "--parallel=1")
        assert output.count("the check passed") == 2
        assert list(map(state_of, nodes)) == [(False, False, False)] * 2
        assert [ledger.start(GPUS - 2, **on(cluster)).claims(), ledger.start(GPUS - 3, **on(second)).claims()] == [
            [],
            [],
        ]
        assert (list(map(restarts, old)), ledger.passed > 5) == ([0, 0], True)


@pytest.mark.no_gates
def test_without_the_gate_a_node_of_gpu_operators_is_drained_and_so_is_the_way_back(cluster, chart, workloads):
    operators_plugin(cluster)
    old = workloads.limited().wait_until_running()
    assert failing(cluster, "--node=node1") == {"release", "drain", "limits"}
    chart.install(ON_SWITCHED_NODES, wait=False)
    assert failing(cluster, "--node=node1", "--force") == {"drain"}
    assert (state_of(cluster), restarts(old)) == ((False, False, False), 0)

    assert "the check passed" in switch(cluster, "--node=node1", "--drain", "--force")
    labels = cluster.get("/api/v1/nodes/node1")["metadata"]["labels"]
    assert (old.get(), labels[OPERATORS], state_of(cluster)) == (None, "false", (True, False, False))
    new = workloads.running()

    cluster.run("kubectl", "cordon", "node1")
    assert "the check passed" in switch(cluster, "--back", "--all", "--drain")
    assert (new.get(), allocatable(cluster), chart.slices()) == (None, str(GPUS), [])
    assert state_of(cluster) == (False, True, False)


@pytest.mark.repeat
@pytest.mark.gates(since=34)
@pytest.mark.timeout(900)
def test_before_1_36_a_drained_node_serves_limits_once_the_old_resource_has_gone(cluster, chart, workloads):
    if cluster.minor >= 36:
        pytest.skip("this needs no drain")
    chart.install("deviceClass.extendedResourceGate=true")
    operators_plugin(cluster)
    old = workloads.limited().wait_until_running()
    assert failing(cluster, "--all") == {"drain"}
    output = switch(cluster, "--all", "--drain")
    assert ("asks for nvidia.com/gpu" in output, old.get(), allocatable(cluster)) == (True, None, None)
    assert len(workloads.limited().wait_until_running().gpu_nodes()) == 1


class DraDriver:
    """It answers the kubelet from a DaemonSet. The test publishes its slice."""

    path = f"{DAEMONSETS}/nvidia-dra-driver-gpu-kubelet-plugin"

    def __init__(self, cluster):
        self._cluster, self._api = cluster, f"/apis/{cluster.resource_api}"
        registry = f"{cluster.kubelet_dir}/plugins_registry"
        program = (tools.REPO / "tests/foreign_plugin.py").read_text().replace("from tests.waiting import", "#")
        container = {
            "name": "gpu-kubelet-plugin",
            "image": images.DRIVER,
            "imagePullPolicy": "Never",
            "command": ["python", "-c", program, f"{registry}/gpu.nvidia.com-reg.sock", "gpu.nvidia.com"],
            "volumeMounts": [{"name": "registry", "mountPath": registry}],
        }
        spec = {"containers": [container], "volumes": [{"name": "registry", "hostPath": {"path": registry}}]}
        template = {"metadata": {"labels": {"app": "nvidia"}}, "spec": spec | {"dnsPolicy": "Default"}}
        body = {"selector": {"matchLabels": {"app": "nvidia"}}, "template": template}
        cluster.request("POST", DAEMONSETS, {"metadata": {"name": self.path.rpartition("/")[2]}, "spec": body})
        selector = {"cel": {"expression": "device.attributes['gpu.nvidia.com'].type == 'gpu'"}}
        device_class = {"metadata": {"name": "gpu.nvidia.com"}, "spec": {"selectors": [selector]}}
        cluster.request("POST", f"{self._api}/deviceclasses", device_class)

    def pods(self):
        return self._cluster.items("/api/v1/namespaces/kube-system/pods?labelSelector=app%3Dnvidia")

    def publish(self):
        eventually(lambda: any(map(is_ready, self.pods())), "NVIDIA's driver to run")
        devices = [
            {"name": f"gpu-{number}", "attributes": {"type": {"string": "gpu"}, "uuid": {"string": uuid}}}
            for number, uuid in enumerate(uuids(self._cluster))
        ]
        pool = {"name": "node1", "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": "gpu.nvidia.com", "nodeName": "node1", "pool": pool, "devices": devices}
        self._cluster.request("POST", f"{self._api}/resourceslices", {"metadata": {"name": "nvidia"}, "spec": spec})


@pytest.mark.repeat
def test_a_node_of_nvidias_dra_driver_is_drained_both_ways(cluster, chart, workloads):
    if cluster.minor < 34:
        pytest.skip("the stand-in's slice is written for v1")
    theirs = DraDriver(cluster)
    theirs.publish()
    keep_off_switched_nodes(cluster, theirs.path, under="kubeletPlugin")
    old = workloads.running()
    (values := cluster.home / "values.json").write_text(json.dumps(ask(cluster, "switch")[1]["values"]))
    chart.helm("install", "draplugin", "charts/draplugin", "--create-namespace", *chart.values(), f"--values={values}")
    assert failing(cluster, "--all") == {"drain"}

    assert "the check passed" in switch(cluster, "--all", "--drain")
    new = workloads.running()
    assert (old.get(), theirs.pods(), len(new.gpu_nodes())) == (None, [], 1)

    with ThreadPoolExecutor() as pool:
        back = pool.submit(switch, cluster, "--back", "--all", "--drain")
        eventually(lambda: not chart.pods("driver") and not chart.pods("shim"), "our pods to leave")
        theirs.publish()
    assert ("the check passed" in back.result(), new.get(), state_of(cluster)) == (True, None, (False, False, False))
    assert workloads.running().gpu_nodes() == []
