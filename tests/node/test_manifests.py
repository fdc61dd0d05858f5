"""What a real driver does for manifests that were written for the device plugin: labels, devices, order and time."""

import dataclasses
import json
import re
import time

from draplugin.demo.node import NODE_NAME
from draplugin.driver.publish.labels import is_written
from draplugin.gpu.fake.kernel import put_file, put_link
from tests.fast.driver.test_rivals import add_pod, write_kubelets_file
from tests.fast.helpers import QUICK, free_port, probe, says
from tests.waiting import eventually

PRODUCT = "nvidia.com/gpu.product"
BRIDGED = (*QUICK, "--fake-model=a100-pcie")


def labels(node):
    found = node.api.items("nodes")[0]["metadata"].get("labels", {})
    return {key.removeprefix("nvidia.com/"): value for key, value in found.items()}


def merge_patches(node):
    """As the real server does it for a Node's labels and annotations. Returns the list of the patches."""
    answer, patches = node.api.answer, []

    def merging(method, path, query, body):
        if method == "PATCH" and path == f"/api/v1/nodes/{NODE_NAME}" and body:
            patches.append(body)
            before = node.api.items("nodes")[0]["metadata"]
            for field in ("labels", "annotations"):
                merged = before.get(field, {}) | body["metadata"][field]
                body["metadata"][field] = {key: value for key, value in merged.items() if value is not None}
        return answer(method, path, query, body)

    node.api.answer = merging
    return patches


def set_metadata(node, **fields):
    (found,) = node.api.items("nodes")
    node.api.put("nodes", found | {"metadata": found["metadata"] | fields})


def becomes(node, **wanted):
    wanted = {key.replace("__", "-").replace("_", "."): value for key, value in wanted.items()}
    eventually(lambda: wanted.items() <= labels(node).items(), f"the labels {wanted}", seconds=60)
    assert all(is_written(f"nvidia.com/{key}") for key in labels(node))


def test_the_labels_have_feature_discoverys_values_and_follow_mig(node, command):
    patches = merge_patches(node)
    node.plug_in(2)
    put_file(node.hardware.root / "sys/class/dmi/id/product_name", "Standard PC (Q35 + ICH9, 2009)\n")
    driver = node.driver(*QUICK, "--node-labels=true", gpus=2)
    found = eventually(lambda: labels(node), "the labels")
    assert abs(int(found.pop("gfd.timestamp")) - time.time()) < 600
    expected = """
        gpu.product=NVIDIA-H100-80GB-HBM3 gpu.count=2 gpu.memory=81559 gpu.family=hopper gpu.compute.major=9
        gpu.compute.minor=0 gpu.machine=Standard-PC-Q35-ICH9-2009 gpu.mode=compute gpu.replicas=1
        gpu.sharing-strategy=none mig.capable=true mig.strategy=single mps.capable=false vgpu.present=false
        cuda.driver.major=580 cuda.driver.minor=65 cuda.driver.rev=06 cuda.runtime.major=13 cuda.runtime.minor=0
        cuda.driver-version.major=580 cuda.driver-version.minor=65 cuda.driver-version.revision=06
        cuda.driver-version.full=580.65.06 cuda.runtime-version.major=13 cuda.runtime-version.minor=0
        cuda.runtime-version.full=13.0
    """
    assert (found, len(patches)) == (dict(pair.split("=") for pair in expected.split()), 1)

    command("fake", "mig", "gpu-0", "3g.40gb", "3g.40gb")
    becomes(node, gpu_product="NVIDIA-H100-80GB-HBM3-MIG-INVALID", gpu_count="0")
    command("fake", "mig", "gpu-1", "3g.40gb")
    becomes(node, gpu_product="NVIDIA-H100-80GB-HBM3-MIG-3g.40gb", gpu_count="3", gpu_memory="40448", gpu_slices_gi="3")
    driver.kill()
    node.driver("--node-labels=true", "--mig-strategy= Mixed", "--consumable-shares=4", gpus=2, devices=3)
    becomes(node, gpu_count="2", gpu_replicas="0", mig__3g_40gb_count="3", mig__3g_40gb_replicas="4")
    assert labels(node)["mig-3g.40gb.product"] == "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb-SHARED"
    assert "gpu.slices.gi" not in labels(node)


