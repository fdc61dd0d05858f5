"""What a pod still asks the scheduler for, in one shape for all API versions and for extended resources."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from draplugin.cluster.quantity import quantity
from draplugin.cluster.types import ClaimRequest, HasSelectors, Pod, Toleration
from draplugin.ops.view.objects import moment, name_of, status_of
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.context import PodContext

_IMPLICIT_RESOURCE = "deviceclass.resource.kubernetes.io/"


@dataclass(frozen=True)
class DeviceRequest:
    device_class: str
    # None for all that match.
    count: int | None
    selectors: tuple[str, ...] = ()
    admin_access: bool = False
    tolerations: list[Toleration] = field(default_factory=list)
    # How much it takes of a device that claims share.
    capacity: Mapping[str, str] = field(default_factory=dict)


def requests_of(context: PodContext) -> list[list[DeviceRequest]]:
    """For each request, its alternatives. Equal requests are added up, since they compete for the same devices."""
    merged: list[list[DeviceRequest]] = []
    for choices in _requests(context):
        same = next((other for other in merged if len(other) == len(choices) == 1 and _compete(*other, *choices)), None)
        if same:
            same[0] = replace(same[0], count=(same[0].count or 0) + (choices[0].count or 0))
        else:
            merged.append(choices)
    return merged


def expressions(spec: HasSelectors) -> tuple[str, ...]:
    return tuple(each["cel"]["expression"] for each in spec.get("selectors") or [] if each.get("cel"))


def extended_resources(snapshot: ClusterSnapshot) -> dict[str, str]:
    """DeviceClasses by the resource that a container can ask for them with. Of two, the newer counts."""
    oldest_first = sorted(snapshot.classes, key=lambda found: moment(found["metadata"]["creationTimestamp"]))
    explicit = {name: name_of(found) for found in oldest_first if (name := found["spec"].get("extendedResourceName"))}
    return explicit | {_IMPLICIT_RESOURCE + name: name for name in snapshot.device_class}


def extended_requests(pod: Pod, resources: Mapping[str, str]) -> Iterator[DeviceRequest]:
    for container in pod["spec"]["containers"]:
        for resource, amount in ((container.get("resources") or {}).get("limits") or {}).items():
            if resource in resources and (count := int(quantity(amount))):
                yield DeviceRequest(resources[resource], count)


def _requests(context: PodContext) -> Iterator[list[DeviceRequest]]:
    for claim in context.claims:
        if not status_of(claim).get("allocation"):
            for request in (claim["spec"].get("devices") or {}).get("requests") or []:
                # In v1beta1 the fields are in the request itself.
                yield list(map(_device_request, request.get("firstAvailable") or [request.get("exactly") or request]))
    # The scheduler makes their claim only once it has found a node.
    if not status_of(context.pod).get("extendedResourceClaimStatus"):
        yield from ([request] for request in extended_requests(context.pod, extended_resources(context.snapshot)))


def _device_request(request: ClaimRequest) -> DeviceRequest:
    return DeviceRequest(
        request.get("deviceClassName", ""),
        None if request.get("allocationMode") == "All" else request.get("count", 1),
        expressions(request),
        bool(request.get("adminAccess")),
        request.get("tolerations") or [],
        (request.get("capacity") or {}).get("requests") or {},
    )


def _compete(one: DeviceRequest, other: DeviceRequest) -> bool:
    return None not in (one.count, other.count) and replace(one, count=0) == replace(other, count=0)
