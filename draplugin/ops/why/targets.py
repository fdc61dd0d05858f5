"""What `why` can be asked about by name, and the pods that belong to each."""

from dataclasses import dataclass, field
from functools import partial
from typing import cast

from draplugin.cluster.api import Api
from draplugin.cluster.selectors import as_query
from draplugin.cluster.types import JsonObject, Pod
from draplugin.errors import Problem
from draplugin.ops.view.objects import status_of
from draplugin.ops.view.snapshot import collection, slim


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
        return Found(target.kind, found, [slim(pod) for pod in api.items(path("Pod")) if _names(pod, target.name)])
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


def _names(pod: Pod, claim: str) -> bool:
    status = status_of(pod)
    entries = [
        *(pod["spec"].get("resourceClaims") or []),
        *(status.get("resourceClaimStatuses") or []),
        status.get("extendedResourceClaimStatus") or {},
    ]
    return any(entry.get("resourceClaimName") == claim for entry in entries)
