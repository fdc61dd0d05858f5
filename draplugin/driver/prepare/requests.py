"""Compares what a claim has asked for with what the scheduler has made of that."""

from collections import Counter
from collections.abc import Iterator

from draplugin.cluster.claims import Allocation
from draplugin.driver.devices import gpu_of
from draplugin.errors import Problem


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
