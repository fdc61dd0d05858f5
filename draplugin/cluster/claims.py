"""Reads from a ResourceClaim what the scheduler gave it on this node."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from draplugin.claims.model import Claim, Grant
from draplugin.cluster.api import Api, Object
from draplugin.errors import Problem


class NotAllocated(Problem):
    """The API server answered, and by its account the claim has nothing here."""


@dataclass(frozen=True)
class Config:
    parameters: object
    # Empty means all.
    requests: tuple[str, ...] = ()


@dataclass(frozen=True)
class Allocation:
    grants: tuple[Grant, ...]
    # Those meant for this driver, the classes' before the claim's.
    configs: tuple[Config, ...] = ()
    # By device. The server drops them when it has no device taints.
    tolerations: Mapping[str, list[Object]] = field(default_factory=dict)
    # Names by UID.
    pods: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ClaimReader:
    api: Api
    driver_name: str
    node_name: str

    def allocation(self, claim: Claim, seconds: float) -> Allocation:
        claim.check()
        path = f"/apis/{self.api.resource_api(seconds)}/namespaces/{claim.namespace}/resourceclaims/{claim.name}"
        return self._parse(claim, self.api.find(path, seconds))

    def _parse(self, claim: Claim, found: Object | None) -> Allocation:
        what = f"ResourceClaim {claim.namespace}/{claim.name}"
        if found is None:
            raise NotAllocated(f"{what} does not exist: create it, and then the pod, again")
        if (uid := found["metadata"]["uid"]) != claim.uid:
            raise NotAllocated(
                f"{what} has UID {uid}, not {claim.uid}: the claim was replaced, so create the pod again"
            )
        devices = ((found.get("status") or {}).get("allocation") or {}).get("devices")
        if devices is None:
            raise NotAllocated(
                f"{what} is not allocated: let the scheduler place the pod, rather than setting its nodeName"
            )
        results = [result for result in devices.get("results") or [] if result["driver"] == self.driver_name]
        if not results:
            raise NotAllocated(f"{what} has no device of {self.driver_name}: check its DeviceClass")
        for result in results:
            if result["pool"] != self.node_name:
                raise NotAllocated(
                    f"{what} has {result['device']} of node {result['pool']}, and this is {self.node_name}: "
                    "run the pod there, or correct --node-name"
                )
        return Allocation(
            tuple(map(_grant, results)),
            tuple(
                Config(config["opaque"].get("parameters"), tuple(config.get("requests") or ()))
                for config in sorted(devices.get("config") or [], key=lambda each: each.get("source") != "FromClass")
                if (config.get("opaque") or {}).get("driver") == self.driver_name
            ),
            {result["device"]: _tolerations(found, result) for result in results},
            {
                each["uid"]: each["name"]
                for each in found["status"].get("reservedFor") or []
                if each["resource"] == "pods"
            },
        )


def _grant(result: Object) -> Grant:
    grant = Grant(result["request"], result["device"], bool(result.get("adminAccess")), result.get("shareID") or "")
    if not (consumed := result.get("consumedCapacity")):
        return grant
    from kubernetes.utils import parse_quantity  # Loaded by now, but too slow for the top of the file.

    memory, shares = (int(parse_quantity(consumed.get(name, 0))) for name in ("memory", "shares"))
    return replace(grant, memory=memory, shares=shares)


def _tolerations(claim: Object, result: Object) -> list[Object]:
    """The first schedulers with taints do not copy these into the result."""
    name, _, sub_name = result["request"].partition("/")
    for request in ((claim.get("spec") or {}).get("devices") or {}).get("requests") or []:
        if request["name"] == name:
            chosen = next((each for each in request.get("firstAvailable") or [] if each["name"] == sub_name), None)
            return list((chosen or request.get("exactly") or request).get("tolerations") or [])
    return list(result.get("tolerations") or [])
