"""Reads the parts of API objects that `status`, `why` and `doctor` share. All of it is pure."""

import re
from collections.abc import Iterable
from datetime import datetime
from fractions import Fraction

from draplugin.cluster.api import Object

_QUANTITY = re.compile(r"([+-]?[\d.]+)(?:[eE]([+-]?\d+))?([numkMGTPE]|[KMGTPE]i)?")
_SUFFIXES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
}
_LARGEST_EXPONENT = 30
_MOST_NAMED = 5


def name_of(found: Object) -> str:
    return str(found["metadata"]["name"])


def full_name(found: Object) -> str:
    return f"{found['metadata']['namespace']}/{name_of(found)}"


def labels_of(found: Object) -> dict[str, str]:
    return found["metadata"].get("labels") or {}


def status_of(found: Object) -> Object:
    return found.get("status") or {}


def condition(found: Object, kind: str) -> Object:
    return next((each for each in status_of(found).get("conditions") or [] if each["type"] == kind), {})


def is_ready(found: Object) -> bool:
    return condition(found, "Ready").get("status") == "True"


def container_states(pod: Object) -> list[Object]:
    status = status_of(pod)
    containers = [*(status.get("initContainerStatuses") or []), *(status.get("containerStatuses") or [])]
    return [
        {"name": each["name"], "id": each.get("containerID", "").rpartition("/")[2], **(each.get("state") or {})}
        for each in containers
    ]


def results_of(claim: Object) -> list[Object]:
    """What the claim was allocated, which has one shape in all API versions."""
    return ((status_of(claim).get("allocation") or {}).get("devices") or {}).get("results") or []


def consumers_of(claim: Object) -> list[Object]:
    return [each for each in status_of(claim).get("reservedFor") or [] if each["resource"] == "pods"]


def blocking(taints: Iterable[Object], tolerations: list[Object]) -> list[Object]:
    """The taints, of a node or a device, that keep the scheduler away."""

    def tolerates(toleration: Object, taint: Object) -> bool:
        return all(toleration.get(field) in (None, "", taint[field]) for field in ("key", "effect")) and (
            toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", "")
        )

    hard = (taint for taint in taints if taint["effect"] in ("NoSchedule", "NoExecute"))
    return [taint for taint in hard if not any(tolerates(toleration, taint) for toleration in tolerations)]


def moment(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def last_seen(event: Object) -> float:
    times = ((event.get("series") or {}).get("lastObservedTime"), event.get("lastTimestamp"), event.get("eventTime"))
    return moment(next(filter(None, times), None) or event["metadata"]["creationTimestamp"])


def quantity(text: str) -> Fraction:
    if not (parts := _QUANTITY.fullmatch(text)):
        raise ValueError(f"{text!r} is not a quantity")
    # Anyone who may create a pod chooses the exponent.
    exponent = max(-_LARGEST_EXPONENT, min(int(parts[2] or 0), _LARGEST_EXPONENT))
    return Fraction(parts[1]) * Fraction(10) ** exponent * _SUFFIXES[parts[3] or ""]


def version(text: str) -> tuple[int, ...]:
    """(1, 34, 3) from v1.34.3-eks-1 or containerd://1.34.3; empty if there is none."""
    found = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def duration(seconds: float) -> str:
    """In its two largest units, such as 3d4h."""
    whole = max(0, int(seconds))
    parts = [(whole // 86400, "d"), (whole // 3600 % 24, "h"), (whole // 60 % 60, "m"), (whole % 60, "s")]
    first = next((index for index, (count, _) in enumerate(parts) if count), None)
    return "0s" if first is None else "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def some(names: Iterable[str], separator: str = ", ") -> str:
    """A list that stays readable on a large cluster."""
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMED
    return separator.join(distinct[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
