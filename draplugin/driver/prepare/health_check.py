"""Keeps a claim from starting on a GPU that has failed since it was allocated."""

from dataclasses import dataclass

from draplugin.cluster.claims import Allocation
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.remediation.tolerations import seconds_by_annotation
from draplugin.driver.taints import Taints
from draplugin.errors import Problem
from draplugin.gpu.configurator import PROHIBITED
from draplugin.timing import Deadline


@dataclass(frozen=True, kw_only=True)
class HealthCheck:
    observer: NodeObserver
    taints: Taints

    def check(self, allocation: Allocation, deadline: Deadline) -> None:
        """Raises Busy if one of the claim's GPUs is not ready yet, and Problem if one is unhealthy."""
        while (snapshot := self.observer.snapshot()) is None:
            if not deadline.wait(0.02):
                raise Problem("the GPUs' health is not known yet: see whether nvidia-smi works on the node")
        if self.taints.evict:
            seconds_by_annotation(allocation)  # A mistake in it is better found now than when a GPU fails.
        self.taints.check(allocation, snapshot)
        for name in (gpu_of(each.device) for each in allocation.allocated_devices if not each.admin_access):
            if snapshot.withheld.get(name) == PROHIBITED:
                raise Problem(f"{name} cannot be used: {PROHIBITED}")
