"""What the driver offers, and when it offers nothing."""

import dataclasses
import json
import shutil

import pytest

from draplugin.demo.node import NODE_NAME
from tests.fast.helpers import TestNode, free_port, probe, says
from tests.waiting import eventually


def the_slice(node):
    (found,) = node.api.items("resourceslices")
    return found


def uuids(node):
    return {name: device["attributes"]["uuid"]["string"] for name, device in node.offered().items()}


@pytest.mark.parametrize("served", [("v1beta1", "v1beta2", "v1"), ("v1beta1", "v1beta2"), ("v1alpha3", "v1beta1")])
def test_the_slice_has_nvidias_names_in_the_newest_version_served(served):
    with TestNode(served) as node:
        node.driver("--fake-model", " A100 40GB", gpus=2)
        found = the_slice(node)
        assert found["apiVersion"] == f"resource.k8s.io/{served[-1]}"
        assert found["metadata"]["ownerReferences"][0]["uid"] == node.api.items("nodes")[0]["metadata"]["uid"]
        device = found["spec"]["devices"][1]
        assert device.pop("name") == "gpu-1"
        assert (device["basic"] if served[-1] == "v1beta1" else device) == {
            "attributes": {
                "type": {"string": "gpu"},
                "uuid": {"string": node.hardware.read().gpus[1].uuid},
                "productName": {"string": "NVIDIA A100-SXM4-40GB"},
                "brand": {"string": "Nvidia"},
                "architecture": {"string": "Ampere"},
                "nvlinkIsland": {"string": "nvswitch"},
                "addressingMode": {"string": "HMM"},
                "cudaComputeCapability": {"version": "8.0.0"},
                "driverVersion": {"version": "580.65.6"},
                "cudaDriverVersion": {"version": "13.0.0"},
                "resource.kubernetes.io/pciBusID": {"string": "0000:1c:00.0"},
                "resource.kubernetes.io/pcieRoot": {"string": "pci0000:19"},
                "resource.kubernetes.io/numaNode": {"int": 1},
            },
            "capacity": {"memory": {"value": "40Gi"}},
        }


def test_a_wiped_or_edited_slice_comes_back_also_after_a_broken_watch(node):
    node.driver()
    wanted = the_slice(node)["spec"]

    def restored():
        slices = node.api.items("resourceslices")
        return [(found["spec"], bool(found["metadata"].get("labels"))) for found in slices] == [(wanted, True)]

    for break_watch in (lambda: None, node.api.break_watches):
        break_watch()
        node.api.remove("resourceslices", the_slice(node))
        eventually(restored, "the wiped slice")
        edited = the_slice(node)
        del edited["spec"]["devices"][0], edited["metadata"]["labels"]
        break_watch()
        node.api.put("resourceslices", edited)
        eventually(restored, "the edited slice")


def test_a_restart_and_a_broken_watch_cause_no_write(node):
    node.driver().kill()
    requests, port = [], free_port()
    node.api.interfere = lambda method, path: requests.append((method, path))
    node.driver(f"--probe-port={port}")
    eventually(lambda: probe(port, "/readyz") == (200, "ok"), "readiness")
    node.api.break_watches()
    eventually(lambda: sum("watch=true" in path for _, path in requests) >= 4, "new watches")
    assert {method for method, _ in requests} == {"GET"}
    assert all(NODE_NAME in path for _, path in requests if "?" in path)


def test_it_is_ready_only_once_it_has_published(node):
    node.api.interfere = lambda method, _: 403 if method == "POST" else None
    port = free_port()
    driver = node.start("serve", "--fake-gpus=1", f"--probe-port={port}")
    says(driver, "the API server answered 403")
    assert (probe(port, "/healthz")[0], probe(port, "/readyz")[0]) == (200, 503)
    node.api.interfere = lambda *_: None
    eventually(lambda: probe(port, "/readyz") == (200, "ok"), "readiness")
    assert list(node.offered()) == ["gpu-0"]


def test_a_name_stays_with_its_gpu_when_minors_are_shuffled(node):
    driver = node.driver()
    before, claim = uuids(node), node.running("job", "gpu-0")
    driver.kill()
    node.api.remove("resourceslices", the_slice(node))
    shutil.rmtree(node.paths.cdi_dir)
    node.change_hardware(gpus=tuple(dataclasses.replace(gpu, minor=3 - gpu.minor) for gpu in node.hardware.read().gpus))
    node.driver()
    assert uuids(node) == before
    assert node.prepare(claim).error == ""
    assert node.spec(claim)["devices"][0]["containerEdits"]["deviceNodes"][0]["path"] == "/dev/nvidia3"


