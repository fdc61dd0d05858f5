"""What `draplugin why` answers. Scripts rely on these names."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import StrEnum

from draplugin.ops.text import group_by


class State(StrEnum):
    # On no node yet.
    PENDING = "Pending"
    STARTING = "Starting"
    RUNNING = "Running"
    # Its containers have ended by themselves, and the kubelet has not unprepared its claims.
    FINISHING = "Finishing"
    FINISHED = "Finished"
    TERMINATING = "Terminating"


class Code(StrEnum):
    CLAIM_MISSING = "claim-missing"
    CLASS_MISSING = "class-missing"
    NO_MATCHING_DEVICE = "no-matching-device"
    NO_FREE_DEVICE = "no-free-device"
    GPU_UNHEALTHY = "gpu-unhealthy"
    # Its workload has caused XID 13 or 31 on several GPUs.
    FAULTY_WORKLOAD = "faulty-workload"
    GPU_CORDONED = "gpu-cordoned"
    DEVICE_TAINTED = "device-tainted"
    # The scheduler gives up on the pod, as it does when a selector fails on a device.
    SCHEDULER_ERROR = "scheduler-error"
    EXTENDED_RESOURCE_OFF = "extended-resource-off"
    # The nodes that have its devices cannot serve an extended resource.
    KUBELET_TOO_OLD = "kubelet-too-old"
    QUOTA_EXCEEDED = "quota-exceeded"
    NODE_PAUSED = "node-paused"
    # It runs, and none of its containers has one of its GPUs.
    CLAIM_UNUSED = "claim-unused"
    NOT_ALLOCATED = "not-allocated"
    DRIVER_MISSING = "driver-missing"
    PREPARE_FAILED = "prepare-failed"
    GPU_HELD = "gpu-held"
    CDI_FAILED = "cdi-failed"
    GRACE_PERIOD = "grace-period"
    FINALIZER = "finalizer"
    NODE_DOWN = "node-down"
    KUBELET_BUG = "kubelet-bug"
    CLAIM_IN_USE = "claim-in-use"
    # It waits, but not for a claim.
    NOT_DRA = "not-dra"
    # It has not yet taken longer than is usual.
    IN_PROGRESS = "in-progress"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Cause:
    code: Code
    # Ends by saying what the command is for.
    detail: str
    # The command that fixes it or, where none can, the one that tells more.
    fix: str = ""
    # YAML to write, where the fix is another manifest.
    example: str = ""
    # For a detail that names what is the pod's own, such as its node, GPU or an age: the facts without those.
    gist: tuple[object, ...] = ()

    @property
    def likeness(self) -> object:
        """The same for all pods that have this cause, and for as long as they have it."""
        return self.code, self.gist or self.detail


@dataclass(frozen=True)
class Answer:
    kind: str
    namespace: str
    name: str
    node: str | None
    state: State
    since: str
    seconds: int
    claims: list[str]
    # First what it waits for now, then what it will wait for next.
    causes: list[Cause]

    def as_json(self) -> dict[str, object]:
        return asdict(self, dict_factory=lambda fields: {name: value for name, value in fields if name != "gist"})


def grouped(answers: Iterable[Answer]) -> list[list[Answer]]:
    """So that 3,000 pods with one cause read like one."""
    groups = group_by(answers, lambda answer: (answer.kind, answer.state, *(cause.likeness for cause in answer.causes)))
    return list(groups.values())
