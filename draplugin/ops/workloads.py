"""Finds the pods for which a kubelet will still call a DRA driver."""

from dataclasses import dataclass

from draplugin.cluster.api import Api, Object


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
    pod_uids, of_groups = set(), set()
    for claim in api.items(f"/apis/{api.resource_api()}/resourceclaims"):
        for consumer in claim["status"].get("reservedFor") or [] if _uses(claim, driver_name) else ():
            if consumer["resource"] == "pods":
                pod_uids.add(consumer["uid"])
            else:
                # Such as a PodGroup. Its pods are not listed, and each names the claim.
                of_groups.add((claim["metadata"]["namespace"], claim["metadata"]["name"]))
    found = []
    for pod in api.items("/api/v1/pods") if pod_uids or of_groups else ():
        metadata, node = pod["metadata"], pod["spec"].get("nodeName")
        has_claim = metadata["uid"] in pod_uids or not of_groups.isdisjoint(_claims_named_by(pod))
        # A pod reaches a final phase only after its claims are released.
        if has_claim and node and pod["status"].get("phase") not in ("Succeeded", "Failed"):
            is_terminating = "deletionTimestamp" in metadata
            found.append(Workload(node, metadata["namespace"], metadata["name"], metadata["uid"], is_terminating))
    return sorted(found)


def _claims_named_by(pod: Object) -> set[tuple[str, str]]:
    entries = [*(pod["spec"].get("resourceClaims") or []), *(pod["status"].get("resourceClaimStatuses") or [])]
    return {
        (pod["metadata"]["namespace"], each["resourceClaimName"]) for each in entries if "resourceClaimName" in each
    }


def _uses(claim: Object, driver_name: str) -> bool:
    devices = ((claim.get("status") or {}).get("allocation") or {}).get("devices") or {}
    return any(result["driver"] == driver_name for result in devices.get("results") or [])