def test_a_replaced_driver_is_noticed(node):
    node.driver()
    running = node.running("before", "gpu-0")
    node.change_hardware(driver_version="590.01.02")

    def has_new_files(claim):
        mounts = " ".join(mount["hostPath"] for mount in node.spec(claim)["containerEdits"]["mounts"])
        return "libcuda.so.590.01.02" in mounts and "580.65.06" not in mounts

    assert has_new_files(node.running("after", "gpu-1"))
    eventually(lambda: has_new_files(running), "the running claim's spec, which a container restart uses")
    eventually(lambda: node.offered()["gpu-0"]["attributes"]["driverVersion"] == {"version": "590.1.2"}, "the slice")


def test_a_missing_file_is_named_and_nothing_is_offered_until_it_is_back(node):
    node.driver()
    (library := node.hardware.root / "usr/lib64/libcuda.so.580.65.06").unlink()
    claim = node.allocate("job", "gpu-0")
    assert f"{library} is missing" in node.prepare(claim).error
    assert node.leftovers(claim) == []
    eventually(lambda: not node.offered(), "the slice to go")
    node.change_hardware()
    eventually(node.offered, "the slice to return")
    assert node.prepare(claim).error == ""


def test_with_no_nvml_it_stays_registered_and_says_why(node):
    port = free_port()
    driver = node.start("serve", f"--host-root={node.home}", f"--probe-port={port}")
    says(driver, "offering no GPUs: libnvidia-ml.so.1 is not under the driver root /: install the NVIDIA driver")
    assert "libnvidia-ml.so.1" in probe(port, "/readyz")[1]
    claim = node.allocate("job", "gpu-0")
    assert "libnvidia-ml.so.1" in node.prepare(claim).error
    node.unprepare(claim)


def test_it_offers_none_while_someone_else_hands_out_the_gpus(node):
    driver = node.driver()
    (kubernetes_node,), claim = node.api.items("nodes"), node.allocate("job", "gpu-0")
    theirs = the_slice(node) | {"metadata": {"name": "theirs"}}
    theirs["spec"]["driver"] = "gpu.other.example"

    node.api.put("resourceslices", theirs)
    eventually(lambda: not node.offered(), "our slice to go")
    says(driver, "offering no GPUs: the DRA driver gpu.other.example hands out this node's GPUs")
    assert "gpu.other.example" in node.prepare(claim).error
    node.api.remove("resourceslices", theirs)
    eventually(node.offered, "our slice to return")

    node.api.put("nodes", kubernetes_node | {"status": {"allocatable": {"nvidia.com/gpu": "4"}}})
    eventually(lambda: not node.offered(), "our slice to go")
    says(driver, "offering no GPUs: a device plugin hands out this node's GPUs as nvidia.com/gpu")
    node.api.put("nodes", kubernetes_node | {"status": {"allocatable": {"nvidia.com/gpu": "0"}}})
    eventually(node.offered, "our slice to return")


def test_a_predecessors_slices_are_cleared_away(node):
    spec = {"driver": "gpu.nvidia.com", "nodeName": NODE_NAME, "pool": {"name": NODE_NAME, "generation": 7}}
    node.api.put("resourceslices", {"metadata": {"name": "stale"}, "spec": spec})
    node.driver()
    assert the_slice(node)["metadata"]["name"] != "stale"


def test_hooks_in_an_earlier_versions_specs_get_an_environment_even_with_nvml_down(node):
    driver = node.driver()
    claim = node.running("job", "gpu-0")
    driver.kill()
    spec, hook = node.spec(claim), {"hookName": "createContainer", "path": "/usr/bin/nvidia-cdi-hook"}
    spec["containerEdits"]["hooks"] = [hook]
    node.files_of(claim)[-1].write_text(json.dumps(spec))
    node.change_hardware(init_error=9)
    node.start("serve", "--fake-gpus=4")
    spec["containerEdits"]["hooks"] = [hook | {"env": ["NVIDIA_CTK_DEBUG=false"]}]
    eventually(lambda: node.spec(claim) == spec, "the hook's environment")
