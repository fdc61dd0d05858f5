"""What `doctor` concludes beside cluster-autoscaler, Karpenter and Argo CD."""

import pytest

from tests import recipes
from tests.fast import objects as o
from tests.fast.ops.test_doctor import BARE, conclusions, daemonset, on, result

GKE = {"cloud.google.com/gke-accelerator": "nvidia-l4", "cloud.google.com/gke-nodepool": "gpus"}
AWS = {"k8s.amazonaws.com/accelerator": "nvidia-l4"}
KARPENTER = {"karpenter.sh/nodepool": "draplugin", "karpenter.k8s.aws/instance-gpu-manufacturer": "nvidia"}
TRACKED = {"argocd.argoproj.io/tracking-id": "app"}


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({"labels": GKE}, "warn"),
        ({"labels": GKE | {"cloud.google.com/gke-gpu-dra-driver": "true"}}, "warn"),
        ({"labels": GKE | dict([recipes.exemptions()[0][1].split("=")])}, "ok"),
        ({"labels": AWS}, "warn"),
        ({"labels": AWS, "allocatable": {"nvidia.com/gpu": "0"}}, "warn"),
        ({"labels": AWS, "allocatable": {"nvidia.com/gpu": "8"}}, "ok"),
        ({"labels": {"kubernetes.azure.com/accelerator": "nvidia"}}, "warn"),
        ({"labels": {"nvidia.com/gpu.present": "true"}}, "ok"),
    ],
)
def test_cluster_autoscaler_and_the_clouds_labels(node, expected):
    assert result("cluster-autoscaler", on(**node), has_cluster_autoscaler=True) == expected


def test_a_label_matters_only_where_cluster_autoscaler_may_run():
    assert result("cluster-autoscaler", on(labels=AWS)) == "ok"
    unread = o.snapshot(nodes=[o.node(labels=AWS)], forbidden=frozenset({"configmaps"}), **BARE)
    assert result("cluster-autoscaler", unread) == "unknown"


def test_karpenter():
    static = [recipes.manifest("NodePool")]
    assert result("karpenter", on(labels=KARPENTER), node_pools=static) == "ok"
    assert result("karpenter", on(labels={"karpenter.sh/nodepool": "cpus"})) == "ok"
    assert result("karpenter", on(labels=KARPENTER, allocatable={"nvidia.com/gpu": "1"})) == "ok"
    assert "launches no node for a claim" in conclusions("karpenter", on(labels=KARPENTER))[0].detail
    launched = {"spec": {"resources": {"requests": {"cpu": "1", "nvidia.com/gpu": "1"}}}, "status": {"nodeName": "n1"}}
    (check,) = conclusions("karpenter", on(labels=KARPENTER), node_claims=[launched])
    assert (check.result, "launched it for nvidia.com/gpu" in check.detail) == ("warn", True)
    unread = o.snapshot(nodes=[o.node(labels=KARPENTER)], forbidden=frozenset({"nodepools"}), **BARE)
    assert result("karpenter", unread) == "unknown"


def test_argo_cd():
    def fixes(annotations, **facts):
        driver, device_class = daemonset("driver"), o.device_class()
        driver["metadata"]["annotations"] = device_class["metadata"]["annotations"] = annotations
        found = conclusions("argo-cd", o.snapshot(classes=[device_class]), daemonsets=[driver], **facts)
        return " ".join(check.fix for check in found)

    current = TRACKED | {"argocd.argoproj.io/ignore-healthcheck": "true"}
    assert fixes({}) == fixes(current) == ""
    assert "upgrade the chart" in fixes(TRACKED)
    assert fixes(current | {"kubectl.kubernetes.io/last-applied-configuration": "[not JSON"}) == ""


@pytest.mark.parametrize(
    ("annotations", "server", "fix"),
    [
        (
            {"draplugin/extended-resource-name": "nvidia.com/gpu"},
            "v1.35.1",
            "with deviceClass.extendedResourceGate=true",
        ),
        ({"draplugin/extended-resource-name": ""}, "v1.36.2", ""),
        ({}, "v1.36.2", "again"),
    ],
    ids=["left out under Argo CD", "none is wanted", "stored by an earlier chart"],
)
def test_a_class_with_no_resource_name(annotations, server, fix):
    device_class = o.device_class()
    device_class["metadata"] |= {"annotations": annotations, "labels": {"app.kubernetes.io/name": "draplugin"}}
    facts = {
        "daemonsets": [daemonset("driver")],
        "server_gates": {"DRAExtendedResource": True},
        "server_version": server,
    }
    (check,) = conclusions("extended-resource", o.snapshot(classes=[device_class]), **facts)
    assert (check.result, check.fix.endswith(fix)) == ("warn" if fix else "ok", True)
