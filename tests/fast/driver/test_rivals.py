"""A device plugin and its pods, as the kubelet's file shows them."""

import json

import pytest

from draplugin.cluster.pods import NodePod
from draplugin.demo.node import NODE_NAME
from draplugin.driver.devices import Catalog
from draplugin.driver.rivals import Rival, is_named_for_gpus, taken_by
from draplugin.gpu.host_files.device_nodes import DeviceNode
from draplugin.gpu.model import Gpu
from draplugin.gpu.pci import Topology
from draplugin.gpu.scanner import Scan, UsableGpu
from draplugin.kubelet.device_manager import DeviceManagerState, read_device_manager
from tests.fast.helpers import mode_becomes
from tests.waiting import eventually

A, B, ELSEWHERE = (f"GPU-{digit * 8}-1234-1234-1234-123456789abc" for digit in "abc")
BOTH = ["gpu-0", "gpu-1"]
PLUGINS_VOLUME = {"name": "d", "hostPath": {"path": "/var/lib/kubelet/device-plugins/"}}


def write_kubelets_file(node, registered, pods=()):
    entries = [
        {"PodUID": uid, "ContainerName": "main", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"-1": ids}}
        for uid, ids in dict(pods).items()
    ]
    node.paths.device_plugins.mkdir(exist_ok=True)
    (scratch := node.home / "scratch").write_text(
        json.dumps({"Data": {"PodDeviceEntries": entries or None, "RegisteredDevices": registered}, "Checksum": 1})
    )
    scratch.rename(node.paths.device_plugins / "kubelet_internal_checkpoint")


def add_pod(node, name, **spec):
    return node.api.put(
        "pods", {"metadata": {"namespace": "default", "name": name}, "spec": {"nodeName": NODE_NAME} | spec}
    )


def offers(node, *names):
    eventually(lambda: list(node.offered()) == list(names), f"{names} to be offered")


@pytest.mark.parametrize(
    ("resource", "ids", "taken"),
    [
        ("nvidia.com/gpu", [A], ["gpu-0"]),
        ("nvidia.com/gpu.shared", [f"{B}::0", f"{B}::1"], ["gpu-1"]),
        ("example.com/accelerator", [A, B], BOTH),
        ("volcano.sh/vgpu-number", [f"{B}-7"], ["gpu-1"]),
        ("aliyun.com/gpu-mem", [f"{A}-_-31"], ["gpu-0"]),
        ("nvidia.com/gpu", ["nvidia1/vgpu0"], ["gpu-1"]),
        ("nvidia.com/mig-1g.5gb", [f"MIG-{A}/7/0"], ["gpu-0"]),
        ("example.com/card", ["0000:1C:00.0"], ["gpu-1"]),
        ("tencent.com/vcuda-core", ["tencent.com/vcuda-core-0"], BOTH),
        ("example.com/gpu", ["0", "1"], BOTH),
        ("nvidia.com/a100", [], BOTH),
        ("nvidia.com/gpu", [ELSEWHERE], []),
        ("example.com/gpu-passthrough", ["0000:3b:00.0"], []),
        ("nvidia.com/pgpu", ["45"], []),
        ("nvidia.com/GH100_H100_PCIE", ["7"], []),
        ("rdma/gpu_fabric", ["0", "1"], []),
        ("nvidia.com/gpu_ib", ["0"], []),
        ("example.com/gpu-nic", ["mlx5_0"], []),
        ("amd.com/gpu", ["card0"], []),
    ],
)
def test_a_rival_is_told_by_its_ids_and_by_its_name_only_where_they_do_not_say(resource, ids, taken):
    gpus = {
        f"gpu-{n}": UsableGpu(Gpu(n, uuid, n, pci_bus_id=address), DeviceNode(f"nvidia{n}", "", 195, n), Topology())
        for n, (uuid, address) in enumerate([(A, "0000:1a:00.0"), (B, "0000:1c:00.0")])
    }
    rival = Rival("it", frozenset(ids), is_named_for_gpus(resource, has_ids=bool(ids)))
    scan = Scan(other_iommu_groups=frozenset(["45"]))
    assert sorted(taken_by([rival], scan, {"gpu-0": A, "gpu-1": B}, Catalog(gpus))) == taken


