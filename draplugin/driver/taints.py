"""The taints that keep a GPU from the scheduler, and whether a claim tolerates them."""

from dataclasses import dataclass

from draplugin.cluster.api import Object
from draplugin.cluster.claims import Allocation
from draplugin.driver.board import Board, DeviceState
from draplugin.errors import Busy, Problem
from draplugin.health.findings import STARTING, Health


@dataclass(frozen=True)
class Taints:
    driver_name: str
    evict: bool

    def of(self, gpu: DeviceState | None) -> list[Object]:
        cordoned = {"key": f"{self.driver_name}/cordoned", "effect": "NoSchedule"}
        return [*self._of_verdict(gpu), *([] if gpu.cordon is None else [cordoned])] if gpu else []

    def check(self, allocation: Allocation, board: Board) -> None:
        """Refuse to start a claim on a GPU that failed after it was allocated. A cordon, like a node's, lets it."""
        for gpu in filter(None, (board.find(grant.device) for grant in allocation.grants if not grant.admin_access)):
            tolerations = allocation.tolerations.get(gpu.name, [])
            for taint in self._of_verdict(gpu):
                if any(_tolerates(toleration, taint) for toleration in tolerations):
                    continue
                if gpu.verdict == STARTING:
                    raise Busy(f"{gpu.name} has not joined its NVLink fabric yet: if this lasts, check Fabric Manager")
                raise Problem(f"{gpu.name} is unhealthy ({gpu.verdict.reason}): delete the pod to get another GPU")

    def _of_verdict(self, gpu: DeviceState) -> list[Object]:
        if gpu.verdict == STARTING:
            return [{"key": f"{self.driver_name}/starting", "value": "fabric", "effect": "NoSchedule"}]
        if gpu.verdict.health != Health.UNHEALTHY:
            return []
        effect = "NoExecute" if self.evict else "NoSchedule"
        return [{"key": f"{self.driver_name}/unhealthy", "value": gpu.verdict.code, "effect": effect}]


def _tolerates(toleration: Object, taint: Object) -> bool:
    return all(toleration.get(field) in (None, "", taint[field]) for field in ("key", "effect")) and (
        toleration.get("operator") == "Exists" or toleration.get("value") == taint["value"]
    )
