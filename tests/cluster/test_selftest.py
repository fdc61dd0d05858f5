"""`draplugin selftest` with the real scheduler and kubelet."""

import pytest

from tests.cluster.asking import ask
from tests.cluster.install import NAMESPACE
from tests.waiting import eventually


def leftovers(cluster):
    return cluster.run("kubectl", "get", "jobs,pods,resourceclaims", "-A", "-o=name").count("selftest")


def results(body):
    return {row["gpu"]: row["result"] for row in body["gpus"]}


def test_each_free_gpu_and_instance_is_tested_on_a_cordoned_node_and_nothing_is_left(cluster, chart, workloads):
    assert "kubectl draplugin selftest" in chart.install("fakeGpus.count=4")
    workloads.running(workloads.only("gpu-1"))
    chart.on_node("fake", "xid", "gpu-2", "119")
    chart.on_node("fake", "mig", "gpu-3", "3g.40gb", "3g.40gb")
    eventually(lambda: len(chart.offered()) == 4 and "gpu-3" not in chart.offered(), "the fault and the instances")
    cluster.run("kubectl", "cordon", "node1")
    status, output = cluster.attempt("draplugin", "selftest", "--node", "Node1")
    cluster.run("kubectl", "uncordon", "node1")
    rows = {line.split()[1]: line for line in output.splitlines() if line.startswith("node1")}
    assert (status, "[3/3] node1" in output, output.splitlines()[-1]) == (3, True, "3 passed, 1 failed, 1 skipped"), (
        output
    )
    for name in ("gpu-0", "gpu-3-mig-3g40gb-9-0", "gpu-3-mig-3g40gb-9-4"):
        assert "the GPU is fake: its devices and files are there, and nothing was computed" in rows[name]
    assert ("held by default/pod-" in rows["gpu-1"], "XID 119" in rows["gpu-2"]) == (True, True)
    assert leftovers(cluster) == 0


@pytest.mark.repeat
def test_it_names_what_keeps_a_test_from_running(cluster, chart):
    chart.install("fakeGpus.count=1")
    assert "there is no node elsewhere" in cluster.attempt("draplugin", "selftest", "--node=elsewhere")[1]
    assert "no node has the labels a=b" in cluster.attempt("draplugin", "selftest", "-l", "a=b")[1]
    status, body = ask(cluster, "selftest", "-l", "kubernetes.io/os=linux", "--image=localhost/typo")
    assert (status, results(body), "ErrImageNeverPull" in body["gpus"][0]["detail"]) == (3, {"gpu-0": "failed"}, True)

    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": "confined", "labels": labels}})
    eventually(lambda: cluster.get("/api/v1/namespaces/confined/serviceaccounts/default"), "the service account")
    assert ask(cluster, "selftest", "-n", "confined")[0] == 0
    chart.on_node("gpu", "cordon", "gpu-0")
    eventually(lambda: not chart.offered(), "the cordon")
    status, body = ask(cluster, "selftest")
    assert (status, results(body), leftovers(cluster)) == (4, {"gpu-0": "skipped"}, 0)
    cluster.request("DELETE", "/api/v1/namespaces/confined")


@pytest.mark.parametrize("signal", ["INT", pytest.param("TERM", marks=pytest.mark.repeat)])
def test_an_interrupted_run_leaves_nothing(cluster, install, signal):
    claims = f"/apis/{cluster.resource_api}/namespaces/{NAMESPACE}/resourceclaims"
    with cluster.background("draplugin", "selftest", "--parallel=2") as log:
        eventually(lambda: any(claim["status"] for claim in cluster.items(claims)), "a claim to be allocated")
        (pid,) = cluster.run("pgrep", "-f", "draplugin selftest --parallel=2$").split()
        cluster.run("kill", f"-{signal}", pid)
        eventually(lambda: not cluster.path(f"/proc/{pid}").exists(), "the command to end")
    assert (leftovers(cluster), "Traceback" in log.read_text(), "passed," in log.read_text()) == (0, False, False)
    assert list(install.state.glob("claims/*.hold")) == []
