"""Why a Job, a Deployment or their like has fewer pods than it wants."""

from collections.abc import Iterator
from typing import cast

from draplugin.cluster.types import ApiObject, JsonObject
from draplugin.ops.view.objects import last_seen, moment, status_of
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.quota import quota_refusal
from draplugin.ops.why.targets import Found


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
    active = [pod for pod in found.pods if status_of(pod).get("phase") not in ("Succeeded", "Failed")]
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
