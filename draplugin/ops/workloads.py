"""Finds the pods for which a kubelet will still call a DRA driver, and evicts them.

It evicts as `kubectl drain` does: with the operator's credentials, and within their PodDisruptionBudgets.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.claims import consumers_of, is_reserved_for_group, results_of
from draplugin.cluster.pods import PodName
from draplugin.cluster.types import AllocationResult, Pod, ResourceClaim
from draplugin.ops.view.objects import claims_named_by, has_ended

_POLL_SECONDS = 1
_RETRIES_PER_ROUND = 50


@dataclass(frozen=True, order=True)
class Workload:
    node: str
    namespace: str
    name: str
    uid: str
    terminating: bool

    @classmethod
    def of(cls, pod: Pod) -> Self:
        metadata, node = pod["metadata"], pod["spec"]["nodeName"]
        return cls(node, metadata["namespace"], metadata["name"], metadata["uid"], "deletionTimestamp" in metadata)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def workloads_of(api: Api, driver_name: str) -> list[Workload]:
    """In two paged lists, however many pods there are."""
    return workloads_with(api, claims_with(api, lambda result: result["driver"] == driver_name))


def claims_with(api: Api, is_meant: Callable[[AllocationResult], bool]) -> Iterator[ResourceClaim]:
    claims: Iterable[ResourceClaim] = api.items(f"/apis/{api.resource_api()}/resourceclaims")
    return (claim for claim in claims if any(map(is_meant, results_of(claim))))


def workloads_with(
    api: Api, claims: Iterable[ResourceClaim], on_node: str | None = None, and_pods: Iterable[str] = ()
) -> list[Workload]:
    """`and_pods` are the UIDs of more."""
    pod_uids = set(and_pods)
    of_groups: set[tuple[str, str]] = set()
    for claim in claims:
        pod_uids.update(pod["uid"] for pod in consumers_of(claim))
        if is_reserved_for_group(claim):
            of_groups.add((claim["metadata"]["namespace"], claim["metadata"]["name"]))
    query = {"fieldSelector": f"spec.nodeName={on_node}"} if on_node else None
    pods: Iterable[Pod] = api.items("/api/v1/pods", query) if pod_uids or of_groups else ()
    found = []
    for pod in pods:
        metadata, node = pod["metadata"], pod["spec"].get("nodeName")
        named = ((metadata["namespace"], name) for name in claims_named_by(pod))
        if (metadata["uid"] in pod_uids or not of_groups.isdisjoint(named)) and node and not has_ended(pod):
            found.append(Workload.of(pod))
    return sorted(found)


def evict_all(
    api: Api, first: list[Workload], look: Callable[[], list[Workload]], seconds: float, say: Callable[[str], None]
) -> list[Workload]:
    """Evict `first`, and wait until `look` no longer finds them. Returns those that remain."""
    remaining = first
    end = time.monotonic() + seconds
    said: dict[Workload, str] = {}
    while remaining and time.monotonic() < end:
        # Each is tried once, and then those that were refused take turns, longest waiting first.
        staying = {workload for workload in remaining if not workload.terminating}
        again = [workload for workload in said if workload in staying][:_RETRIES_PER_ROUND]
        for workload in (*sorted(staying - said.keys()), *again):
            earlier = said.pop(workload, None)
            said[workload] = result = _try_eviction(api, workload)
            if result != earlier:
                say(f"{workload}: {result}")
        time.sleep(_POLL_SECONDS)
        before, uids = len(remaining), {workload.uid for workload in remaining}
        remaining = [workload for workload in look() if workload.uid in uids]
        if len(remaining) != before:
            say(f"{len(first) - len(remaining)} of {len(first)} pods have gone.")
    return remaining


def _try_eviction(api: Api, workload: Workload) -> str:
    try:
        PodName(workload.namespace, workload.name, workload.uid).evict(api)
    except ApiError as error:
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            return "waiting for its PodDisruptionBudget to allow an eviction"
        return f"not evicted yet: {error}"
    return "evicted"
