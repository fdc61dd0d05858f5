"""Reads what `doctor` needs. It asks only a few nodes of each release themselves, however many there are."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.brake import LABEL as BRAKE_LABEL
from draplugin.cluster.types import JsonObject
from draplugin.names import RESOURCE_API_VERSIONS
from draplugin.ops.doctor.admission import harmless_pod, privileged_pod
from draplugin.ops.doctor.model import DryRun, Facts, Plan
from draplugin.ops.doctor.neighbours import AUTOSCALER_STATUS, NODE_POOL_LABEL
from draplugin.ops.view.components import ComponentState, read_log
from draplugin.ops.view.objects import is_ready, kubelet_version, labels_of, name_of
from draplugin.ops.view.snapshot import Lister, collection

_MOST_NODES_ASKED = 3
_KARPENTER = "apis/karpenter.sh/v1"
_GATE = re.compile(r'^kubernetes_feature_enabled\{name="(\w+)".*\} ([01])$', re.MULTILINE)


def collect_releases(api: Api, plan: Plan, *, of_any_driver: bool = False) -> list[Facts]:
    """For each release that fits the plan, or else for the planned one. The cluster is read once for all."""
    cluster = _read_cluster(api, plan)
    plans = [
        replace(plan, driver_name=release.driver_name, namespace=release.namespace, release=release.name)
        for release in cluster.releases
        if (replace(plan, driver_name=release.driver_name) if of_any_driver else plan).fits(release)
    ]
    gates_of = cache(lambda node: _gates(api, f"/api/v1/nodes/{node}/proxy/metrics"))
    return [_read_release(api, replace(cluster, plan=each), gates_of) for each in plans or [plan]]


def _read_cluster(api: Api, plan: Plan) -> Facts:
    server_version = api.request("GET", "/version").get("gitVersion", "")
    group = api.find("/apis/resource.k8s.io") or {"versions": []}
    served = tuple(name for name in RESOURCE_API_VERSIONS if any(v["version"] == name for v in group["versions"]))
    lister = Lister(api)
    daemonsets = lister.items(collection("apis/apps/v1", "daemonsets"))
    nodes = lister.core("nodes")
    has_karpenter = any(NODE_POOL_LABEL in labels_of(node) for node in nodes) and api.find(f"/{_KARPENTER}")
    autoscaler_status = lister.core("configmaps", None, {"fieldSelector": f"metadata.name={AUTOSCALER_STATUS}"})
    node_pools = lister.items(collection(_KARPENTER, "nodepools")) if has_karpenter else []
    node_claims = lister.items(collection(_KARPENTER, "nodeclaims")) if has_karpenter else []
    return Facts(
        plan,
        lister.snapshot(nodes, has_dra=bool(served)),
        server_version,
        served,
        daemonsets,
        server_gates=_gates(api, "/metrics"),
        has_cluster_autoscaler=bool(autoscaler_status),
        node_pools=node_pools,
        node_claims=node_claims,
    )


def _read_release(api: Api, facts: Facts, gates_of: Callable[[str], dict[str, bool]]) -> Facts:
    lister, namespace = Lister(api), facts.namespace
    quotas = lister.core("resourcequotas", namespace)
    brakes = lister.core("configmaps", namespace, {"labelSelector": BRAKE_LABEL})
    events = lister.core("events", namespace, {"fieldSelector": "type=Warning"})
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
        snapshot=replace(facts.snapshot, events=events, forbidden=facts.snapshot.forbidden | lister.forbidden),
        quotas=quotas,
        brakes=brakes,
        kubelet_gates={name: gates_of(name) for name in one_of_each_version[:_MOST_NODES_ASKED]},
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
