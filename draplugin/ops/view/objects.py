"""Reads the parts of API objects that `status`, `why` and `doctor` share. All of it is pure."""

import re
from datetime import datetime
from typing import cast

from draplugin.cluster.features import version
from draplugin.cluster.types import (
    ApiObject,
    Condition,
    Container,
    ContainerState,
    CoreEvent,
    DeviceClass,
    HasSelectors,
    JsonObject,
    Node,
    Pod,
    Spec,
    Status,
    WithSpec,
)
from draplugin.names import DEFAULT_DRIVER_NAME

# A field selector for pods.
NOT_ENDED = "status.phase!=Succeeded,status.phase!=Failed"

_TEXT = r"""(?:'[^']*'|"[^"]*")"""
_DRIVER_TEST = re.compile(rf"device\.driver\s*(?:==\s*({_TEXT})|in\s*(\[[^]]*]))|({_TEXT})\s*==\s*device\.driver")


class NamedState(ContainerState):
    name: str
    # The container runtime's ID.
    id: str


def name_of(found: ApiObject) -> str:
    return found["metadata"]["name"]


def full_name(found: ApiObject) -> str:
    return f"{found['metadata']['namespace']}/{name_of(found)}"


def has_ended(pod: Pod) -> bool:
    """A pod reaches a final phase only after its claims are unprepared."""
    return status_of(pod).get("phase") in ("Succeeded", "Failed")


def is_staying(pod: Pod) -> bool:
    """Neither being deleted nor ended. A node's shutdown leaves ended pods of a DaemonSet behind for hours."""
    return "deletionTimestamp" not in pod["metadata"] and not has_ended(pod)


def labels_of(found: ApiObject) -> dict[str, str]:
    return found["metadata"].get("labels") or {}


def annotations_of(found: ApiObject) -> dict[str, str]:
    return found["metadata"].get("annotations") or {}


def status_of(found: WithSpec[Spec, Status]) -> Status:
    """Empty if the object has none yet."""
    return found.get("status") or cast(Status, {})


def condition(found: Node | Pod, kind: str) -> Condition:
    conditions = found["status"].get("conditions") if found.get("status") else None
    return next((each for each in conditions or [] if each["type"] == kind), Condition())


def is_ready(found: Node | Pod) -> bool:
    return condition(found, "Ready").get("status") == "True"


def containers_of(pod: Pod) -> list[Container]:
    return [*(pod["spec"].get("initContainers") or []), *pod["spec"]["containers"]]


def container_states(pod: Pod) -> list[NamedState]:
    status = status_of(pod)
    containers = [*(status.get("initContainerStatuses") or []), *(status.get("containerStatuses") or [])]
    return [
        {"name": each["name"], "id": each.get("containerID", "").rpartition("/")[2], **(each.get("state") or {})}
        for each in containers
    ]


def moment(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def last_seen(event: CoreEvent) -> float:
    times = ((event.get("series") or {}).get("lastObservedTime"), event.get("lastTimestamp"), event.get("eventTime"))
    return moment(next(filter(None, times), None) or event["metadata"]["creationTimestamp"])


def claims_named_by(pod: Pod) -> list[str]:
    """In its spec, or in its status for those that were made for it."""
    status = status_of(pod)
    entries = [
        *(pod["spec"].get("resourceClaims") or []),
        *(status.get("resourceClaimStatuses") or []),
        status.get("extendedResourceClaimStatus") or {},
    ]
    return [name for entry in entries if (name := entry.get("resourceClaimName"))]


def has_claims(pod: Pod) -> bool:
    return bool(pod["spec"].get("resourceClaims") or status_of(pod).get("extendedResourceClaimStatus"))


def node_affinity(pod: Pod) -> JsonObject:
    affinity = (pod["spec"].get("affinity") or {}).get("nodeAffinity") or {}
    return affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}


def has_allocatable(node: Node, resource: str) -> bool:
    return (status_of(node).get("allocatable") or {}).get(resource, "0") != "0"


def node_info(node: Node, field: str) -> str:
    return str((status_of(node).get("nodeInfo") or {}).get(field, ""))


def kubelet_version(node: Node) -> str:
    return node_info(node, "kubeletVersion")


def deadlocks_when_idle(node: Node) -> bool:
    """kubernetes/kubernetes#133920."""
    return (1, 34) <= version(kubelet_version(node)) < (1, 34, 2)


def expressions(spec: HasSelectors) -> tuple[str, ...]:
    return tuple(selector["cel"]["expression"] for selector in spec.get("selectors") or [] if selector.get("cel"))


def drivers_of(device_class: DeviceClass) -> set[str] | None:
    """The drivers to which its selectors confine it. None if they have no plain test of `device.driver`."""
    confined = None
    for expression in expressions(device_class["spec"]):
        if tests := _DRIVER_TEST.findall(expression):
            named = {text[1:-1] for test in tests for text in re.findall(_TEXT, "".join(test))}
            confined = named if confined is None else confined & named
    return confined


def mig_class(driver: str) -> str:
    """As the chart names it."""
    return "mig.nvidia.com" if driver == DEFAULT_DRIVER_NAME else f"mig.{driver}"
