"""Reads what `doctor` needs. It asks only a few nodes themselves, however many there are."""

import re
from dataclasses import replace
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError, Object
from draplugin.names import RESOURCE_API_VERSIONS
from draplugin.ops.doctor.admission import harmless_pod, privileged_pod
from draplugin.ops.doctor.facts import Facts, Plan, Trial
from draplugin.ops.kubelets import kubelet_version
from draplugin.ops.objects import is_ready, labels_of, name_of
from draplugin.ops.parts import PartState, read_log
from draplugin.ops.survey import OURS, Lister, Survey, collection

_MOST_NODES_ASKED = 3
_GATE = re.compile(r'^kubernetes_feature_enabled\{name="(\w+)".*\} ([01])$', re.MULTILINE)


def gather(api: Api, plan: Plan) -> Facts:
    server_version = api.request("GET", "/version").get("gitVersion", "")
    group = api.find("/apis/resource.k8s.io") or {"versions": []}
    served = tuple(name for name in RESOURCE_API_VERSIONS if any(v["version"] == name for v in group["versions"]))
    lister = Lister(api)
    daemonsets = lister.items(collection("apis/apps/v1", "daemonsets"))
    facts = Facts(plan, Survey(), server_version, served, daemonsets, _gates(api, "/metrics"))
    namespace = facts.namespace
    facts = replace(facts, quotas=lister.core("resourcequotas", namespace))
    survey = Survey(
        nodes=lister.core("nodes"),
        slices=lister.dra("resourceslices") if served else [],
        claims=lister.dra("resourceclaims") if served else [],
        classes=lister.dra("deviceclasses") if served else [],
        our_pods=lister.core("pods", None, OURS),
        events=lister.core("events", namespace, {"fieldSelector": "type=Warning"}),
        forbidden=frozenset(lister.forbidden),
    )
    facts = replace(facts, survey=survey)
    live = list(filter(is_ready, facts.gpu_nodes))
    one_of_each_version = list({kubelet_version(node): name_of(node) for node in live}.values())
    ailing = [node for node in live if facts.part(node, "driver").state in (PartState.NOT_READY, PartState.DOWN)]
    where = _where_to_try(api, namespace)
    return replace(
        facts,
        kubelet_gates={
            name: _gates(api, f"/api/v1/nodes/{name}/proxy/metrics") for name in one_of_each_version[:_MOST_NODES_ASKED]
        },
        driver_logs={name_of(node): read_log(api, facts.part(node, "driver")) for node in ailing[:_MOST_NODES_ASKED]},
        privileged_trial=_try(api, where, privileged_pod(facts)) if where else None,
        harmless_trial=_try(api, where, harmless_pod(facts)) if where == namespace else None,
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


def _try(api: Api, namespace: str, pod: Object) -> Trial:
    try:
        api.request("POST", collection("api/v1", "pods", namespace), pod, {"dryRun": "All"})
    except ApiError as error:
        if error.status is None:
            raise
        return Trial(namespace, str(error).partition("is forbidden: ")[2] or str(error))
    return Trial(namespace)
