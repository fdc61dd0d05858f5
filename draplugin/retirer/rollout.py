"""Tells the chart's rollout policy which of our pods the DaemonSet controller may delete.

The controller deletes an old pod that is not Ready, even if its replacement can never start. It decides from its
cache, so the pod may be Ready again when the request arrives. So the policy keeps an old pod whatever its state, until
it is marked here. A refusal halts the rollout on every node, so a pod is marked as soon as keeping it serves nothing.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from draplugin.cluster.api import Api, unless_gone
from draplugin.cluster.types import Pod
from draplugin.names import selector
from draplugin.ops.text import group_by
from draplugin.ops.uninstall.helm import Release
from draplugin.ops.view.components import COMPONENT_LABEL
from draplugin.ops.view.objects import (
    annotations_of,
    condition,
    is_staying,
    labels_of,
    moment,
    name_of,
    node_affinity,
    status_of,
)

log = logging.getLogger(__name__)

MARK = "draplugin/Replaceable"
# On a pod and its template: a digest of the chart's template, which the policy knows too.
TEMPLATE = "draplugin/template"
_ROLLING_SECONDS = 1
_AT_REST_SECONDS = 5
# A pod that runs this long without being Ready is on a paused node, say, where its replacement will do no better.
_RUNS_UNREADY_SECONDS = 60


@dataclass(frozen=True)
class PodState:
    """The little that is needed of a pod, since there may be ten thousand."""

    name: str
    node: str
    revision: str
    # As the API spells it; None while the pod is Ready.
    unready_since: str | None
    # When its container started, if the kubelet says that it runs and fails its readiness probe.
    runs_unready_since: float | None = None
    # Whether the kubelet has tried to start its container, and that does not run.
    is_failing: bool = False
    # Whether it has the condition MARK, whether that is True for this spell of being unready, and whether it is False.
    has_condition: bool = False
    is_marked: bool = False
    is_protected: bool = False
    # When it last became Ready or stopped being so, as the API spells it.
    changed_at: str = ""
    # Whether the chart has changed its template since.
    is_outdated: bool = False
    created_at: str = ""

    @classmethod
    def of(cls, pod: Pod, template: str | None) -> Self:
        ready, container = condition(pod, "Ready"), (status_of(pod).get("containerStatuses") or [{}])[0]
        since = ready.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"]
        started_at = ((container.get("state") or {}).get("running") or {}).get("startedAt")
        mark = condition(pod, MARK)
        return cls(
            name=name_of(pod),
            node=pod["spec"].get("nodeName") or _target_node(pod),
            revision=labels_of(pod).get("controller-revision-hash", ""),
            unready_since=None if ready.get("status") == "True" else since,
            runs_unready_since=moment(started_at) if started_at and not container.get("ready") else None,
            is_failing=bool(container) and not container.get("started"),
            has_condition=bool(mark),
            is_marked=mark.get("status") == "True" and mark.get("lastTransitionTime") == since,
            is_protected=mark.get("status") == "False",
            changed_at=since,
            created_at=pod["metadata"]["creationTimestamp"],
            is_outdated=annotations_of(pod).get(TEMPLATE) != template,
        )


def _target_node(pod: Pod) -> str:
    """The controller names the node in the pod's affinity, and the scheduler may not have bound it yet."""
    return str(node_affinity(pod)["nodeSelectorTerms"][0]["matchFields"][0]["values"][0])


def _with_others_on_its_node(pods: Sequence[PodState]) -> Iterator[tuple[PodState, list[PodState]]]:
    by_node = group_by(pods, lambda pod: pod.node)
    for pod in pods:
        yield pod, [other for other in by_node[pod.node] if other is not pod]


def replaceable(
    pods: Sequence[PodState], now: float, *, some_are_misscheduled: bool, all_are_updated: bool = False
) -> Iterator[tuple[PodState, str]]:
    """Of one DaemonSet's pods, those that the policy would keep for nothing, each with the reason.

    With `all_are_updated`, each node that matches has a new pod.
    """
    working_revisions = {pod.revision for pod in pods if pod.unready_since is None}
    for pod, others in _with_others_on_its_node(pods):
        if pod.is_outdated and (reason := _why_replaced(pod, others, some_are_misscheduled and all_are_updated)):
            yield pod, reason
            continue
        # The controller deletes a node's only pod when that node no longer matches the DaemonSet.
        if pod.unready_since is None or not (others or some_are_misscheduled):
            continue
        if others and all(other.is_failing for other in others):
            continue
        unready_for = now - moment(pod.unready_since)
        runs_unready_for = min(unready_for, now - pod.runs_unready_since) if pod.runs_unready_since else 0
        # A replacement that is not scheduled yet, or of which the kubelet has said nothing, may have a bad image.
        no_untried_replacement = not others or any(other.runs_unready_since for other in others)
        if any(other.revision in working_revisions for other in others):
            yield pod, "its replacement's revision is Ready on some node"
        elif runs_unready_for > _RUNS_UNREADY_SECONDS and no_untried_replacement:
            yield pod, "it runs, and does not become Ready"


