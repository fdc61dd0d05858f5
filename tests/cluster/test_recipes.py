"""The quota and the selectors of docs/recipes.md, with the real API server and scheduler."""

import json

import pytest

from tests import recipes
from tests.harness.cluster import ApiFailure
from tests.waiting import eventually


def test_the_quota_counts_devices(cluster, workloads):
    quotas = "/api/v1/namespaces/default/resourcequotas"
    cluster.request("POST", quotas, recipes.manifest("ResourceQuota"))
    eventually(lambda: cluster.get(f"{quotas}/gpus")["status"].get("used"), "the quota to count")
    workloads.claim(workloads.request(count=4), workloads.request("mig", 7, "mig.nvidia.com"))
    for device_class in ("gpu.nvidia.com", "extended.gpu.nvidia.com", "mig.nvidia.com"):
        with pytest.raises(ApiFailure, match=f"exceeded quota: gpus, requested: {device_class}"):
            workloads.claim(workloads.request(device_class=device_class))
    cluster.request("DELETE", f"{quotas}/gpus")


def test_the_selectors_find_their_gpus(cluster, install, workloads):
    if cluster.minor < 34:
        pytest.skip("the recipes are for resource.k8s.io/v1")
    cluster.run("kubectl", "apply", "-f", "-", input=json.dumps(recipes.manifest("ResourceClaimTemplate")))
    requests = [workloads.request(f"r{n}", where=where) for n, where in enumerate(recipes.selectors())]
    assert len(requests) == 6
    pod = workloads.running({"resourceClaimTemplateName": "best-pair"}, workloads.claim(*requests))
    results = [each for claim in pod.claims() for each in claim["status"]["allocation"]["devices"]["results"]]
    assert {each["request"]: each["device"] for each in results}["r5"] == "gpu-7"
    assert [each["device"] for each in results if each["request"] == "gpus/h100"] == ["gpu-0", "gpu-1"]
