"""What keeps a pod off a node before the scheduler looks at devices.

Host ports, pod affinities and topology spread are not evaluated, and of volumes only where a bound one is.
The scheduler's verdict tells of those.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from fractions import Fraction

from draplugin.cluster.quantity import quantity_text
from draplugin.cluster.selectors import selects_node
from draplugin.cluster.tolerations import blocking
from draplugin.cluster.types import Container, JsonObject, Node, Pod, ResourceClaim, Taint
from draplugin.ops.view.objects import is_ready, labels_of, name_of, node_affinity, status_of
from draplugin.ops.why.scheduler.usage import amount

_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
_WITH_A_PLACE = ("persistentVolumeClaim", "ephemeral")
# In thousandths, as the scheduler counts CPU.
Requests = Counter[str]


class Filter(IntEnum):
    """Of several that a node fails, the first is the one to tell of."""

    ALLOCATED_CLAIM = 1
    AFFINITY = 2
    VOLUME = 3
    DOWN = 4
    CORDON = 5
    TAINT = 6
    RESOURCES = 7


@dataclass(frozen=True)
class Exclusion:
    filter: Filter
    # Follows the node's name.
    reason: str


def exclusion(pod: Pod, claims: Iterable[ResourceClaim], volumes: Iterable[JsonObject], node: Node) -> Exclusion | None:
    """`volumes` are the node selectors of its bound volumes."""
    spec, tolerations = pod["spec"], pod["spec"].get("tolerations") or []
    for claim in claims:
        selector = (status_of(claim).get("allocation") or {}).get("nodeSelector")
        if selector and not selects_node(selector, node):
            return Exclusion(Filter.ALLOCATED_CLAIM, f"lacks the devices of claim {name_of(claim)}")
    if not (spec.get("nodeSelector") or {}).items() <= labels_of(node).items():
        return Exclusion(Filter.AFFINITY, "does not match its nodeSelector")
    if (affinity := node_affinity(pod)) and not selects_node(affinity, node):
        return Exclusion(Filter.AFFINITY, "does not match its node affinity")
    if not all(selects_node(each, node) for each in volumes):
        return Exclusion(Filter.VOLUME, "is out of reach of one of its volumes")
    if not is_ready(node):
        return Exclusion(Filter.DOWN, "is down")
    if node["spec"].get("unschedulable") and blocking([_CORDON], tolerations):
        return Exclusion(Filter.CORDON, "is cordoned")
    if taints := blocking(node["spec"].get("taints") or [], tolerations):
        return Exclusion(Filter.TAINT, f"has the taint {taints[0]['key']}")
    return None


def shortage(wanted: Requests, node: Node, others: Iterable[Requests], through_dra: Collection[str]) -> str | None:
    """The first plain resource of which the node has too little beside those other pods, with the arithmetic."""
    if not (allocatable := in_thousandths(status_of(node).get("allocatable") or {})):
        return None
    used = sum(others, Requests())
    for name, asked in wanted.items():
        total, left = allocatable[name], max(allocatable[name] - used[name], 0)
        if asked > left and (total or name not in through_dra):
            total_text, left_text, asked_text = (quantity_text(Fraction(n, 1000)) for n in (total, left, asked))
            has = f"{total_text} {name} in all" if asked > total else f"{left_text} of {total_text} {name} left"
            return f"has {has}, and it requests {asked_text}"
    return None


def has_rules_that_are_not_evaluated(pod: Pod) -> bool:
    spec, affinity = pod["spec"], pod["spec"].get("affinity") or {}
    return bool(
        affinity.keys() & {"podAffinity", "podAntiAffinity"}
        or spec.get("topologySpreadConstraints")
        or any(kind in volume for volume in spec.get("volumes") or [] for kind in _WITH_A_PLACE)
        or any(port.get("hostPort") for container in spec["containers"] for port in container.get("ports") or [])
    )


def requests_of_pod(pod: Pod) -> Requests:
    spec = pod["spec"]
    sidecars, peak = Requests(), Requests()
    for container in spec.get("initContainers") or []:
        if container.get("restartPolicy") == "Always":
            sidecars += _of_container(container)
        else:
            peak |= sidecars + _of_container(container)
    of_containers = sum(map(_of_container, spec["containers"]), sidecars) | peak
    of_the_pod = in_thousandths((spec.get("resources") or {}).get("requests") or {})
    return Requests({**of_containers, **of_the_pod}) + in_thousandths({**(spec.get("overhead") or {}), "pods": "1"})


def in_thousandths(quantities: Mapping[str, str]) -> Requests:
    return Requests({name: int(amount(text) * 1000) for name, text in quantities.items()})


def _of_container(container: Container) -> Requests:
    return in_thousandths((container.get("resources") or {}).get("requests") or {})
