"""Tells which state a pod is in and since when, and hands it to the rules for that state."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import cast

from draplugin.cluster.claims import consumers_of, results_of
from draplugin.cluster.types import ApiObject, Pod, ResourceClaim
from draplugin.ops.text import some
from draplugin.ops.view.objects import condition, container_states, has_ended, moment, name_of, status_of
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.answers import Answer, Cause, Code, State
from draplugin.ops.why.availability import Availability
from draplugin.ops.why.context import PodContext
from draplugin.ops.why.pending import why_pending
from draplugin.ops.why.requests import requests_of
from draplugin.ops.why.running import faulty_workload, trouble_while_running
from draplugin.ops.why.starting import why_not_starting
from draplugin.ops.why.targets import Found, ended_at, missing_pods
from draplugin.ops.why.terminating import why_terminating

# How long the controller may take to let go of a deleted claim.
_USUAL_SECONDS = 15


def explain(context: PodContext, availability: Availability) -> Answer:
    state, since = state_of(context.pod)
    seconds = context.snapshot.now - since
    match state:
        case State.PENDING:
            causes = why_pending(context, availability, seconds)
        case State.STARTING:
            causes = why_not_starting(context, seconds)
        case State.RUNNING:
            causes = trouble_while_running(context)
        case State.TERMINATING | State.FINISHING:
            causes = why_terminating(context, since)
        case State.FINISHED:
            causes = list(faulty_workload(context))
    answer = _answer("Pod", context.pod, state, since, context.snapshot.now, list(dict.fromkeys(causes)))
    return replace(answer, node=context.node or None, claims=context.claim_names)


def explain_all(pods: Iterable[Pod], claims: Iterable[ResourceClaim], snapshot: ClusterSnapshot) -> list[Answer]:
    """Those that are stuck, longest first."""
    availability, contexts = Availability(snapshot), (PodContext(pod, snapshot) for pod in pods)
    answers = [answer for context in contexts if _is_stuck(answer := explain(context, availability), context)]
    deleted = (_deleted_claim(claim, snapshot) for claim in claims if "deletionTimestamp" in claim["metadata"])
    return _longest_first([*answers, *(answer for answer in deleted if answer.causes[0].code != Code.IN_PROGRESS)])


def explain_subject(found: Found, of_its_pods: list[Answer], snapshot: ClusterSnapshot) -> list[Answer]:
    """For something that was asked about by name: its own answer if it has one, and those of its pods that wait."""
    if found.kind == "Pod":
        return of_its_pods
    metadata, waiting = found.object["metadata"], _longest_first(answer for answer in of_its_pods if answer.causes)
    if found.kind == "ResourceClaim" and "deletionTimestamp" in metadata:
        return [_deleted_claim(cast(ResourceClaim, found.object), snapshot), *waiting]
    is_active = any(answer.state != State.FINISHED for answer in of_its_pods)
    if found.kind == "ResourceClaim":
        causes = [] if is_active else [_unused_claim(cast(ResourceClaim, found.object))]
    else:
        causes = list(missing_pods(found, snapshot))
    if waiting and not causes:
        return waiting
    ended = ended_at(found.object)
    state = State.FINISHED if ended else State.PENDING if causes else State.RUNNING
    since = moment(ended or metadata["creationTimestamp"])
    return [_answer(found.kind, cast(ApiObject, found.object), state, since, snapshot.now, causes), *waiting]


def state_of(pod: Pod) -> tuple[State, float]:
    """The times are those in the pod itself, which do not expire."""
    metadata, phase, states = pod["metadata"], status_of(pod).get("phase"), container_states(pod)
    created = moment(metadata["creationTimestamp"])
    if deadline := metadata.get("deletionTimestamp"):
        return State.TERMINATING, moment(deadline) - metadata.get("deletionGracePeriodSeconds", 0)
    ends = [state["terminated"] for state in states if "terminated" in state]
    ended = max((moment(end["finishedAt"]) for end in ends if end.get("finishedAt")), default=created)
    if has_ended(pod):
        return State.FINISHED, ended
    if not pod["spec"].get("nodeName"):
        return State.PENDING, created
    policy = pod["spec"].get("restartPolicy")
    for_good = policy == "Never" or (policy == "OnFailure" and not any(end.get("exitCode") for end in ends))
    if states and len(ends) == len(states) and for_good:
        return State.FINISHING, ended

    def changed(kind: str) -> float:
        return moment(condition(pod, kind).get("lastTransitionTime") or metadata["creationTimestamp"])

    if phase != "Running":
        return State.STARTING, changed("PodScheduled")
    # After a reboot the phase stays Running while the claims are prepared again.
    has_sandbox = condition(pod, "PodReadyToStartContainers").get("status") != "False"
    return State.RUNNING if has_sandbox else State.STARTING, changed("PodReadyToStartContainers")


def _is_stuck(answer: Answer, context: PodContext) -> bool:
    if answer.state == State.FINISHED:
        return False
    codes = {cause.code for cause in answer.causes} - {Code.IN_PROGRESS}
    if answer.state == State.PENDING and not context.pod["spec"].get("schedulingGates"):
        # Whatever keeps it from a node keeps it from its devices. A scheduling gate is a queue, and so is meant.
        may_use_dra = (
            context.claim_names or requests_of(context) or not context.snapshot.knows("deviceclasses", "nodes")
        )
        return bool(codes if may_use_dra else codes - {Code.NOT_DRA})
    return bool(codes - {Code.NOT_DRA, *([Code.NODE_DOWN] if answer.state == State.RUNNING else [])})


def _longest_first(answers: Iterable[Answer]) -> list[Answer]:
    return sorted(answers, key=lambda answer: (answer.since, answer.namespace, answer.name))


def _unused_claim(claim: ResourceClaim) -> Cause:
    if not (devices := [f"{result['device']} in pool {result['pool']}" for result in results_of(claim)]):
        return Cause(Code.IN_PROGRESS, "No pod uses it. It gets devices once one does.")
    fix = f"kubectl delete -n {claim['metadata']['namespace']} resourceclaim/{name_of(claim)}"
    detail = f"It holds {some(devices)}, and no pod uses it. If that lasts, free them with:"
    return Cause(Code.CLAIM_UNUSED, detail, fix)


def _deleted_claim(claim: ResourceClaim, snapshot: ClusterSnapshot) -> Answer:
    metadata, name = claim["metadata"], name_of(claim)
    namespace, since = metadata["namespace"], moment(metadata["deletionTimestamp"])
    if pods := [pod["name"] for pod in consumers_of(claim)]:
        detail = f"It stays for as long as it is reserved for pod {some(pods)}. To end that:"
        cause = Cause(Code.CLAIM_IN_USE, detail, f"kubectl delete pod -n {namespace} {' '.join(pods)}")
    elif snapshot.now - since < _USUAL_SECONDS:
        cause = Cause(Code.IN_PROGRESS, "It is being removed.")
    else:
        detail = (
            f"No pod has it, and it waits for the controller of finalizer {some(metadata.get('finalizers') or [])}:"
        )
        cause = Cause(Code.FINALIZER, detail, f"kubectl describe -n {namespace} resourceclaim/{name}")
    return _answer("ResourceClaim", claim, State.TERMINATING, since, snapshot.now, [cause])


def _answer(kind: str, found: ApiObject, state: State, since: float, now: float, causes: list[Cause]) -> Answer:
    stamp, seconds = datetime.fromtimestamp(since, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"), max(0, int(now - since))
    return Answer(kind, found["metadata"]["namespace"], name_of(found), None, state, stamp, seconds, [], causes)
