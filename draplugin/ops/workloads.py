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
    consumers = {
        (claim["metadata"]["namespace"], consumer["name"], consumer["uid"])
        for claim in api.items(f"/apis/{api.resource_api()}/resourceclaims")
        if _uses(claim, driver_name)
        for consumer in claim["status"].get("reservedFor") or []
        if consumer["resource"] == "pods"
    }
    found = []
    for namespace, name, uid in consumers:
        pod = api.find(f"/api/v1/namespaces/{namespace}/pods/{name}")
        # A pod reaches a final phase only after its claims are released.
        if pod and pod["metadata"]["uid"] == uid and pod["status"].get("phase") not in ("Succeeded", "Failed"):
            node = pod["spec"].get("nodeName", "")
            found.append(Workload(node, namespace, name, uid, "deletionTimestamp" in pod["metadata"]))
    return sorted(workload for workload in found if workload.node)


def _uses(claim: Object, driver_name: str) -> bool:
    devices = ((claim.get("status") or {}).get("allocation") or {}).get("devices") or {}
    return any(result["driver"] == driver_name for result in devices.get("results") or [])
