"""What a pod still asks the scheduler for, in one shape for all API versions and for extended resources."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from draplugin.cluster.api import Object
from draplugin.ops.objects import moment, name_of, quantity, status_of
from draplugin.ops.survey import Survey
from draplugin.ops.why.case import Case

_IMPLICIT_RESOURCE = "deviceclass.resource.kubernetes.io/"


@dataclass(frozen=True)
class Want:
    device_class: str
    # None for all that match.
    count: int | None
    selectors: tuple[str, ...] = ()
    admin_access: bool = False
    tolerations: list[Object] = field(default_factory=list)
    # How much it takes of a device that claims share.
    capacity: Mapping[str, str] = field(default_factory=dict)


def wants_of(case: Case) -> list[list[Want]]:
    """For each request, its alternatives. Equal requests are added up, since they compete for the same devices."""
    merged: list[list[Want]] = []
    for choices in _requests(case):
        same = next((other for other in merged if len(other) == len(choices) == 1 and _compete(*other, *choices)), None)
        if same:
            same[0] = replace(same[0], count=(same[0].count or 0) + (choices[0].count or 0))
        else:
            merged.append(choices)
    return merged


def expressions(spec: Object) -> tuple[str, ...]:
    return tuple(each["cel"]["expression"] for each in spec.get("selectors") or [] if each.get("cel"))


def extended_resources(survey: Survey) -> dict[str, str]:
    """DeviceClasses by the resource that a container can ask for them with. Of two, the newer counts."""
    oldest_first = sorted(survey.classes, key=lambda found: moment(found["metadata"]["creationTimestamp"]))
    explicit = {name: name_of(found) for found in oldest_first if (name := found["spec"].get("extendedResourceName"))}
    return explicit | {_IMPLICIT_RESOURCE + name: name for name in survey.device_class}


def extended_wants(pod: Object, resources: Mapping[str, str]) -> Iterator[Want]:
    for container in pod["spec"]["containers"]:
        for resource, amount in ((container.get("resources") or {}).get("limits") or {}).items():
            if resource in resources and (count := int(quantity(amount))):
                yield Want(resources[resource], count)


def _requests(case: Case) -> Iterator[list[Want]]:
    for claim in case.claims:
        if not status_of(claim).get("allocation"):
            for request in (claim["spec"].get("devices") or {}).get("requests") or []:
                # In v1beta1 the fields are in the request itself.
                yield list(map(_want, request.get("firstAvailable") or [request.get("exactly") or request]))
    # The scheduler makes their claim only once it has found a node.
    if not status_of(case.pod).get("extendedResourceClaimStatus"):
        yield from ([want] for want in extended_wants(case.pod, extended_resources(case.survey)))


def _want(request: Object) -> Want:
    return Want(
        request.get("deviceClassName", ""),
        None if request.get("allocationMode") == "All" else request.get("count", 1),
        expressions(request),
        bool(request.get("adminAccess")),
        request.get("tolerations") or [],
        (request.get("capacity") or {}).get("requests") or {},
    )


def _compete(one: Want, other: Want) -> bool:
    return None not in (one.count, other.count) and replace(one, count=0) == replace(other, count=0)
