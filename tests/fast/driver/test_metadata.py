"""Where a container gets its device metadata file, if at all."""

import json
from pathlib import Path

DIRECTORY = "/var/run/kubernetes.io/dra-device-attributes"
POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"


def in_both_versions(text):
    beta, alpha = map(json.loads, text.splitlines())
    assert [each.pop("apiVersion") for each in (beta, alpha)] == [
        "metadata.resource.k8s.io/v1beta1",
        "metadata.resource.k8s.io/v1alpha1",
    ]
    assert beta == alpha
    return beta


def prepared(node, name, annotations, *devices):
    claim = node.allocate(name, *devices)
    (found,) = node.api.items("resourceclaims", {"fieldSelector": f"metadata.name={name}"})
    found["metadata"]["annotations"] = annotations
    node.api.put("resourceclaims", found)
    assert node.prepare(claim).error == ""
    mounts = (mount for device in node.spec(claim)["devices"] for mount in device["containerEdits"].get("mounts", []))
    return {mount["containerPath"]: in_both_versions(Path(mount["hostPath"]).read_text()) for mount in mounts}


def test_the_file_has_the_slices_attributes_and_goes_where_the_claim_says(node):
    driver = node.driver(gpus=5)
    files = prepared(node, "job", {POD_CLAIM_NAME: "gpus"}, "gpu-0", "gpu-1")
    (request,) = files[f"{DIRECTORY}/resourceclaimtemplates/gpus/gpu/gpu.nvidia.com-metadata.json"]["requests"]
    assert {each["name"]: each["attributes"] for each in request["devices"]} == {
        name: node.offered()[name]["attributes"] for name in ("gpu-0", "gpu-1")
    }
    by_name = f"{DIRECTORY}/resourceclaims/odd/gpu/gpu.nvidia.com-metadata.json"
    assert list(prepared(node, "odd", {POD_CLAIM_NAME: "../../etc"}, "gpu-2")) == [by_name]
    assert prepared(node, "without", {"draplugin/device-metadata": " False"}, "gpu-3") == {}
    driver.kill()
    node.driver("--device-metadata=false", gpus=5)
    assert prepared(node, "off", {}, "gpu-4") == {}
