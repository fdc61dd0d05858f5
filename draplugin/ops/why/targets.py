"""What `why` can be asked about by name: the pods that belong to each, and why it has fewer than it wants."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from draplugin.cluster.api import Api
from draplugin.cluster.selectors import as_query
from draplugin.cluster.types import ApiObject, JsonObject, Pod
from draplugin.errors import Problem
from draplugin.ops.view.objects import claims_named_by, has_ended, last_seen, moment
from draplugin.ops.view.snapshot import ClusterSnapshot, collection, slim
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.verdict import quota_refusal


@dataclass(frozen=True)
class Kind:
    # Empty for resource.k8s.io, whose version depends on the server.
    api: str
    short_name: str = ""
    # The kind through which it has its pods.
    through: str = ""


KINDS = {
    "Pod": Kind("api/v1", "po"),
    "Job": Kind("apis/batch/v1"),
    "CronJob": Kind("apis/batch/v1", "cj", through="Job"),
    "Deployment": Kind("apis/apps/v1", "deploy", through="ReplicaSet"),
    "ReplicaSet": Kind("apis/apps/v1", "rs"),
    "StatefulSet": Kind("apis/apps/v1", "sts"),
    "DaemonSet": Kind("apis/apps/v1", "ds"),
    "ResourceClaim": Kind(""),
}


@dataclass(frozen=True)
class Target:
    kind: str
    name: str


@dataclass(frozen=True)
class Found:
    kind: str
    object: JsonObject
    pods: list[Pod]
    # Those that make its pods: itself, or its ReplicaSets or Jobs.
    controllers: list[JsonObject] = field(default_factory=list)


def kind_named(word: str) -> str | None:
    """As kubectl takes it: deploy, Deployment, deployments or deployment.apps."""
    word = word.lower().partition(".")[0]
    return next(
        (name for name, kind in KINDS.items() if word and word in (name.lower(), _plural(name), kind.short_name)), None
    )


def path_of(api: Api, kind: str, namespace: str) -> str:
    return collection(KINDS[kind].api or f"apis/{api.resource_api()}", _plural(kind), namespace)


def find_target(api: Api, namespace: str, target: Target) -> Found:
    path = partial(path_of, api, namespace=namespace)
    if (found := api.find(f"{path(target.kind)}/{target.name}")) is None:
        advice = (
            "write KIND/NAME, or nothing for every stuck pod"
            if kind_named(target.name)
            else "check the name, or give -n"
        )
        raise Problem(f"there is no {target.kind.lower()} {target.name} in namespace {namespace}: {advice}")
    if target.kind == "Pod":
        return Found(target.kind, found, [found])
    if target.kind == "ResourceClaim":
        users = (pod for pod in api.items(path("Pod")) if target.name in claims_named_by(pod))
        return Found(target.kind, found, list(map(slim, users)))
    query = {"labelSelector": as_query(found["spec"].get("selector") or {})}

    def owned(kind: str, owners: list[JsonObject]) -> list[JsonObject]:
        uids = {owner["metadata"]["uid"] for owner in owners}
        return [
            slim(each)
            for each in api.items(path(kind), query)
            if any(owner["uid"] in uids for owner in each["metadata"].get("ownerReferences") or [])
        ]

    controllers = owned(through, [found]) if (through := KINDS[target.kind].through) else [found]
    return Found(target.kind, found, cast(list[Pod], owned("Pod", controllers)), controllers)


def _plural(kind: str) -> str:
    return f"{kind.lower()}s"


def missing_pods(found: Found, snapshot: ClusterSnapshot) -> Iterator[Cause]:
    metadata = found.object["metadata"]
    describe = f"kubectl describe -n {metadata['namespace']} {found.kind.lower()}/{metadata['name']}"
    for failed in _conditions(found.object, "Failed"):
        detail = f"It has failed ({failed.get('reason')}: {failed.get('message')}), and makes no more pods:"
        yield Cause(Code.NOT_DRA, detail, describe)
    if ended_at(found.object):
        return
    if found.object["spec"].get("suspend"):
        yield Cause(
            Code.NOT_DRA, "It is suspended, by hand or by a queue such as Kueue, and so makes no pods:", describe
        )
        return
    active = [pod for pod in found.pods if not has_ended(pod)]
    if len(active) >= (wanted := sum(map(_wanted, found.controllers))):
        if not active:
            yield Cause(Code.IN_PROGRESS, "It has no pod, and wants none at present.")
        return
    # A refusal is over once a pod has been made since.
    made = max((moment(pod["metadata"]["creationTimestamp"]) for pod in found.pods), default=0)
    events = (
        e for each in found.controllers for e in snapshot.events_of(cast(ApiObject, each)) if last_seen(e) >= made
    )
    refusals = [
        *(each.get("message") for each in _conditions(found.object, "ReplicaFailure")),
        *(event.get("message") for event in events if event.get("reason") == "FailedCreate"),
    ]
    if refusals:
        what = f"It has {len(active)} of {wanted} pods, and cannot make more"
        other = Cause(Code.NOT_DRA, f"{what}: {refusals[0]}", describe)
        yield quota_refusal(refusals[0] or "", metadata["namespace"], what) or other
    elif not active:
        failures = sum((each.get("status") or {}).get("failed", 0) for each in found.controllers)
        why = f"it waits before it tries again, after {failures} failed" if failures else "no Event says why"
        yield Cause(Code.IN_PROGRESS, f"It has no pod at present, and {why}:", describe)


def ended_at(job: JsonObject) -> str | None:
    ends = (*_conditions(job, "Complete"), *_conditions(job, "Failed"))
    return next((each.get("lastTransitionTime") or job["metadata"]["creationTimestamp"] for each in ends), None)


def _wanted(controller: JsonObject) -> int:
    spec, status = controller["spec"], controller.get("status") or {}
    if "parallelism" in spec:
        left = spec.get("completions", spec["parallelism"]) - status.get("succeeded", 0)
        return 0 if ended_at(controller) or spec.get("suspend") else int(min(spec["parallelism"], left))
    return int(spec.get("replicas", status.get("desiredNumberScheduled", 0)))


def _conditions(found: JsonObject, kind: str) -> list[JsonObject]:
    conditions = (found.get("status") or {}).get("conditions") or []
    return [each for each in conditions if (each["type"], each["status"]) == (kind, "True")]