@pytest.mark.parametrize("text", ["", "{", "null", '{"Data": []}', '{"Data": {"RegisteredDevices": 7}}', "[" * 9999])
def test_a_file_that_the_kubelet_could_not_read_either_lists_nothing(tmp_path, text):
    (tmp_path / "kubelet_internal_checkpoint").write_text(text)
    assert read_device_manager(tmp_path) == DeviceManagerState()


def test_a_static_pod_is_known_to_the_kubelet_by_another_uid():
    metadata = {"uid": "mirror", "namespace": "a", "name": "b", "annotations": {"kubernetes.io/config.mirror": "own"}}
    assert NodePod.of({"metadata": metadata, "spec": {}}).kubelet_uid == "own"


def test_a_pods_gpu_is_withheld_until_it_ends_although_the_file_still_lists_it(node):
    first, second, third, _ = (gpu.uuid for gpu in node.plug_in(4).gpus)
    finishing, deleted = add_pod(node, "finishing"), add_pod(node, "deleted")
    uids = [pod["metadata"]["uid"] for pod in (finishing, deleted)]
    write_kubelets_file(node, {}, {uids[0]: [first], uids[1]: [f"{second}::3"], "long-gone": [third]})
    node.driver(devices=2)
    offers(node, "gpu-2", "gpu-3")
    refusal = node.prepare(node.allocate("job", "gpu-0"), seconds=2).error
    assert "gpu-0 is still held by pod default/finishing, which has it from a device plugin" in refusal
    node.api.put("pods", finishing | {"status": {"phase": "Succeeded"}})
    node.api.remove("pods", deleted)
    offers(node, "gpu-0", "gpu-1", "gpu-2", "gpu-3")


def test_a_mig_instance_of_a_pod_costs_only_itself(node, command):
    node.driver(gpus=1)
    command("fake", "mig", "gpu-0", "3g.40gb", "3g.40gb")
    held, free = eventually(lambda: len(offered := node.offered()) == 2 and offered.values())
    pod = add_pod(node, "old")
    write_kubelets_file(node, {}, {pod["metadata"]["uid"]: [held["attributes"]["uuid"]["string"]]})
    offers(node, free["name"])


def test_a_plugin_that_starts_or_restarts_has_not_left(node):
    uuids = [gpu.uuid for gpu in node.plug_in(4).gpus]
    node.driver("--patience=0")
    add_pod(node, "gfd", containers=[{"image": "registry.example/nvidia/k8s-device-plugin:v1"}])
    plugin = add_pod(
        node, "nvdp", containers=[{"image": "registry.example/nvidia/k8s-device-plugin:v1"}], volumes=[PLUGINS_VOLUME]
    )
    assert "pod default/nvdp has yet to say" in mode_becomes(node, "Yielding").why
    write_kubelets_file(node, {"nvidia.com/gpu": uuids[:2]})
    offers(node, "gpu-2", "gpu-3")
    write_kubelets_file(node, {"nvidia.com/gpu": []})
    assert "a device plugin hands out" in node.prepare(node.allocate("job", "gpu-0")).error
    node.api.remove("pods", plugin)
    offers(node, "gpu-0", "gpu-1", "gpu-2", "gpu-3")


def test_a_paused_plugin_has_not_left_for_a_new_driver_either(node):
    def label(value):
        node.api.put(
            "nodes", {"metadata": {"name": NODE_NAME, "labels": {"nvidia.com/gpu.deploy.device-plugin": value}}}
        )

    label("paused-for-driver-upgrade")
    write_kubelets_file(node, {"nvidia.com/gpu": []})
    node.start("serve", "--fake-gpus=2", "--patience=0")
    assert "GPU Operator has paused" in mode_becomes(node, "Yielding").why
    label("false")
    offers(node, "gpu-0", "gpu-1")


def test_no_gpu_is_freed_because_the_kubelets_file_cannot_be_read(node):
    first, _ = (gpu.uuid for gpu in node.plug_in(2).gpus)
    write_kubelets_file(node, {}, {add_pod(node, "old")["metadata"]["uid"]: [first]})
    driver, file = node.driver(gpus=2, devices=1), node.paths.device_plugins / "kubelet_internal_checkpoint"
    file.with_name("loop").symlink_to(file.name)
    file.with_name("loop").replace(file)
    assert "still held by pod default/old" in node.prepare(node.allocate("job", "gpu-0"), seconds=2).error
    driver.kill()
    node.start("serve", "--fake-gpus=2")
    assert "cannot read which GPUs a device plugin has" in mode_becomes(node, "Yielding").why
