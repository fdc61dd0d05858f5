"""What a pod still asks the scheduler for, in one shape for all API versions and for extended resources."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from draplugin.cluster.features import Version
from draplugin.cluster.quantity import quantity
from draplugin.cluster.types import ClaimRequest, Container, DeviceClass, Pod, ResourceClaim, Toleration
from draplugin.ops.text import counted
from draplugin.ops.view.objects import containers_of, drivers_of, expressions, moment, name_of, status_of
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.context import PodContext

IMPLICIT_RESOURCE = "deviceclass.resource.kubernetes.io/"


@dataclass(frozen=True)
class Constraint:
    # Tells two constraints on one attribute apart: its claim's place in the pod, and its own in the claim.
    place: tuple[int, int]
    attribute: str
    # distinctAttribute, and not matchAttribute.
    is_distinct: bool = False

    def __str__(self) -> str:
        return f"{'distinctAttribute' if self.is_distinct else 'matchAttribute'} {self.attribute}"


@dataclass(frozen=True)
class DeviceRequest:
    device_class: str
    # None for all that match.
    count: int | None
    selectors: tuple[str, ...] = ()
    admin_access: bool = False
    tolerations: list[Toleration] = field(default_factory=list)
    # How much it takes of a device that claims share, and the least that any other device must have.
    capacity: Mapping[str, str] = field(default_factory=dict)
    # Its claim's place among the pod's; -1 for the one that is made for extended resources.
    claim: int = -1
    constraints: tuple[Constraint, ...] = ()
    # The extended resource that it stands for, if any.
    resource: str = ""
    # To try what it could have if its class left out no node for its kubelet.
    on_any_kubelet: bool = False

    def __str__(self) -> str:
        amount = "all devices" if self.count is None else counted(self.count, "device")
        amount += f" (as {self.resource})" if self.resource else ""
        capacity = " and ".join(f"{name} {value}" for name, value in self.capacity.items())
        where = " and where ".join(" ".join(selector.split()) for selector in self.selectors)
        return f"{amount} of class {self.device_class}{capacity and f' with {capacity}'}{where and f' where {where}'}"


def requests_of(context: PodContext) -> list[list[DeviceRequest]]:
    """For each request, its alternatives."""
    # The scheduler allocates a claim once for each time that the pod names it.
    named = Counter(entry.get("resourceClaimName") for entry in context.pod["spec"].get("resourceClaims") or [])
    claims = (claim for claim in context.claims for _ in range(named[name_of(claim)] or 1))
    unallocated = (claim for claim in claims if not status_of(claim).get("allocation"))
    requests = [choices for place, claim in enumerate(unallocated) for choices in _requests(claim, place)]
    # The scheduler makes their claim only once it has found a node.
    if not status_of(context.pod).get("extendedResourceClaimStatus"):
        resources, version = extended_resources(context.snapshot), context.snapshot.server_version
        requests += ([request] for request in extended_requests(context.pod, resources, version))
    return requests


def wish(requests: list[list[DeviceRequest]]) -> str:
    return " + ".join(", or else ".join(map(str, choices)) for choices in requests)


def driver_of(device_class: DeviceClass) -> str | None:
    """The one driver that it names, if it does so in a usual way."""
    drivers = drivers_of(device_class) or set()
    return drivers.pop() if len(drivers) == 1 else None


def extended_resources(snapshot: ClusterSnapshot) -> dict[str, str]:
    """DeviceClasses by the resource that a container can ask for them with. Of two, the newer counts."""
    # Or else the first by name.
    by_name = sorted(snapshot.classes, key=name_of, reverse=True)
    oldest_first = sorted(by_name, key=lambda found: moment(found["metadata"]["creationTimestamp"]))
    explicit = {name: name_of(found) for found in oldest_first if (name := found["spec"].get("extendedResourceName"))}
    return explicit | {IMPLICIT_RESOURCE + name: name for name in snapshot.device_class}


def extended_requests(pod: Pod, resources: Mapping[str, str], scheduler: Version = ()) -> Iterator[DeviceRequest]:
    limits = extended_limits(pod) if adds_init_containers(scheduler) else _with_reuse(pod)
    return (DeviceRequest(resources[name], count, resource=name) for name, count in limits if name in resources)


def adds_init_containers(scheduler: Version) -> bool:
    """Whether an init container gets devices of its own, which the pod then keeps (kubernetes#134880)."""
    return () < scheduler < (1, 35)


def extended_limits(pod: Pod) -> Iterator[tuple[str, int]]:
    """Each extended resource that a container asks for, and how many."""
    for container in containers_of(pod):
        yield from _limits(container).items()


def devices_needed(pod: Pod) -> Counter[str]:
    """By extended resource, if each init container uses the devices of the containers that start after it."""
    needed: Counter[str] = Counter()
    for name, count in _with_reuse(pod):
        needed[name] += count
    return needed


def _with_reuse(pod: Pod) -> Iterator[tuple[str, int]]:
    later: Counter[str] = Counter()
    lacking: Counter[str] = Counter()
    inits = len(pod["spec"].get("initContainers") or [])
    for index, container in reversed(list(enumerate(containers_of(pod)))):
        if index < inits and container.get("restartPolicy") != "Always":
            lacking |= _limits(container) - later
        else:
            later += _limits(container)
            yield from _limits(container).items()
    yield from lacking.items()


def _limits(container: Container) -> Counter[str]:
    limits = (container.get("resources") or {}).get("limits") or {}
    return +Counter({name: int(quantity(amount)) for name, amount in limits.items() if "/" in name})


def _requests(claim: ResourceClaim, place: int) -> Iterator[list[DeviceRequest]]:
    devices = claim["spec"].get("devices") or {}

    def constraints(*names: str) -> tuple[Constraint, ...]:
        return tuple(
            Constraint((place, n), rule.get("matchAttribute") or rule.get("distinctAttribute", ""), is_distinct)
            for n, rule in enumerate(devices.get("constraints") or [])
            if not rule.get("requests") or not set(names).isdisjoint(rule["requests"])
            for is_distinct in ["matchAttribute" not in rule]
        )

    for request in devices.get("requests") or []:
        name = request.get("name", "")
        # In v1beta1 the fields are in the request itself.
        choices = request.get("firstAvailable") or [request.get("exactly") or request]
        yield [_device_request(choice, place, constraints(name, f"{name}/{choice.get('name')}")) for choice in choices]


def _device_request(request: ClaimRequest, claim: int, constraints: tuple[Constraint, ...]) -> DeviceRequest:
    return DeviceRequest(
        request.get("deviceClassName", ""),
        None if request.get("allocationMode") == "All" else request.get("count", 1),
        expressions(request),
        bool(request.get("adminAccess")),
        request.get("tolerations") or [],
        (request.get("capacity") or {}).get("requests") or {},
        claim,
        constraints,
    )
