"""Reads what the scheduler has written in a pod's PodScheduled condition."""

import re
from dataclasses import dataclass
from typing import Self

from draplugin.cluster.types import Pod
from draplugin.ops.view.objects import condition

# Added to the verdict on any pod that has a claim.
_NO_HELP = re.compile(r" ?(still not schedulable|no new claims to deallocate|preemption:).*", re.DOTALL)
# In an error. Without it, the pods of one Job have the same verdict.
_CLAIM_NAME = re.compile(r"\bclaim [\w.-]+/[\w.-]+")
_LACKED_DEVICES = re.compile(r"(\d+) (?:cannot allocate all claims|timed out trying to allocate devices)")
_ABOUT_DRA = re.compile(r"resource ?claim|device ?class|DynamicResources|resource pool|allocate", re.IGNORECASE)


@dataclass(frozen=True)
class Verdict:
    # Empty if there is none yet.
    text: str
    # Whether the scheduler gave up, rather than finding no node.
    is_error: bool

    @classmethod
    def of(cls, pod: Pod) -> Self:
        found = condition(pod, "PodScheduled")
        text = _CLAIM_NAME.sub("claim", _NO_HELP.sub("", found.get("message", "")))
        return cls(text, found.get("reason") == "SchedulerError")

    @property
    def nodes_that_lacked_devices(self) -> int:
        """Devices are the scheduler's last filter, so these nodes passed every other."""
        return sum(map(int, _LACKED_DEVICES.findall(self.text)))

    @property
    def is_about_dra(self) -> bool:
        return bool(_ABOUT_DRA.search(self.text.replace("resourceclaim not available on the node", "")))

    @property
    def is_about_resources(self) -> bool:
        return "Insufficient " in self.text or "Too many pods" in self.text

    def lacks(self, resource: str) -> bool:
        return bool(re.search(rf"Insufficient {re.escape(resource)}(,|\.( |$))", self.text))
