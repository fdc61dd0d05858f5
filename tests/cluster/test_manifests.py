"""Manifests that were written for the device plugin and GPU Feature Discovery keep their meaning."""

import pytest

from draplugin.gpu.fake.kernel import put_file, put_link
from tests.cluster.install import NAMESPACE
from tests.harness.cluster import ApiFailure
from tests.waiting import eventually

NODE = "/api/v1/nodes/node1"
PRODUCT, PRESENT = "nvidia.com/gpu.product", "nvidia.com/gpu.present"
H100 = "NVIDIA-H100-80GB-HBM3"


def ours(cluster):
    metadata = cluster.get(NODE)["metadata"]
    return {key: value for key, value in (metadata["labels"] | metadata["annotations"]).items() if "nvidia.com/" in key}


def tries(cluster, chart, part, node="node1", **metadata):
    """What the server says to a patch from that part's pod."""
    name = chart.pods(part)[0]["metadata"]["name"]
    bound = ["--bound-object-kind=Pod", f"--bound-object-name={name}"]
    token = cluster.run("kubectl", "-n", NAMESPACE, "create", "token", f"draplugin-{part}", *bound).strip()
    try:
        cluster.request("PATCH", f"/api/v1/nodes/{node}?dryRun=All", {"metadata": metadata}, token)
    except ApiFailure as error:
        return str(error)
    return "allowed"


def test_a_node_gets_its_gpu_labels_may_write_no_others_and_loses_them_with_the_uninstall(cluster, chart, workloads):
    theirs, earlier = {PRESENT: "true", "nvidia.com/gpu.count": "8"}, ours(cluster)
    cluster.request("PATCH", NODE, {"metadata": {"labels": theirs}})
    chart.install("nodeLabels.enabled=true")
    pod = workloads.running(nodeSelector={PRODUCT: H100, "nvidia.com/gpu.memory": "81559"})

    assert tries(cluster, chart, "driver", labels={PRODUCT: "other"}) == "allowed"
    for part, metadata in [
        ("driver", {"labels": {"nvidia.com/gpu.deploy.driver": "false"}}),
        ("driver", {"labels": {PRESENT: None}}),
        ("driver", {"labels": {"nvidia.com/gpu.count": None}}),
        ("driver", {"labels": {"nvidia.com/mig.config": "all-disabled"}}),
        ("driver", {"labels": {"pool": "a"}}),
        ("driver", {"annotations": {"note": "a"}}),
        ("shim", {"labels": {PRODUCT: "other"}}),
    ]:
        assert "may not change the metadata" in tries(cluster, chart, part, **metadata), metadata
    cluster.request("POST", "/api/v1/nodes", {"metadata": {"name": "other"}})
    refusal = tries(cluster, chart, "driver", "other", labels={PRODUCT: H100})
    cluster.request("DELETE", "/api/v1/nodes/other")
    assert "may only change node node1" in refusal

    chart.uninstall()
    eventually(lambda: ours(cluster) == earlier | theirs, "our labels to go while a pod runs")
    cluster.request("PATCH", NODE, {"metadata": {"labels": dict.fromkeys(theirs)}})
    pod.delete().goes()


@pytest.mark.repeat
def test_the_labels_go_when_they_are_turned_off(cluster, chart):
    chart.install("nodeLabels.enabled=true", "nodeLabels.migStrategy=Mixed")
    eventually(lambda: ours(cluster).get("nvidia.com/mig.strategy") == "mixed", "the labels")
    chart.upgrade()
    eventually(lambda: not ours(cluster), "the labels to go")
    chart.wait_until_ready()
    assert "may not change the metadata" in tries(cluster, chart, "driver", labels={PRODUCT: H100})


@pytest.mark.gates(since=34)
def test_an_old_manifest_gets_close_gpus_and_the_gpu_direct_devices(cluster, chart, workloads):
    def extras(pod):
        return pod.run("ls /dev/gdrdrv /dev/nvidia-fs0 /etc/cufile.json /dev/infiniband/* 2> /dev/null; true").split()

    chart.install("fakeGpus.model=a100-pcie", "gpuDirect.gdrcopy=true", "gpuDirect.gds=auto", "gpuDirect.mofed=false")
    for name in ("gdrdrv", "nvidia-fs0", "infiniband/uverbs0"):
        put_link(chart.hardware.root / "dev" / name, "/dev/null")
    for name in ("sys/module/nvidia_fs/refcnt", "etc/cufile.json"):
        put_file(chart.hardware.root / name, "")

    plain = workloads.running()
    eventually(lambda: next(iter(chart.devices())) == "gpu-4", "the whole socket to come first")
    four, two = (workloads.limited(count).wait_until_running() for count in (4, 2))
    assert [sorted(pod.devices()) for pod in (four, two)] == [[f"gpu-{n}" for n in range(4, 8)], ["gpu-2", "gpu-3"]]
    assert (extras(plain), extras(two)) == ([], ["/dev/gdrdrv", "/dev/nvidia-fs0", "/etc/cufile.json"])

    two.delete().goes()
    claim = workloads.claim(workloads.request(count=2), constraints=[{"matchAttribute": "gpu.nvidia.com/nvlinkIsland"}])
    asks = {"metadata": {"annotations": {"draplugin/gpu-direct": "mofed"}}}
    cluster.request("PATCH", f"{workloads.claims_path}/{claim['resourceClaimName']}", asks)
    pod = workloads.running(claim)
    assert (sorted(pod.devices()), extras(pod)) == (["gpu-2", "gpu-3"], ["/dev/infiniband/uverbs0"])
