"""What one test's pod and Events say of how it is going. All of it is pure."""

from dataclasses import dataclass

from draplugin.cluster.types import ContainerState, ContainerStateDetail, CoreEvent, Pod
from draplugin.ops.selftest.plan import Result
from draplugin.ops.view.objects import condition, container_states, status_of

# A container that waits for any other reason will not start by itself.
_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")
# The kubelet can ask for a claim before the API server's authorizer knows that it may.
_AUTHORIZER_RACE = "no relationship found between node"


@dataclass(frozen=True)
class Progress:
    # None while it is under way.
    result: Result | None
    detail: str
    is_unschedulable: bool = False
    # The kubelet would try again only after a minute, unless the pod changes.
    needs_retry: bool = False


def progress(pod: Pod | None, warnings: list[CoreEvent]) -> Progress:
    """`warnings` are the Events of the Job and its pod, newest first."""
    said = {event["reason"]: str(event.get("message")) for event in reversed(warnings)}
    if pod is None:
        refusal = said.get("FailedCreate")
        return Progress(Result.FAILED, refusal) if refusal else Progress(None, "waiting for its pod to be created")
    state: ContainerState = next(iter(container_states(pod)), ContainerState())
    if ended := state.get("terminated"):
        return _outcome(ended)
    if status_of(pod).get("phase") == "Failed":
        return Progress(Result.FAILED, status_of(pod).get("message") or "its pod failed")
    if "running" in state:
        return Progress(None, "running")
    if (waiting := state.get("waiting")) and waiting.get("reason") not in _ON_ITS_WAY:
        return Progress(
            Result.FAILED, f"{waiting.get('reason')}: {waiting.get('message', 'its container cannot start')}"
        )
    if failure := said.get("FailedPrepareDynamicResources"):
        is_race = _AUTHORIZER_RACE in failure
        return Progress(None if is_race else Result.FAILED, failure, needs_retry=is_race)
    if pod["spec"].get("nodeName"):
        return Progress(None, said.get("FailedCreatePodSandBox", "starting"))
    scheduled = condition(pod, "PodScheduled")
    is_refused = scheduled.get("reason") == "Unschedulable"
    return Progress(None, scheduled.get("message") or "waiting for the scheduler", is_unschedulable=is_refused)


def _outcome(ended: ContainerStateDetail) -> Progress:
    lines = str(ended.get("message") or "").strip().splitlines()
    if ended["exitCode"] == 0:
        return Progress(Result.PASSED, " ".join(lines))
    if ended["exitCode"] == 2:
        return Progress(Result.FAILED, "the image is of a version with no selftest: give a newer one with --image")
    # Of a crash, the message is the end of the log.
    status = f"it ended with status {ended['exitCode']} ({ended.get('reason')})"
    return Progress(Result.FAILED, " ".join(lines[-3:]) or status)
