"""Reads what `why` needs. However many pods are stuck, that is the same few lists."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from draplugin.cluster.api import Api, ApiError, unless_gone
from draplugin.cluster.features import version
from draplugin.cluster.types import DeviceClass, DeviceTaintRule, JsonObject, Pod
from draplugin.errors import Problem
from draplugin.names import selector
from draplugin.ops.view.components import OURS, read_log, why_not_offering
from draplugin.ops.view.objects import NOT_ENDED, has_claims
from draplugin.ops.view.snapshot import ClusterSnapshot, Lister, collection, selector_query
from draplugin.ops.why.answers import Answer, Code, State
from draplugin.ops.why.availability import Availability
from draplugin.ops.why.context import PodContext, volume_claims
from draplugin.ops.why.explain import explain, explain_all, explain_subject
from draplugin.ops.why.extended import asks_for_gpus
from draplugin.ops.why.requests import extended_requests, extended_resources
from draplugin.ops.why.scheduler.node_filters import Requests, requests_of_pod
from draplugin.ops.why.targets import Target, find_target
from draplugin.ops.why.verdict import Verdict
from draplugin.reasons import Message

# With the resources that could not be listed.
Answers = tuple[list[Answer], frozenset[str]]

_MOST_LOGS_READ = 10


def explain_targets(api: Api, namespace: str, targets: Sequence[Target]) -> Answers:
    lister, found = Lister(api), [find_target(api, namespace, target) for target in targets]
    only = found[0].object["metadata"]["uid"] if [target.kind for target in targets] == ["Pod"] else None
    pods = [pod for each in found for pod in each.pods]
    events_about = {"involvedObject.uid": only} if only else {}
    snapshot = _snapshot(lister, namespace, lister.dra("deviceclasses"), pods, events_about)
    availability, logs = Availability(snapshot), dict[str, list[str]]()

    def with_the_log(pod: Pod) -> Answer:
        answer = explain(context := PodContext(pod, snapshot), availability)
        if answer.state == State.STARTING and answer.causes[0].code in (Code.UNKNOWN, Code.IN_PROGRESS):
            # Our driver's log outlives Events.
            if context.node not in logs and len(logs) < _MOST_LOGS_READ:
                drivers = (snapshot.component(driver, context.node, "driver") for driver in context.drivers)
                logs[context.node] = [line for driver in drivers for line in read_log(api, driver)]
            return explain(replace(context, driver_log=logs.get(context.node)), availability)
        return answer

    answers = (
        answer for each in found for answer in explain_subject(each, list(map(with_the_log, each.pods)), snapshot)
    )
    return list({(answer.kind, answer.name): answer for answer in answers}.values()), snapshot.forbidden


def explain_cluster(api: Api, namespace: str | None, labels: str | None = None) -> Answers:
    """With `labels`, only the pods that have them, and no claims."""
    lister = Lister(api)
    classes = lister.dra("deviceclasses")
    resources = extended_resources(ClusterSnapshot(classes=classes))

    def uses_dra(pod: Pod) -> bool:
        if has_claims(pod):
            return True
        return not pod["spec"].get("nodeName") and (asks_for_gpus(pod) or any(extended_requests(pod, resources)))

    # Pods come first: a claim that is read after its pod is at least as far along.
    pods = lister.items(collection("api/v1", "pods", namespace), selector_query(labels), uses_dra)
    if "pods" in lister.forbidden:
        where = f"in namespace {namespace}: check -n" if namespace else "in all namespaces: give -n"
        raise Problem(f"you may not list the pods {where}")
    if namespace and not pods and _is_absent(api, namespace):
        raise Problem(f"there is no namespace {namespace}: check -n")
    snapshot = _snapshot(lister, namespace, classes, pods, {"involvedObject.kind": "Pod"})
    claims = (claim for claim in snapshot.claims if not labels and namespace in (None, claim["metadata"]["namespace"]))
    return explain_all(pods, claims, snapshot), snapshot.forbidden


def _is_absent(api: Api, namespace: str) -> bool:
    with suppress(ApiError):  # A tenant may not read namespaces.
        return api.find(f"/api/v1/namespaces/{namespace}") is None
    return False


def _snapshot(
    lister: Lister, namespace: str | None, classes: list[DeviceClass], pods: list[Pod], events_about: dict[str, str]
) -> ClusterSnapshot:
    # Other namespaces' claims hold devices too.
    claims, as_tenant = lister.dra("resourceclaims"), Lister(lister.api)
    if "resourceclaims" in lister.forbidden and namespace:
        claims = as_tenant.dra("resourceclaims", namespace)
    snapshot = ClusterSnapshot(
        claims=claims,
        claims_namespace=None if as_tenant.forbidden else namespace,
        classes=classes,
        templates=lister.dra("resourceclaimtemplates", namespace),
        slices=lister.dra("resourceslices"),
        nodes=lister.core("nodes"),
        our_pods=lister.core("pods", None, OURS),
        events=[
            event
            for telling in ({"type": "Warning"}, {"reason": "Pulling"})
            for event in lister.core("events", namespace, {"fieldSelector": selector(events_about | telling)})
        ],
    )
    if pending := [pod for pod in pods if not pod["spec"].get("nodeName")]:
        lack_room = any(Verdict.of(pod).is_about_resources for pod in pending)
        snapshot = replace(
            snapshot,
            server_version=version((lister.api.find("/version") or {}).get("gitVersion", "")),
            taint_rules=_taint_rules(lister),
            why_no_slices=_why_no_slices(lister.api, snapshot),
            requests_by_node=_requests_by_node(lister) if lack_room else {},
            volume_selectors=_volume_selectors(lister) if any(map(volume_claims, pending)) else {},
        )
    return replace(snapshot, forbidden=frozenset(lister.forbidden))


def _taint_rules(lister: Lister) -> list[DeviceTaintRule]:
    """They are in another version of the API than the rest, if the server has them at all."""
    for served in lister.api.request("GET", "/apis/resource.k8s.io")["versions"]:
        resources = (lister.api.find(f"/apis/{served['groupVersion']}") or {}).get("resources") or []
        if any(resource["name"] == "devicetaintrules" for resource in resources):
            with unless_gone():
                return lister.items(f"/apis/{served['groupVersion']}/devicetaintrules")
    return []


def _volume_selectors(lister: Lister) -> dict[str, JsonObject]:
    specs = (volume["spec"] for volume in lister.core("persistentvolumes") if volume["status"].get("phase") == "Bound")
    return {
        f"{spec['claimRef']['namespace']}/{spec['claimRef']['name']}": required
        for spec in specs
        if (required := (spec.get("nodeAffinity") or {}).get("required")) and spec.get("claimRef")
    }


def _requests_by_node(lister: Lister) -> dict[str, dict[str, Requests]]:
    by_node: dict[str, dict[str, Requests]] = defaultdict(dict)

    def note(pod: Pod) -> bool:
        by_node[pod["spec"]["nodeName"]][pod["metadata"]["uid"]] = requests_of_pod(pod)
        return False  # Every pod of a large cluster would not fit in memory.

    lister.items("/api/v1/pods", {"fieldSelector": f"spec.nodeName!=,{NOT_ENDED}"}, note)
    return by_node


def _why_no_slices(api: Api, snapshot: ClusterSnapshot) -> dict[tuple[str, str], Message]:
    """A driver that offers nothing has no slice to say why in, so that is read from its log."""
    silent = [
        (driver, node)
        for (driver, node, role), component in snapshot.components.items()
        if role == "driver" and component.is_running and not snapshot.slices_on(driver, node)
    ]
    logs = {place: read_log(api, snapshot.component(*place, "driver")) for place in silent[:_MOST_LOGS_READ]}
    return {place: message for place, log in logs.items() if (message := why_not_offering(log)).reason}
