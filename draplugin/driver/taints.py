"""The taints that keep a GPU from the scheduler, whether a claim tolerates them, and for how long."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from draplugin.cluster.claims import Allocation
from draplugin.cluster.tolerations import blocking, seconds_tolerated
from draplugin.cluster.types import Taint
from draplugin.driver.device_state import DeviceState
from draplugin.driver.devices import gpu_of
from draplugin.driver.snapshot import NodeSnapshot
from draplugin.durations import parse_duration
from draplugin.errors import Busy, Problem
from draplugin.health.model import RESETTING, STARTING, Health
from draplugin.names import TOLERATION_ANNOTATION


@dataclass(frozen=True)
class Taints:
    driver_name: str
    evict: bool
    # Whether Kubernetes must not evict its pods, since it would take the wrong ones or cause a storm.
    only_we_evict: Callable[[DeviceState], bool] = lambda device: False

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
            if gpu.is_resetting or gpu.awaits_monitors:
                raise Busy(f"{gpu_of(gpu.name)} is being reset")
            taints = [] if allocated.admin_access else self._of_verdict(gpu, may_evict=True)
            if blocking(taints, allocation.tolerations.get(gpu.name, [])):
                if gpu.verdict == STARTING:
                    raise Busy(f"{gpu.name} has not joined its NVLink fabric yet: if this lasts, check Fabric Manager")
                raise Problem(f"{gpu.name} is unhealthy ({gpu.verdict.reason}): delete the pod to get another GPU")

    def _kubernetes_may_evict(self, gpu: DeviceState) -> bool:
        return self.evict and gpu.outage is not None and not self.only_we_evict(gpu)

    def _of_verdict(self, gpu: DeviceState, *, may_evict: bool) -> list[Taint]:
        if gpu.verdict == RESETTING:
            return [{"key": f"{self.driver_name}/resetting", "effect": "NoSchedule"}]
        if gpu.verdict == STARTING:
            return [{"key": f"{self.driver_name}/starting", "value": "fabric", "effect": "NoSchedule"}]
        if gpu.verdict.health != Health.UNHEALTHY:
            return []
        effect = "NoExecute" if self.evict and may_evict else "NoSchedule"
        return [{"key": f"{self.driver_name}/unhealthy", "value": gpu.verdict.code, "effect": effect}]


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
