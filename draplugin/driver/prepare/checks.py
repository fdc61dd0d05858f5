"""What a prepare checks before it reserves: that the claim's GPUs are healthy, and are what it has asked for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from draplugin.cluster.claims import Allocation
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.taints import Taints, seconds_by_annotation
from draplugin.errors import Problem
from draplugin.gpu.configurator import PROHIBITED
from draplugin.timing import Deadline


@dataclass(frozen=True, kw_only=True)
class HealthCheck:
    """A GPU may have failed since it was allocated."""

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


def check_distinct(allocation: Allocation, driver_name: str) -> None:
    """Before 1.36 the scheduler can meet a count with shares of one device, and the pod would see a single GPU."""
    counts = Counter((each.request, each.device) for each in allocation.allocated_devices if not each.admin_access)
    for request, device in (key for key, count in counts.items() if count > 1):
        raise Problem(
            f"request {request!r} asks for several devices, and was given {counts[request, device]} shares of "
            f"{device}: ask in a claim with 'constraints: [{{distinctAttribute: {driver_name}/uuid}}]', "
            "or for more than half of a device's capacity"
        )


def unshared_memory(allocation: Allocation) -> Iterator[str]:
    """To the scheduler, an amount of a device that is not shared only says how large the device has to be."""
    for each in allocation.allocated_devices:
        is_whole = gpu_of(each.device) == each.device and not (each.share or each.admin_access)
        if is_whole and (memory := allocation.memory_requests.get(each.request)):
            yield (
                f"request {each.request!r} asks for {memory} of memory, and has all of {each.device}, since this "
                "node does not share GPUs. For a part of one, the operator has to set consumableShares"
            )
