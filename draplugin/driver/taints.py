"""The taints that keep a GPU from the scheduler, and whether a claim tolerates them."""

from collections.abc import Callable
from dataclasses import dataclass

from draplugin.cluster.claims import Allocation
from draplugin.cluster.tolerations import blocking
from draplugin.cluster.types import Taint
from draplugin.driver.device_state import DeviceState
from draplugin.driver.devices import gpu_of
from draplugin.driver.snapshot import NodeSnapshot
from draplugin.errors import Busy, Problem
from draplugin.health.model import RESETTING, STARTING, Health


@dataclass(frozen=True)
class Taints:
    driver_name: str
    evict: bool
    # By device, whether Kubernetes must not evict its pods, since it would take the wrong ones or cause a storm.
    only_we_evict: Callable[[str], bool] = lambda device: False

    def of(self, gpu: DeviceState | None) -> list[Taint]:
        cordoned: Taint = {"key": f"{self.driver_name}/cordoned", "effect": "NoSchedule"}
        if gpu is None:
            return []
        of_verdict = self._of_verdict(gpu, may_evict=self._kubernetes_may_evict(gpu))
        return of_verdict if gpu.cordon is None else [*of_verdict, cordoned]

    def informative(self, gpu: DeviceState | None) -> list[Taint]:
        """Those that keep no claim away. Servers before 1.35 do not have their effect."""
        if gpu is None or gpu.verdict.health != Health.DEGRADED:
            return []
        return [{"key": f"{self.driver_name}/degraded", "value": gpu.verdict.code, "effect": "None"}]

    def check(self, allocation: Allocation, snapshot: NodeSnapshot) -> None:
        """Refuse to start a claim on a GPU that failed after it was allocated. A cordon does not stop it."""
        for allocated in allocation.allocated_devices:
            if (gpu := snapshot.find(allocated.device)) is None:
                continue
            if gpu.is_resetting:
                raise Busy(f"{gpu_of(gpu.name)} is being reset")
            taints = [] if allocated.admin_access else self._of_verdict(gpu, may_evict=True)
            if blocking(taints, allocation.tolerations.get(gpu.name, [])):
                if gpu.verdict == STARTING:
                    raise Busy(f"{gpu.name} has not joined its NVLink fabric yet: if this lasts, check Fabric Manager")
                raise Problem(f"{gpu.name} is unhealthy ({gpu.verdict.reason}): delete the pod to get another GPU")

    def _kubernetes_may_evict(self, gpu: DeviceState) -> bool:
        return self.evict and gpu.outage is not None and not self.only_we_evict(gpu.name)

    def _of_verdict(self, gpu: DeviceState, *, may_evict: bool) -> list[Taint]:
        if gpu.verdict == RESETTING:
            return [{"key": f"{self.driver_name}/resetting", "effect": "NoSchedule"}]
        if gpu.verdict == STARTING:
            return [{"key": f"{self.driver_name}/starting", "value": "fabric", "effect": "NoSchedule"}]
        if gpu.verdict.health != Health.UNHEALTHY:
            return []
        effect = "NoExecute" if self.evict and may_evict else "NoSchedule"
        return [{"key": f"{self.driver_name}/unhealthy", "value": gpu.verdict.code, "effect": effect}]