def test_feature_discovery_is_not_fought_and_only_our_own_labels_are_removed(node):
    patches = merge_patches(node)
    spec = {"nodeName": NODE_NAME, "containers": [{"name": "gpu-feature-discovery"}]}
    pod = node.api.put("pods", {"metadata": {"namespace": "nvidia", "name": "gfd"}, "spec": spec})
    nfds = {"nfd.node.kubernetes.io/feature-labels": f"cpu-model.id,{PRODUCT}"}
    set_metadata(node, labels={PRODUCT: "theirs"}, annotations=nfds)
    driver = node.driver("--node-labels=true", "--node-condition=true")
    eventually(lambda: node.api.items("nodes")[0].get("status"), "a round of reports")
    assert patches == []

    node.api.remove("pods", pod)
    becomes(node, gpu_count="4", gpu_product="theirs")
    metadata = node.api.items("nodes")[0]["metadata"]
    del metadata["labels"][PRODUCT], metadata["annotations"]["nfd.node.kubernetes.io/feature-labels"]
    set_metadata(node, **metadata)
    becomes(node, gpu_product="NVIDIA-H100-80GB-HBM3")

    driver.kill()
    set_metadata(node, labels=node.api.items("nodes")[0]["metadata"]["labels"] | {PRODUCT: "by-hand"})
    says(node.driver(), "removed the node's GPU labels")
    assert (labels(node), node.api.items("nodes")[0]["metadata"]["annotations"]) == ({"gpu.product": "by-hand"}, {})


def annotated(node, name, device, annotations):
    claim = node.allocate(name, device)
    (found,) = node.api.items("resourceclaims", {"fieldSelector": f"metadata.name={name}"})
    node.api.put("resourceclaims", found | {"metadata": found["metadata"] | {"annotations": annotations}})
    return claim


def test_gpu_direct_devices_go_only_where_they_are_due_and_stay_there(node):
    def extras(claim):
        assert node.prepare(claim).error == ""
        return in_spec(claim)

    def in_spec(claim):
        edits = json.dumps(node.spec(claim))
        return sorted(set(re.findall(r'ath": "/\w+/(gdrdrv|nvidia-fs\d|infiniband/\w+|udev|cufile.json)"', edits)))

    def old_pod(name, device):
        return annotated(node, name, device, {"resource.kubernetes.io/extended-resource-claim": "true"})

    def asking(name, text):
        return annotated(node, name, "gpu-3", {"draplugin/gpu-direct": text})

    driver, root = node.driver("--gdrcopy=TRUE", "--gds= Auto", "--mofed=false", gpus=5), node.hardware.root
    assert "this node has no /dev/gdrdrv" in node.prepare(asking("early", "gdrcopy")).error
    assert "has 'rdma'; allowed: gdrcopy, gds, mofed" in node.prepare(asking("wrong", "rdma")).error
    for name in ("gdrdrv", "nvidia-fs0", "infiniband/uverbs0", "infiniband/rdma_cm", "infiniband/umad0"):
        put_link(root / "dev" / name, "/dev/null")
    for name in ("run/udev/data", "etc/cufile.json"):
        put_file(root / name, "")
    assert extras(node.allocate("plain", "gpu-0")) == []
    assert extras(old_pod("before", "gpu-1")) == ["gdrdrv"]
    put_file(root / "sys/module/nvidia_fs/refcnt", "")
    old, storage = old_pod("after", "gpu-2"), ["cufile.json", "gdrdrv", "nvidia-fs0", "udev"]
    assert extras(old) == storage
    assert extras(asking("asks", " MOFED, ")) == ["infiniband/rdma_cm", "infiniband/uverbs0"]

    driver.kill()
    (spec := node.files_of(old)[-1]).unlink()
    node.driver(gpus=5)
    eventually(spec.exists, "the spec to be written again")
    assert in_spec(old) == extras(old) == storage
    assert extras(old_pod("later", "gpu-4")) == []


def first(node, count):
    return sorted(int(name[4:]) for name in list(node.offered())[:count])


def writes_to_slices(node):
    writes = []
    node.api.interfere = lambda method, path: writes.append(path) if method == "PUT" and "slices" in path else None
    return writes


