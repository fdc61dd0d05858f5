"""Finds the pods for which a kubelet will still call a DRA driver."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from draplugin.cluster.api import Api
from draplugin.cluster.claims import consumers_of, is_reserved_for_group, results_of
from draplugin.cluster.types import AllocationResult, Pod, ResourceClaim
from draplugin.ops.view.objects import claims_named_by, has_ended


@dataclass(frozen=True, order=True)
class Workload:
    node: str
    namespace: str
    name: str
    uid: str
    terminating: bool

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"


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
            is_terminating = "deletionTimestamp" in metadata
            found.append(Workload(node, metadata["namespace"], metadata["name"], metadata["uid"], is_terminating))
    return sorted(found)