def _why_replaced(pod: PodState, others: Sequence[PodState], lone_pods_are_misscheduled: bool) -> str | None:
    if any(other.unready_since is None and not other.is_outdated for other in others):
        return "its replacement is Ready"
    # After two upgrades in a row, the controller makes room by deleting the younger of the two.
    older = [other for other in others if other.is_outdated and other.created_at <= pod.created_at]
    if older and any(each.unready_since is None for each in (pod, *older)):
        return "an older pod stays for its replacement"
    return "its node no longer matches" if lone_pods_are_misscheduled and not others else None


def to_protect(pods: Sequence[PodState]) -> set[PodState]:
    """For a rollout that the chart knows nothing of, as after `kubectl set image`: those whose replacements fail."""
    return {
        pod
        for pod, others in _with_others_on_its_node(pods)
        if others and not pod.is_outdated and all(other.is_failing for other in others)
    }


class RolloutWatcher:
    """For one DaemonSet. It lists its pods only while the controller may want to delete one."""

    def __init__(self, api: Api, release: Release, part: str) -> None:
        self._api = api
        self._release = release
        self._part = part
        self._settled_generation: tuple[str, int] | None = None

    def step(self) -> float:
        daemonset = self._api.find(self._release.daemonset(self._part))
        if daemonset is None:
            return _AT_REST_SECONDS
        metadata, status = daemonset["metadata"], status_of(daemonset)
        generation, misscheduled = (metadata["uid"], metadata["generation"]), bool(status.get("numberMisscheduled"))
        if generation == self._settled_generation and not misscheduled:
            return _AT_REST_SECONDS
        # After an uninstall the policy is gone, and so is our right to set a pod's condition.
        if not self._release.is_installed(self._api):
            return _AT_REST_SECONDS
        template = annotations_of(daemonset["spec"]["template"]).get(TEMPLATE)
        pods = [PodState.of(pod, template) for pod in self._release.pods(self._api, self._part) if is_staying(pod)]
        is_observed = status.get("observedGeneration") == metadata["generation"]
        is_updated = status.get("updatedNumberScheduled", 0) >= status.get("desiredNumberScheduled", 0)
        self._update_conditions(pods, some_are_misscheduled=misscheduled, all_are_updated=is_observed and is_updated)
        # Only then has every condition been removed. One that was left would count in the next rollout.
        none_to_delete = not misscheduled and len({pod.node for pod in pods}) == len(pods)
        is_settled = is_observed and is_updated and none_to_delete and len({pod.revision for pod in pods}) <= 1
        self._settled_generation = generation if is_settled else None
        if is_settled:
            return _AT_REST_SECONDS
        # A longer list is fetched less often.
        return _ROLLING_SECONDS + len(pods) / 100

    def _update_conditions(self, pods: Sequence[PodState], **state: bool) -> None:
        reasons = dict(replaceable(pods, time.time(), **state))
        protected = to_protect(pods) - reasons.keys()
        for pod in pods:
            if pod in reasons and not pod.is_marked:
                mark = {"status": "True", "message": reasons[pod], "lastTransitionTime": pod.changed_at}
                self._patch(pod, mark, f"may be replaced: {reasons[pod]}")
            elif pod in protected and not pod.is_protected:
                reason = "the other pod on its node is not Ready"
                self._patch(pod, {"status": "False", "message": reason}, f"may not be replaced: {reason}")
            elif pod.has_condition and pod not in reasons and pod not in protected:
                self._patch(pod, {"$patch": "delete"}, f"no longer needs the condition {MARK}")

    def _patch(self, pod: PodState, fields: Mapping[str, str | None], outcome: str) -> None:
        path = f"/api/v1/namespaces/{self._release.namespace}/pods/{pod.name}/status"
        with unless_gone():
            self._api.request("PATCH", path, {"status": {"conditions": [{"type": MARK, **fields}]}})
            log.info("pod %s on %s %s", pod.name, pod.node, outcome)


def detach_draining_mps_pods(api: Api, release: Release) -> float:
    """Takes them out of their DaemonSet, by changing a label.

    Such a pod stays for as long as its claims run. The controller would count its node as not updated for all that
    time, and `helm upgrade --wait` would fail.
    """
    daemonset = api.find(release.daemonset("mps"))
    if (
        not daemonset
        or daemonset["status"].get("updatedNumberScheduled", 0) == daemonset["status"]["desiredNumberScheduled"]
    ):
        return 10
    path = f"/api/v1/namespaces/{release.namespace}/pods"
    labels = selector(daemonset["spec"]["selector"]["matchLabels"])
    for pod in api.items(path, {"labelSelector": labels}):
        if "deletionTimestamp" in pod["metadata"]:
            with unless_gone():
                # By way of the status, which is all of a pod that the retirer may write.
                patch = {"metadata": {"labels": {COMPONENT_LABEL: "mps-draining"}}}
                api.request("PATCH", f"{path}/{name_of(pod)}/status", patch)
                log.info("pod %s is draining, and no longer counts for its DaemonSet", name_of(pod))
    return 5
