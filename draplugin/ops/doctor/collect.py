"""Reads what `doctor` needs. It asks only a few nodes themselves, however many there are."""

import re
from dataclasses import replace
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.types import JsonObject
from draplugin.names import RESOURCE_API_VERSIONS
from draplugin.ops.doctor.admission import harmless_pod, privileged_pod
from draplugin.ops.doctor.autoscalers import AUTOSCALER_STATUS, NODE_POOL_LABEL
from draplugin.ops.doctor.model import DryRun, Facts, Plan
from draplugin.ops.view.components import ComponentState, read_log
from draplugin.ops.view.kubelets import kubelet_version
from draplugin.ops.view.objects import is_ready, labels_of, name_of
from draplugin.ops.view.snapshot import OURS, ClusterSnapshot, Lister, collection

_MOST_NODES_ASKED = 3
_KARPENTER = "apis/karpenter.sh/v1"
_GATE = re.compile(r'^kubernetes_feature_enabled\{name="(\w+)".*\} ([01])$', re.MULTILINE)


def collect_facts(api: Api, plan: Plan) -> Facts:
    server_version = api.request("GET", "/version").get("gitVersion", "")
    group = api.find("/apis/resource.k8s.io") or {"versions": []}
    served = tuple(name for name in RESOURCE_API_VERSIONS if any(v["version"] == name for v in group["versions"]))
    lister = Lister(api)
    daemonsets = lister.items(collection("apis/apps/v1", "daemonsets"))
    facts = Facts(plan, ClusterSnapshot(), server_version, served, daemonsets, _gates(api, "/metrics"))
    namespace = facts.namespace
    nodes = lister.core("nodes")
    has_karpenter = any(NODE_POOL_LABEL in labels_of(node) for node in nodes) and api.find(f"/{_KARPENTER}")
    autoscaler_status = lister.core("configmaps", None, {"fieldSelector": f"metadata.name={AUTOSCALER_STATUS}"})
    facts = replace(
        facts,
        quotas=lister.core("resourcequotas", namespace),
        has_cluster_autoscaler=bool(autoscaler_status),
        node_pools=lister.items(collection(_KARPENTER, "nodepools")) if has_karpenter else [],
        node_claims=lister.items(collection(_KARPENTER, "nodeclaims")) if has_karpenter else [],
    )
    snapshot = ClusterSnapshot(
        nodes=nodes,
        slices=lister.dra("resourceslices") if served else [],
        claims=lister.dra("resourceclaims") if served else [],
        classes=lister.dra("deviceclasses") if served else [],
        our_pods=lister.core("pods", None, OURS),
        events=lister.core("events", namespace, {"fieldSelector": "type=Warning"}),
        forbidden=frozenset(lister.forbidden),
    )
    facts = replace(facts, snapshot=snapshot)
    live = list(filter(is_ready, facts.gpu_nodes))
    one_of_each_version = list({kubelet_version(node): name_of(node) for node in live}.values())
    ailing = [
        node
        for node in live
        if facts.component(node, "driver").state in (ComponentState.NOT_READY, ComponentState.DOWN)
    ]
    where = _where_to_try(api, namespace)
    return replace(
        facts,
        kubelet_gates={
            name: _gates(api, f"/api/v1/nodes/{name}/proxy/metrics") for name in one_of_each_version[:_MOST_NODES_ASKED]
        },
        driver_logs={
            name_of(node): read_log(api, facts.component(node, "driver")) for node in ailing[:_MOST_NODES_ASKED]
        },
        privileged_dry_run=_try(api, where, privileged_pod(facts)) if where else None,
        harmless_dry_run=_try(api, where, harmless_pod(facts)) if where == namespace else None,
    )


def parse_gates(metrics: str) -> dict[str, bool]:
    return {name: value == "1" for name, value in _GATE.findall(metrics)}


def _gates(api: Api, path: str) -> dict[str, bool]:
    try:
        return parse_gates(api.text(path))
    except ApiError:
        return {}


def _where_to_try(api: Api, namespace: str) -> str | None:
    """A new namespace will get the cluster's default Pod Security, as `default` does unless it has labels."""
    try:
        if api.find(f"/api/v1/namespaces/{namespace}"):
            return namespace
        stand_in = api.find("/api/v1/namespaces/default")
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return namespace
    return "default" if stand_in and "pod-security.kubernetes.io/enforce" not in labels_of(stand_in) else None


def _try(api: Api, namespace: str, pod: JsonObject) -> DryRun:
    try:
        api.request("POST", collection("api/v1", "pods", namespace), pod, {"dryRun": "All"})
    except ApiError as error:
        if error.status is None:
            raise
        return DryRun(namespace, str(error).partition("is forbidden: ")[2] or str(error))
    return DryRun(namespace)
