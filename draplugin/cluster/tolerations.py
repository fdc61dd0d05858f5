"""Matches tolerations against taints. The scheduler's rules are the same for a node's and for a device's."""

import math
from collections.abc import Iterable

from draplugin.cluster.types import Taint, Toleration


def blocking(taints: Iterable[Taint], tolerations: list[Toleration]) -> list[Taint]:
    """The taints that are not tolerated, and that keep the scheduler away."""
    hard = (taint for taint in taints if taint["effect"] in ("NoSchedule", "NoExecute"))
    return [taint for taint in hard if not any(_tolerates(toleration, taint) for toleration in tolerations)]


def seconds_tolerated(taint: Taint, tolerations: list[Toleration]) -> float:
    """For a device's NoExecute taint, by the rules of Kubernetes' eviction controller.

    Unlike the scheduler, it passes over a toleration with no effect. The shortest time counts, unless one has none.
    """
    matching = (each for each in tolerations if each.get("effect") == "NoExecute" and _tolerates(each, taint))
    times = [each.get("tolerationSeconds", math.inf) for each in matching]
    return math.inf if math.inf in times else min(times, default=0)


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    """An empty key or effect matches any."""
    return (
        toleration.get("key") in (None, "", taint["key"])
        and toleration.get("effect") in (None, "", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )
