"""Reads the parts of API objects that `status`, `why` and `doctor` share. All of it is pure."""

from datetime import datetime
from typing import cast

from draplugin.cluster.types import ApiObject, Condition, ContainerState, CoreEvent, Node, Pod, Spec, Status, WithSpec


class NamedState(ContainerState):
    name: str
    # The container runtime's ID.
    id: str


def name_of(found: ApiObject) -> str:
    return found["metadata"]["name"]


def full_name(found: ApiObject) -> str:
    return f"{found['metadata']['namespace']}/{name_of(found)}"


def is_staying(pod: Pod) -> bool:
    """Neither being deleted nor ended. A node's shutdown leaves ended pods of a DaemonSet behind for hours."""
    return "deletionTimestamp" not in pod["metadata"] and status_of(pod).get("phase") not in ("Succeeded", "Failed")


def labels_of(found: ApiObject) -> dict[str, str]:
    return found["metadata"].get("labels") or {}


def status_of(found: WithSpec[Spec, Status]) -> Status:
    """Empty if the object has none yet."""
    return found.get("status") or cast(Status, {})


def condition(found: Node | Pod, kind: str) -> Condition:
    conditions = found["status"].get("conditions") if found.get("status") else None
    return next((each for each in conditions or [] if each["type"] == kind), Condition())


def is_ready(found: Node | Pod) -> bool:
    return condition(found, "Ready").get("status") == "True"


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
