"""Matches tolerations against taints. The rules are the same for a node's taints and for a device's."""

import math
from collections.abc import Iterable

from draplugin.cluster.types import Taint, Toleration


def blocking(taints: Iterable[Taint], tolerations: list[Toleration]) -> list[Taint]:
    """The taints that are not tolerated, and that keep the scheduler away."""
    hard = (taint for taint in taints if taint["effect"] in ("NoSchedule", "NoExecute"))
    return [taint for taint in hard if not any(_tolerates(toleration, taint) for toleration in tolerations)]


def seconds_tolerated(taint: Taint, tolerations: list[Toleration]) -> float:
    """For a NoExecute taint. As in Kubernetes, the shortest time counts, and with none it is tolerated for good."""
    matching = [toleration for toleration in tolerations if _tolerates(toleration, taint)]
    return min((each.get("tolerationSeconds", math.inf) for each in matching), default=0)


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    """An empty key or effect matches any."""
    return (
        toleration.get("key") in (None, "", taint["key"])
        and toleration.get("effect") in (None, "", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )
