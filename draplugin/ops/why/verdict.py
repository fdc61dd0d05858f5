"""What Kubernetes tells only in words: the scheduler's verdict on a pod, and a ResourceQuota's refusal."""

import re
from dataclasses import dataclass
from typing import Self

from draplugin.cluster.types import Pod
from draplugin.ops.view.objects import condition
from draplugin.ops.why.answers import Cause, Code

# Added to the verdict on any pod that has a claim.
_NO_HELP = re.compile(r" ?(still not schedulable|no new claims to deallocate|preemption:).*", re.DOTALL)
# In an error. Without it, the pods of one Job have the same verdict.
_CLAIM_NAME = re.compile(r"\bclaim [\w.-]+/[\w.-]+")
_LACKED_DEVICES = re.compile(r"(\d+) (?:cannot allocate all claims|timed out trying to allocate devices)")
_ABOUT_DRA = re.compile(r"resource ?claim|device ?class|DynamicResources|resource pool|allocate", re.IGNORECASE)
_REFUSAL = re.compile(
    r"exceeded quota: (?P<name>[a-z0-9.-]+), requested: (?P<requested>\S+), used: \S+, limited: [^\s\"]+"
)
# Claims, the devices of a class, and extended resources.
_OF_DEVICES = re.compile(r"resourceclaims|\.deviceclass\.|requests\.[^,=]+/")


@dataclass(frozen=True)
class Verdict:
    """From a pod's PodScheduled condition."""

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


def before_devices(verdict: Verdict) -> list[Cause]:
    """Empty unless the scheduler has turned the pod away from every node before it came to devices."""
    detail = f"Something other than its claims keeps it from every node. The scheduler says: {verdict.text}"
    return [] if verdict.is_about_dra else [Cause(Code.NOT_DRA, detail)]


def only_the_verdict(verdict: Verdict, doubt: str) -> Cause:
    unknown = Cause(Code.UNKNOWN, f"The cause is not known: {doubt}. The scheduler says: {verdict.text}")
    return next(iter(before_devices(verdict)), unknown)


def quota_refusal(message: str, namespace: str, what: str) -> Cause | None:
    if not ((found := _REFUSAL.search(message)) and _OF_DEVICES.search(found["requested"])):
        return None
    detail = f"{what}: {found[0]}. Wait for others in namespace {namespace} to end, or have the quota raised:"
    return Cause(Code.QUOTA_EXCEEDED, detail, f"kubectl describe -n {namespace} resourcequota/{found['name']}")
