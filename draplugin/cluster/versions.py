"""Versions of Kubernetes, and those whose faults bear on what a node may publish."""

import re

Version = tuple[int, ...]


def version(text: str) -> Version:
    """(1, 34, 3) from v1.34.3-eks-1 or containerd://1.34.3; empty if there is none."""
    found = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def crashes_on_counters(scheduler: Version) -> bool:
    """Whether one claim with allocationMode All, for a device that consumes counters, keeps it down."""
    return (1, 35) <= scheduler < (1, 35, 6) or (1, 36) <= scheduler < (1, 36, 2)


COUNTERS_CRASH = "this scheduler can crash on partitioned GPUs (kubernetes#138885), which 1.35.6 and 1.36.2 have mended"
