"""Checks for node autoscalers that wait for nvidia.com/gpu in a node's allocatable, where DRA never puts it."""

from collections.abc import Iterator
from functools import partial

from draplugin.cluster.types import JsonObject, Node
from draplugin.ops.doctor.model import Check, Facts, Result, by_node
from draplugin.ops.view.objects import labels_of, name_of, status_of

# cluster-autoscaler keeps its status in this ConfigMap, also where the cloud runs it out of sight.
AUTOSCALER_STATUS = "cluster-autoscaler-status"
NODE_POOL_LABEL = "karpenter.sh/nodepool"

_GOOGLE = "cloud.google.com/gke-accelerator"
_AWS = "k8s.amazonaws.com/accelerator"
_AZURE = "kubernetes.azure.com/accelerator"


def cluster_autoscaler(facts: Facts) -> Iterator[Check]:
    check = partial(Check, "cluster-autoscaler")

    def judge(node: Node) -> Check | None:
        if not (trap := _label_that_needs_a_device_plugin(node)):
            return None
        label, fix = trap
        effect = (
            f"counts it as unready, since it has the label {label} and no allocatable GPU; "
            "by default all scaling stops once 45% of the nodes are unready"
        )
        if facts.has_cluster_autoscaler:
            return check(Result.WARN, f"cluster-autoscaler {effect}", fix)
        if not facts.snapshot.knows("configmaps"):
            return check(Result.UNKNOWN, f"if cluster-autoscaler runs here, it {effect}", fix)
        return None

    fine = (
        "no GPU node has a label that makes it wait for a device plugin"
        if facts.has_cluster_autoscaler or not facts.snapshot.knows("configmaps")
        else f"no sign of it: there is no ConfigMap {AUTOSCALER_STATUS}"
    )
    yield from list(by_node(facts.snapshot.nodes, judge)) or [check(Result.OK, fine)]


def karpenter(facts: Facts) -> Iterator[Check]:
    check = partial(Check, "karpenter")
    static = {pool["metadata"]["name"] for pool in facts.node_pools if "replicas" in pool["spec"]}
    node_claims = {claim.get("status", {}).get("nodeName"): claim for claim in facts.node_claims}
    fix = "give draplugin's nodes a NodePool with spec.replicas, and leave the others to a device plugin"

    def judge(node: Node) -> Check | None:
        pool = labels_of(node).get(NODE_POOL_LABEL)
        if pool is None or _has_allocatable(node, "nvidia.com/gpu") or not facts.shows_gpus(node):
            return None
        if not facts.snapshot.knows("nodepools", "nodeclaims"):
            detail = "Karpenter manages it, and you may not list NodePools and NodeClaims"
            return check(Result.UNKNOWN, detail, "ask again as someone who may")
        if resource := _awaited_resource(node, node_claims.get(name_of(node), {})):
            detail = (
                f"Karpenter launched it for {resource} and waits for a device plugin to report that, "
                "so the node is never initialized or consolidated"
            )
            return check(Result.WARN, detail, f"{fix}; then delete this node's NodeClaim")
        if pool in static:
            return check(Result.OK, f"NodePool {pool} has a fixed number of nodes")
        detail = (
            f"NodePool {pool} scales with demand, but by default Karpenter launches no node for a claim, "
            "and never initializes one that it launches for nvidia.com/gpu"
        )
        return check(Result.WARN, detail, fix)

    fine = "it manages no GPU node that lacks a device plugin"
    yield from list(by_node(facts.snapshot.nodes, judge)) or [check(Result.OK, fine)]


def _label_that_needs_a_device_plugin(node: Node) -> tuple[str, str] | None:
    """The cloud's GPU label and what to do about it, if cluster-autoscaler would count the node as unready."""
    labels = labels_of(node)
    if _has_allocatable(node, "nvidia.com/gpu"):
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
    return next((name for name in ours if not _has_allocatable(node, name)), None)


def _has_allocatable(node: Node, resource: str) -> bool:
    return (status_of(node).get("allocatable") or {}).get(resource, "0") != "0"
