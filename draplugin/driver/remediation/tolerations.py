"""How long a claim's pods may stay on an unhealthy GPU."""

import math

from draplugin.cluster.claims import Allocation
from draplugin.cluster.tolerations import seconds_tolerated
from draplugin.cluster.types import Taint
from draplugin.durations import parse_duration
from draplugin.errors import Problem
from draplugin.names import TOLERATION_ANNOTATION


def seconds_by_annotation(allocation: Allocation) -> float:
    text = allocation.annotations.get(TOLERATION_ANNOTATION, "").strip().lower()
    if text in ("forever", "true"):
        return math.inf
    if text in ("", "false"):
        return 0
    try:
        return parse_duration(text, least=0, most=math.inf)
    except ValueError as error:
        raise Problem(
            f"the claim's annotation {TOLERATION_ANNOTATION} is {text[:40]!r}: use forever, or a time such as 90s or 5m"
        ) from error


def seconds_by_toleration(allocation: Allocation, device: str, driver_name: str, code: str) -> float:
    taint = Taint(key=f"{driver_name}/unhealthy", value=code, effect="NoExecute")
    return seconds_tolerated(taint, allocation.tolerations.get(device, []))
