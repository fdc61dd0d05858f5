"""The taints that keep a GPU from the scheduler, and whether a claim tolerates them."""

from dataclasses import dataclass

from draplugin.cluster.claims import Allocation
from draplugin.cluster.tolerations import blocking
from draplugin.cluster.types import Taint
from draplugin.deprecation import accepts_old_names
from draplugin.driver.device_state import DeviceState
from draplugin.driver.snapshot import NodeSnapshot
from draplugin.errors import Busy, Problem
from draplugin.health.model import STARTING, Health


@dataclass(frozen=True)
class Taints:
    driver_name: str
    evict: bool

    def of(self, gpu: DeviceState | None) -> list[Taint]:
        cordoned: Taint = {"key": f"{self.driver_name}/cordoned", "effect": "NoSchedule"}
        return [*self._of_verdict(gpu), *([] if gpu.cordon is None else [cordoned])] if gpu else []

    @accepts_old_names
    def check(self, allocation: Allocation, snapshot: NodeSnapshot) -> None:
        """Refuse to start a claim on a GPU that failed after it was allocated. A cordon does not stop it."""
        gpus = (snapshot.find(each.device) for each in allocation.allocated_devices if not each.admin_access)
        for gpu in filter(None, gpus):
            if blocking(self._of_verdict(gpu), allocation.tolerations.get(gpu.name, [])):
                if gpu.verdict == STARTING:
                    raise Busy(f"{gpu.name} has not joined its NVLink fabric yet: if this lasts, check Fabric Manager")
                raise Problem(f"{gpu.name} is unhealthy ({gpu.verdict.reason}): delete the pod to get another GPU")

    def _of_verdict(self, gpu: DeviceState) -> list[Taint]:
        if gpu.verdict == STARTING:
            return [{"key": f"{self.driver_name}/starting", "value": "fabric", "effect": "NoSchedule"}]
        if gpu.verdict.health != Health.UNHEALTHY:
            return []
        effect = "NoExecute" if self.evict else "NoSchedule"
        return [{"key": f"{self.driver_name}/unhealthy", "value": gpu.verdict.code, "effect": effect}]