def test_the_best_connected_free_gpus_come_first_and_a_restart_keeps_the_order(node, command):
    driver = node.driver(*BRIDGED, gpus=8)
    for attribute in ("nvlinkIsland", "pcieSwitch"):
        values = [device["attributes"][attribute]["string"] for device in node.offered().values()]
        assert (values[::2], len(set(values))) == (values[1::2], 4)
    node.running("one", "gpu-0")
    eventually(lambda: first(node, 4) == [4, 5, 6, 7], "the whole socket")
    driver.kill()
    writes, port = writes_to_slices(node), free_port()
    node.driver(*BRIDGED, f"--probe-port={port}", gpus=8)
    eventually(lambda: probe(port, "/readyz") == (200, "ok"), "readiness")
    assert writes == []

    node.running("two", "gpu-4")
    eventually(lambda: first(node, 4) == [2, 3, 6, 7], "the whole pairs")
    node.running("three", "gpu-6")
    eventually(lambda: first(node, 1) in ([1], [5], [7]), "a spare GPU, since all claims are for one")


def test_a_failing_topology_query_costs_only_its_attribute(node):
    failing, *others = node.plug_in(4, "a100-pcie").gpus
    node.change_hardware(gpus=(dataclasses.replace(failing, faults=("failing-topology",)), *others))
    node.driver(*BRIDGED)
    has = {
        name: {"nvlinkIsland", "pcieSwitch"} & device["attributes"].keys() for name, device in node.offered().items()
    }
    assert (has["gpu-0"], has["gpu-2"]) == ({"pcieSwitch"}, {"nvlinkIsland", "pcieSwitch"})


def test_equally_close_gpus_cost_no_write_and_a_degraded_one_comes_last(node, command):
    node.driver(*QUICK)
    writes = writes_to_slices(node)
    node.unprepare(node.running("one", "gpu-1"))
    node.running("two", "gpu-2")
    command("fake", "fault", "gpu-0", "thermal")
    eventually(lambda: list(node.offered()) == ["gpu-1", "gpu-2", "gpu-3", "gpu-0"], "the order")
    assert len(writes) == 1


def test_gpu_seconds_add_up_by_namespace_as_fractions_of_a_gpu(node, command):
    def counted(kind):
        found = re.search(rf'draplugin_{kind}_gpu_seconds_total{{workload_namespace="default"}} (\S+)', metrics[-1])
        return float(found[1]) if found else 0

    def scrape():
        metrics.append(probe(port, "/metrics")[1])
        return counted("allocated")

    def holding(name, device, **terms):
        node.edit_claim(claim := node.allocate(name, device), lambda devices: devices["results"][0].update(terms))
        assert node.prepare(claim).error == ""

    port, metrics = free_port(), []
    node.driver(*QUICK, f"--metrics-port={port}", "--consumable-shares=4", gpus=3)
    command("fake", "load", "gpu-0", "50", "--memory=0")
    command("fake", "mig", "gpu-1", "3g.40gb")
    eventually(lambda: "gpu-1-mig-3g40gb-9-0" in node.offered(), "the instance")
    began = time.monotonic()
    holding("share", "gpu-0", shareID="a", consumedCapacity={"shares": "1"})
    holding("instance", "gpu-1-mig-3g40gb-9-0")
    holding("admin", "gpu-2", adminAccess=True)
    eventually(lambda: scrape() > 2, "some GPU time")
    assert counted("allocated") <= (1 / 4 + 3 / 7) * (time.monotonic() - began)
    allocated, busy = counted("allocated"), counted("busy")
    eventually(lambda: scrape() > allocated, "some more")
    assert abs((counted("busy") - busy) / (counted("allocated") - allocated) - (1 / 8) / (1 / 4 + 3 / 7)) < 1e-6


def test_a_claim_between_two_scrapes_and_a_device_plugins_pods_count_too(node):
    def allocated():
        rows = re.findall(r'allocated_gpu_seconds_total{workload_namespace="(\w*)"} (\S+)', probe(port, "/metrics")[1])
        return {namespace: float(seconds) for namespace, seconds in rows}

    port = free_port()
    node.driver(*QUICK, f"--metrics-port={port}", gpus=2)
    node.unprepare(node.running("short", "gpu-1"))
    began, pods = time.monotonic(), [add_pod(node, name)["metadata"]["uid"] for name in ("a", "b")]
    before = eventually(allocated, "the short claim")["default"]
    assert before > 0
    uuid = node.hardware.read().gpus[0].uuid
    write_kubelets_file(node, {}, {uid: [f"{uuid}::{replica}"] for replica, uid in enumerate(pods)})
    add_pod(node, "another")
    total = eventually(lambda: (total := allocated()["default"] - before) > 3 and total, "the old pods' time")
    assert total <= time.monotonic() - began
