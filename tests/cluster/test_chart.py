"""Ways to install the chart, and what its pods may do."""

import json

import pytest

from tests.cluster.install import NAMESPACE, Install, is_ready
from tests.cluster.workloads import Workloads
from tests.waiting import eventually

MICROK8S = "/var/snap/microk8s/common/var/lib/kubelet"


def test_helm_3_installs_it_under_microk8s_kubelet_directory(new_cluster):
    with new_cluster(kubelet_dir=MICROK8S) as cluster:
        chart = Install(cluster)
        assert "with 8 FAKE GPUs on each node" in chart.install(major=3)
        pod = Workloads(cluster).running()
        assert len(pod.gpu_nodes()) == 1
        chart.uninstall(major=3)
        pod.delete().goes()


def test_with_real_gpus_it_runs_only_on_gpu_nodes_and_is_not_ready_without_them(cluster, chart):
    chart.install("fakeGpus.count=0", "shim.enabled=false", "nvidiaDriverRoot=/run/nvidia/driver", wait=False)
    status = eventually(lambda: (s := chart.daemonsets()[0]["status"]).get("observedGeneration") and s, "a status")
    assert status["desiredNumberScheduled"] == 0
    cluster.run("kubectl", "label", "node", "node1", "nvidia.com/gpu.present=true")
    chart.says("driver", "offering no GPUs: libnvidia-ml.so.1 is not under the driver root /run/nvidia/driver")
    events = f"/api/v1/namespaces/{NAMESPACE}/events?fieldSelector=reason%3DUnhealthy,involvedObject.name%3D"
    (pod,) = chart.pods("driver")
    eventually(lambda: "statuscode: 503" in str(cluster.items(events + pod["metadata"]["name"])), "a failed probe")
    assert not is_ready(chart.pods("driver")[0])
    assert chart.slices() == []
    cluster.run("kubectl", "label", "node", "node1", "nvidia.com/gpu.present-")


@pytest.mark.parametrize("part", ["driver", "shim"])
def test_a_nodes_token_is_confined_to_that_nodes_slices(cluster, install, part):
    (pod,) = install.pods(part)
    bound_to_pod = ["--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"]
    slices = f"/apis/{cluster.resource_api}/resourceslices"

    def kubectl(binding, *arguments, input=None):
        token = cluster.run("kubectl", "-n", NAMESPACE, "create", "token", f"draplugin-{part}", *binding).strip()
        return cluster.attempt("kubectl", f"--token={token}", *arguments, input=input)[1]

    def slice_of(node, driver):
        spec = {"driver": driver, "nodeName": node, "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}}
        return {
            "apiVersion": cluster.resource_api,
            "kind": "ResourceSlice",
            "metadata": {"name": "other"},
            "spec": spec,
        }

    def delete(binding):
        return kubectl(binding, "delete", "--raw", f"{slices}?fieldSelector=metadata.name%3Dother&dryRun=All")

    for node, driver, binding, refusal in [
        ("node2", "gpu.nvidia.com", bound_to_pod, "may only write the ResourceSlices of node node1"),
        ("node1", "nic.example.com", bound_to_pod, "may only write the ResourceSlices of gpu.nvidia.com"),
        ("node2", "gpu.nvidia.com", [], "is not bound to a pod on a node"),
    ]:
        cluster.request("POST", slices, slice_of(node, driver))
        eventually(lambda: refusal in delete(binding), "the policy to refuse a deletion", interval=0.5)  # noqa: B023
        cluster.request("DELETE", f"{slices}/other")
        if part == "driver":
            assert refusal in kubectl(binding, "create", "-f", "-", input=json.dumps(slice_of(node, driver)))
    assert "forbidden" in kubectl(bound_to_pod, "get", "secrets")


def test_the_retirer_can_create_nothing_and_delete_only_by_name(cluster, install):
    def may(*action):
        account = f"--as=system:serviceaccount:{NAMESPACE}:draplugin-retirer"
        return cluster.attempt("kubectl", "-n", NAMESPACE, "auth", "can-i", account, *action)[0] == 0

    assert may("delete", "daemonsets/draplugin-shim")
    forbidden = [
        "delete daemonsets/draplugin-driver",
        "delete pods",
        "create pods",
        "patch deployments/draplugin-retirer",
    ]
    assert [action for action in forbidden if may(*action.split())] == []


def test_the_shim_has_no_capabilities_and_no_heavy_imports_and_the_image_no_compiler(cluster, install):
    (pid,) = install.pids("shim")
    status, maps, mounts = (cluster.run("cat", f"/proc/{pid}/{name}") for name in ("status", "maps", "mounts"))
    assert "CapEff:\t0000000000000000" in status
    assert " / overlay ro," in mounts
    of_driver = cluster.run("cat", f"/proc/{install.pids('driver')[0]}/maps")
    assert ("msgspec" in maps, "msgspec" in of_driver, "pydantic" in maps + of_driver) == (False, True, False)
    look = "for name in cc gcc g++ clang draplugin; do command -v $name; done; true"
    found = cluster.run("kubectl", "-n", NAMESPACE, "exec", "ds/draplugin-shim", "--", "sh", "-c", look)
    assert found.split() == ["/opt/draplugin/bin/draplugin"]
