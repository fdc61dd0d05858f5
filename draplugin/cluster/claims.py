"""Reads a ResourceClaim's allocation. No other module looks inside one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.cluster.api import Api
from draplugin.cluster.quantity import quantity
from draplugin.cluster.types import AllocatedDevices, AllocationResult, Consumer, JsonObject, ResourceClaim, Toleration
from draplugin.errors import Problem


class NotAllocated(Problem):
    """The API server has answered, and says that the claim has no device of ours on this node."""


@dataclass(frozen=True)
class Config:
    parameters: object
    # Empty means all.
    requests: tuple[str, ...] = ()


@dataclass(frozen=True)
class Allocation:
    allocated_devices: tuple[AllocatedDevice, ...]
    # Only those for this driver. The DeviceClasses' come first, and then the claim's own.
    configs: tuple[Config, ...] = ()
    # By device. The server drops them when it has no device taints.
    tolerations: Mapping[str, list[Toleration]] = field(default_factory=dict)
    # Names by UID.
    pods: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    is_shared_by_name: bool = False
    # By request, the amount of memory that it names, as it is spelled there.
    memory_requests: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ClaimReader:
    api: Api
    driver_name: str
    node_name: str

    def allocation(self, claim: Claim, seconds: float) -> Allocation:
        claim.check()
        path = f"/apis/{self.api.resource_api(seconds)}/namespaces/{claim.namespace}/resourceclaims/{claim.name}"
        return self._parse(claim, self.api.find(path, seconds))

    def _parse(self, claim: Claim, found: ResourceClaim | None) -> Allocation:
        what = f"ResourceClaim {claim.namespace}/{claim.name}"
        if found is None:
            raise NotAllocated(f"{what} does not exist: create it, and then the pod, again")
        if (uid := found["metadata"]["uid"]) != claim.uid:
            raise NotAllocated(
                f"{what} has UID {uid}, not {claim.uid}: the claim was replaced, so create the pod again"
            )
        if (devices := _allocated_devices_of(found)) is None:
            raise NotAllocated(
                f"{what} is not allocated: let the scheduler place the pod, rather than setting its nodeName"
            )
        results = [result for result in results_of(found) if result["driver"] == self.driver_name]
        if not results:
            raise NotAllocated(f"{what} has no device of {self.driver_name}: check its DeviceClass")
        for result in results:
            if result["pool"] != self.node_name:
                raise NotAllocated(
                    f"{what} has {result['device']} of node {result['pool']}, and this is {self.node_name}: "
                    "run the pod there, or correct --node-name"
                )
        return Allocation(
            tuple(map(_allocated_device, results)),
            tuple(
                Config(config["opaque"].get("parameters"), tuple(config.get("requests") or ()))
                for config in sorted(devices.get("config") or [], key=lambda each: each.get("source") != "FromClass")
                if (config.get("opaque") or {}).get("driver") == self.driver_name
            ),
            {result["device"]: tolerations_of(found, result) for result in results},
            {pod["uid"]: pod["name"] for pod in consumers_of(found)},
            found["metadata"].get("annotations") or {},
            is_shared_by_name(found),
            {result["request"]: memory for result in results if (memory := _memory_request(found, result))},
        )


def results_of(claim: ResourceClaim) -> list[AllocationResult]:
    """The devices that the claim was allocated, of all drivers. They have the same shape in all API versions."""
    return (_allocated_devices_of(claim) or {}).get("results") or []


def consumers_of(claim: ResourceClaim) -> list[Consumer]:
    """The pods that the claim is reserved for."""
    return [each for each in _reserved_for(claim) if each["resource"] == "pods"]


def is_reserved_for_group(claim: ResourceClaim) -> bool:
    """Such as a PodGroup. Its pods are not listed in the claim, and each of them names the claim instead."""
    return any(each["resource"] != "pods" for each in _reserved_for(claim))


def is_shared_by_name(claim: ResourceClaim) -> bool:
    """Whether a pod's replacement gets this claim again. One from a template belongs to its pod, and goes with it."""
    return not any(owner.get("kind") == "Pod" for owner in claim["metadata"].get("ownerReferences") or [])


def tolerations_of(claim: ResourceClaim, result: AllocationResult) -> list[Toleration]:
    """They are read from the request, since the first schedulers with device taints do not copy them to the result."""
    return list((_request_of(claim, result) or result).get("tolerations") or [])


def _memory_request(claim: ResourceClaim, result: AllocationResult) -> str | None:
    return ((_request_of(claim, result).get("capacity") or {}).get("requests") or {}).get("memory")


def _request_of(claim: ResourceClaim, result: AllocationResult) -> JsonObject:
    name, _, sub_name = result.get("request", "").partition("/")
    for request in ((claim.get("spec") or {}).get("devices") or {}).get("requests") or []:
        if request.get("name") == name:
            chosen = next((each for each in request.get("firstAvailable") or [] if each["name"] == sub_name), None)
            return dict(chosen or request.get("exactly") or request)
    return {}


def _allocated_devices_of(claim: ResourceClaim) -> AllocatedDevices | None:
    return ((claim.get("status") or {}).get("allocation") or {}).get("devices")


def _reserved_for(claim: ResourceClaim) -> list[Consumer]:
    return (claim.get("status") or {}).get("reservedFor") or []


def _allocated_device(result: AllocationResult) -> AllocatedDevice:
    allocated = AllocatedDevice(
        result["request"], result["device"], bool(result.get("adminAccess")), result.get("shareID") or ""
    )
    if not (consumed := result.get("consumedCapacity")):
        return allocated
    memory, shares = (int(quantity(consumed.get(name, "0"))) for name in ("memory", "shares"))
    return replace(allocated, memory=memory, shares=shares)
