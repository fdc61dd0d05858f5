"""Reads what `why` needs. However many pods are stuck, that is the same few lists."""

from dataclasses import replace

from draplugin.cluster.api import Api
from draplugin.cluster.types import DeviceClass, Pod
from draplugin.errors import Problem
from draplugin.names import selector
from draplugin.ops.view.components import read_log
from draplugin.ops.view.objects import status_of
from draplugin.ops.view.snapshot import OURS, ClusterSnapshot, Lister, collection, slim
from draplugin.ops.why.answers import Answer, Code, State
from draplugin.ops.why.availability import Availability
from draplugin.ops.why.context import PodContext
from draplugin.ops.why.explain import explain, explain_all
from draplugin.ops.why.requests import extended_requests, extended_resources

# With the resources that could not be listed.
Answers = tuple[list[Answer], frozenset[str]]


def explain_pod(api: Api, namespace: str, name: str) -> Answers:
    pod = api.find(f"{collection('api/v1', 'pods', namespace)}/{name}")
    if pod is None:
        raise Problem(f"there is no pod {name} in namespace {namespace}: check the name, or give -n")
    lister = Lister(api)
    snapshot = _snapshot(lister, namespace, lister.dra("deviceclasses"), {"involvedObject.uid": pod["metadata"]["uid"]})
    context, availability = PodContext(pod, snapshot), Availability(snapshot)
    answer = explain(context, availability)
    if answer.state == State.STARTING and answer.causes[0].code in (Code.UNKNOWN, Code.IN_PROGRESS):
        # Our driver's log outlives Events.
        log = [
            line
            for driver in context.drivers
            for line in read_log(api, snapshot.component(driver, context.node, "driver"))
        ]
        answer = explain(replace(context, driver_log=log), availability)
    return [answer], snapshot.forbidden


def explain_cluster(api: Api, namespace: str | None) -> Answers:
    lister = Lister(api)
    classes = lister.dra("deviceclasses")
    resources = extended_resources(ClusterSnapshot(classes=classes))

    def uses_dra(pod: Pod) -> bool:
        has_claims = pod["spec"].get("resourceClaims") or status_of(pod).get("extendedResourceClaimStatus")
        return bool(has_claims or (not pod["spec"].get("nodeName") and any(extended_requests(pod, resources))))

    # Pods come first: a claim that is read after its pod is at least as far along.
    pods = [slim(pod) for pod in api.items(collection("api/v1", "pods", namespace)) if uses_dra(pod)]
    snapshot = _snapshot(lister, namespace, classes, {"involvedObject.kind": "Pod"})
    claims = (claim for claim in snapshot.claims if namespace in (None, claim["metadata"]["namespace"]))
    return explain_all(pods, claims, snapshot), snapshot.forbidden


def _snapshot(
    lister: Lister, namespace: str | None, classes: list[DeviceClass], events_about: dict[str, str]
) -> ClusterSnapshot:
    # Other namespaces' claims hold devices too.
    claims = lister.dra("resourceclaims")
    if "resourceclaims" in lister.forbidden and namespace:
        claims = Lister(lister.api).dra("resourceclaims", namespace)
    return ClusterSnapshot(
        claims=claims,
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
        forbidden=frozenset(lister.forbidden),
    )
