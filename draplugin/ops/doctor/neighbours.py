"""Checks for other software that DRA or the chart can confuse: node autoscalers, and Argo CD.

Autoscalers wait for nvidia.com/gpu in a node's allocatable, where DRA never puts it.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

from draplugin.cluster.types import ApiObject, DeviceClass, JsonObject, Node
from draplugin.ops.doctor.model import Check, Facts, by_node, ok, unknown, warn
from draplugin.ops.text import some
from draplugin.ops.view.objects import annotations_of, has_allocatable, labels_of, name_of

# cluster-autoscaler keeps its status in this ConfigMap, also where the cloud runs it out of sight.
AUTOSCALER_STATUS = "cluster-autoscaler-status"
NODE_POOL_LABEL = "karpenter.sh/nodepool"

_GOOGLE = "cloud.google.com/gke-accelerator"
_AWS = "k8s.amazonaws.com/accelerator"
_AZURE = "kubernetes.azure.com/accelerator"
_IGNORE_HEALTH = "argocd.argoproj.io/ignore-healthcheck"
_GATE = "DRAExtendedResource"


def cluster_autoscaler(facts: Facts) -> Iterator[Check]:

    def judge(node: Node) -> Check | None:
        if not (trap := _label_that_needs_a_device_plugin(node)):
            return None
        label, fix = trap
        effect = (
            f"counts it as unready, since it has the label {label} and no allocatable GPU; "
            "by default all scaling stops once 45% of the nodes are unready"
        )
        if facts.has_cluster_autoscaler:
            return warn(f"cluster-autoscaler {effect}", fix)
        if not facts.snapshot.knows("configmaps"):
            return unknown(f"if cluster-autoscaler runs here, it {effect}", fix)
        return None

    fine = (
        "no GPU node has a label that makes it wait for a device plugin"
        if facts.has_cluster_autoscaler or not facts.snapshot.knows("configmaps")
        else f"no sign of it: there is no ConfigMap {AUTOSCALER_STATUS}"
    )
    yield from list(by_node(facts.snapshot.nodes, judge)) or [ok(fine)]


def karpenter(facts: Facts) -> Iterator[Check]:
    static = {pool["metadata"]["name"] for pool in facts.node_pools if "replicas" in pool["spec"]}
    node_claims = {claim.get("status", {}).get("nodeName"): claim for claim in facts.node_claims}
    fix = "give draplugin's nodes a NodePool with spec.replicas, and leave the others to a device plugin"

    def judge(node: Node) -> Check | None:
        pool = labels_of(node).get(NODE_POOL_LABEL)
        if pool is None or has_allocatable(node, "nvidia.com/gpu") or not facts.shows_gpus(node):
            return None
        if not facts.snapshot.knows("nodepools", "nodeclaims"):
            detail = "Karpenter manages it, and you may not list NodePools and NodeClaims"
            return unknown(detail, "ask again as someone who may")
        if resource := _awaited_resource(node, node_claims.get(name_of(node), {})):
            detail = (
                f"Karpenter launched it for {resource} and waits for a device plugin to report that, "
                "so the node is never initialized or consolidated"
            )
            return warn(detail, f"{fix}; then delete this node's NodeClaim")
        if pool in static:
            return ok(f"NodePool {pool} has a fixed number of nodes")
        detail = (
            f"NodePool {pool} scales with demand, but by default Karpenter launches no node for a claim, "
            "and never initializes one that it launches for nvidia.com/gpu"
        )
        return warn(detail, fix)

    fine = "it manages no GPU node that lacks a device plugin"
    yield from list(by_node(facts.snapshot.nodes, judge)) or [ok(fine)]


def _label_that_needs_a_device_plugin(node: Node) -> tuple[str, str] | None:
    """The cloud's GPU label and what to do about it, if cluster-autoscaler would count the node as unready."""
    labels = labels_of(node)
    if has_allocatable(node, "nvidia.com/gpu"):
        return None
    if _GOOGLE in labels:
        # GKE's own autoscaler and the open-source one know different labels.
        is_gke = "cloud.google.com/gke-nodepool" in labels
        exemption = f"cloud.google.com/{'gke-nvidia-gpu-dra-driver' if is_gke else 'gke-gpu-dra-driver'}"
        return None if labels.get(exemption) == "true" else (_GOOGLE, f"give its node pool the label {exemption}=true")
    if _AWS in labels:
        return _AWS, f"remove the label {_AWS} from its node group"
    if _AZURE in labels:
        return _AZURE, "Azure has no exemption for DRA: keep such nodes few, or run a device plugin on them instead"
    return None


def _awaited_resource(node: Node, node_claim: JsonObject) -> str | None:
    if labels_of(node).get("karpenter.sh/initialized") == "true":
        return None
    requests = node_claim.get("spec", {}).get("resources", {}).get("requests", {})
    ours = (name for name in requests if name.startswith(("nvidia.com/gpu", "nvidia.com/mig-")))
    return next((name for name in ours if not has_allocatable(node, name)), None)


def argo_cd(facts: Facts) -> Iterator[Check]:
    """What would keep it from calling the install Synced and Healthy."""
    driver = facts.our_daemonsets.get("driver")
    if driver is None or not _is_tracked(driver):
        yield ok("no install has Argo CD's tracking annotation or label")
        return
    found, classes = [], filter(_is_tracked, facts.our_classes)
    if dropped := [name_of(each) for each in classes if _lost_its_resource_name(each)]:
        detail = f"the server drops extendedResourceName from DeviceClass {some(dropped)}, so it stays OutOfSync"
        fix = f"turn the gate {_GATE} on, or set deviceClass.extendedResourceName to an empty string"
        found.append(warn(detail, fix))
    if annotations_of(driver).get(_IGNORE_HEALTH) != "true":
        detail = "a node that offers no GPUs has a driver that is not Ready, which keeps the Application Progressing"
        found.append(warn(detail, f"upgrade the chart, which sets {_IGNORE_HEALTH} on the driver"))
    yield from found or [ok("nothing that is checked for keeps the Application OutOfSync or Progressing")]


def _is_tracked(found: ApiObject) -> bool:
    is_annotated = "argocd.argoproj.io/tracking-id" in annotations_of(found)
    return is_annotated or "argocd.argoproj.io/instance" in labels_of(found)


def _lost_its_resource_name(device_class: DeviceClass) -> bool:
    """Argo CD applies as kubectl does, so what it sent is in an annotation."""
    with suppress(ValueError, LookupError, TypeError):
        sent = json.loads(annotations_of(device_class)["kubectl.kubernetes.io/last-applied-configuration"])
        return bool(sent["spec"]["extendedResourceName"]) and not device_class["spec"].get("extendedResourceName")
    return False
