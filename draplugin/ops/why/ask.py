"""Reads what `why` needs. However many pods are stuck, that is the same few lists."""

from dataclasses import replace

from draplugin.cluster.api import Api, Object
from draplugin.errors import Problem
from draplugin.names import selector
from draplugin.ops.objects import status_of
from draplugin.ops.parts import read_log
from draplugin.ops.survey import OURS, Lister, Survey, collection, slim
from draplugin.ops.why.answers import Answer, Code, State
from draplugin.ops.why.case import Case
from draplugin.ops.why.explain import explain, explain_all
from draplugin.ops.why.supply import Supply
from draplugin.ops.why.wants import extended_resources, extended_wants

# With the resources that could not be listed.
Answers = tuple[list[Answer], frozenset[str]]


def ask_about_pod(api: Api, namespace: str, name: str) -> Answers:
    pod = api.find(f"{collection('api/v1', 'pods', namespace)}/{name}")
    if pod is None:
        raise Problem(f"there is no pod {name} in namespace {namespace}: check the name, or give -n")
    lister = Lister(api)
    survey = _survey(lister, namespace, lister.dra("deviceclasses"), {"involvedObject.uid": pod["metadata"]["uid"]})
    case, supply = Case(pod, survey), Supply(survey)
    answer = explain(case, supply)
    if answer.state == State.STARTING and answer.causes[0].code in (Code.UNKNOWN, Code.IN_PROGRESS):
        # Our driver's log outlives Events.
        log = [line for driver in case.drivers for line in read_log(api, survey.part(driver, case.node, "driver"))]
        answer = explain(replace(case, driver_log=log), supply)
    return [answer], survey.forbidden


def ask_about_all(api: Api, namespace: str | None) -> Answers:
    lister = Lister(api)
    classes = lister.dra("deviceclasses")
    resources = extended_resources(Survey(classes=classes))

    def uses_dra(pod: Object) -> bool:
        has_claims = pod["spec"].get("resourceClaims") or status_of(pod).get("extendedResourceClaimStatus")
        return bool(has_claims or (not pod["spec"].get("nodeName") and any(extended_wants(pod, resources))))

    # Pods come first: a claim that is read after its pod is at least as far along.
    pods = [slim(pod) for pod in api.items(collection("api/v1", "pods", namespace)) if uses_dra(pod)]
    survey = _survey(lister, namespace, classes, {"involvedObject.kind": "Pod"})
    claims = (claim for claim in survey.claims if namespace in (None, claim["metadata"]["namespace"]))
    return explain_all(pods, claims, survey), survey.forbidden


def _survey(lister: Lister, namespace: str | None, classes: list[Object], events_about: dict[str, str]) -> Survey:
    # Other namespaces' claims hold devices too.
    claims = lister.dra("resourceclaims")
    if "resourceclaims" in lister.forbidden and namespace:
        claims = Lister(lister.api).dra("resourceclaims", namespace)
    return Survey(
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
