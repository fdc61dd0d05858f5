"""Why a pod that has a node does not start.

The kubelet reports a failed prepare only in an Event, and Events expire. So we look first at what lasts: nodes,
slices, claims and our own pods.
"""

import re
from collections.abc import Iterator

from draplugin.cluster.claims import consumers_of, results_of
from draplugin.ops.text import draplugin, duration
from draplugin.ops.view.objects import condition, container_states, full_name, last_seen, name_of, status_of
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.context import PodContext, missing_claims, node_down, unhealthy_gpus
from draplugin.ops.why.plugins import is_ours, nobody_prepares, vendor_missing
from draplugin.reasons import PREPARE_RESULTS, Message, Reason, parse

# The kubelet's deadline for a prepare.
_USUAL_SECONDS = 45
_PREPARE_FAILED = "FailedPrepareDynamicResources"
_FAILURES = (_PREPARE_FAILED, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_NOT_REGISTERED = re.compile(
    r"(?:DRA driver|plugin name) (\S+) (?:is not registered|not found in the list of registered DRA plugins)"
)
# Kubelets go on with "claim" or with "ResourceClaim", depending on their version.
_FORGOTTEN = "unable to get claim info for "
_OUR_MOUNT = re.compile(r'error mounting \\?"[^"]*(draplugin|nvidia|libcuda)[^"]*" to rootfs')
_ON_ITS_WAY = (None, "ContainerCreating", "PodInitializing")
_UID_GPU_OR_AGE = r"\b([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|gpu-\d+[\w-]*|\d+[dhms](\d+[hms])?)\b"


def why_not_starting(context: PodContext, seconds: float) -> list[Cause]:
    if causes := list(node_down(context, context.node)) or list(failing_containers(context)):
        return causes
    if _is_past_prepare(context, seconds):
        detail = "Any claims are prepared. It waits for an image or an init container:"
        return [Cause(Code.NOT_DRA, detail, context.kubectl("describe"))]
    lasting = [*missing_claims(context), *_not_allocated(context), *nobody_prepares(context), *unhealthy_gpus(context)]
    return lasting or list(_given_twice(context)) or list(_last_failure(context)) or [_unexplained(context, seconds)]


def failing_containers(context: PodContext) -> Iterator[Cause]:
    for state in container_states(context.pod):
        waiting, code = state.get("waiting") or {}, (state.get("terminated") or {}).get("exitCode")
        if code and context.pod["spec"].get("restartPolicy") != "Never":
            # The kubelet shows this only once it has next looked at the pod.
            waiting = {"reason": "CrashLoopBackOff", "message": f"it has just exited with code {code}"}
        if waiting.get("reason") not in _ON_ITS_WAY:
            yield from _failing(context, state["name"], waiting["reason"], waiting.get("message", "no message"))


def _failing(context: PodContext, container: str, reason: str, message: str) -> list[Cause]:
    with_event = f"{message} {(context.event('Failed') or {}).get('message')}"
    if _FORGOTTEN in with_event:
        detail = (
            f"Container {container} cannot restart, since the kubelet has unprepared its claim. It does so "
            "when a pod that shares the claim is deleted before it has started (kubernetes#140212). Replace it:"
        )
        return [Cause(Code.KUBELET_BUG, detail, context.kubectl("delete"))]
    code, fix = Code.CDI_FAILED, context.kubectl("describe")
    if _OUR_MOUNT.search(with_event):
        advice = "A file that comes with its GPU cannot be mounted, most likely into a read-only volume:"
    elif "CDI" in message and status_of(context.pod).get("phase") == "Running":
        advice = "Its CDI spec has gone since it started, as happens when its device is lost. Replace it:"
        fix = context.kubectl("delete")
    elif "CDI" in message:
        advice, fix = "The runtime must read CDI specs from where the driver writes them:", "draplugin doctor"
    elif reason == "CrashLoopBackOff" and (unhealthy := list(unhealthy_gpus(context))):
        return unhealthy
    else:
        code, advice = Code.NOT_DRA, "No claim is in the way:"
    detail = f"Container {container} is in {reason}: {message}. {advice}"
    return [Cause(code, detail, fix, gist=(container, reason, _in_general(message, context)))]


def _in_general(message: str, context: PodContext) -> str:
    """For what only the kubelet's words tell: without what differs between pods that have the same failure."""
    names = sorted([*context.claim_names, name_of(context.pod), context.node], key=len, reverse=True)
    return re.sub(rf"(?<![\w.-])({'|'.join(map(re.escape, names))})(?![\w-])|{_UID_GPU_OR_AGE}", "", message)


def _is_past_prepare(context: PodContext, seconds: float) -> bool:
    if condition(context.pod, "PodReadyToStartContainers").get("status") == "True":
        return True
    # That condition lags for as long as an image is being pulled, and GPU images are large.
    event = context.event("Pulling", *_FAILURES)
    return event is not None and event["reason"] == "Pulling" and context.snapshot.now - last_seen(event) <= seconds


def _not_allocated(context: PodContext) -> Iterator[Cause]:
    for claim in context.claims:
        if claim not in context.snapshot.reserved_for(context.pod):
            lacking = "reserved" if results_of(claim) else "allocated"
            detail = (
                f"ResourceClaim {name_of(claim)} is not {lacking} for it, as happens when spec.nodeName bypasses "
                "the scheduler. Create it again with a nodeSelector, after:"
            )
            yield Cause(Code.NOT_ALLOCATED, detail, context.kubectl("delete"), gist=(lacking,))


def _given_twice(context: PodContext) -> Iterator[Cause]:
    for result, device in context.allocated_devices:
        if not (result.get("adminAccess") or result.get("shareID")):
            for other in device.users:
                if other.claim not in context.claims:
                    detail = (
                        f"Its GPU, {device}, is also allocated to claim {full_name(other.claim)} ({other}). "
                        "Wait for that to end, or delete this pod, so that a new one gets another:"
                    )
                    yield Cause(Code.GPU_HELD, detail, context.kubectl("delete"), gist=(full_name(other.claim),))


def _last_failure(context: PodContext) -> Iterator[Cause]:
    event = context.event(*_FAILURES)
    message = event.get("message", "") if event else ""
    if event and event["reason"] != _PREPARE_FAILED:
        gist = event["reason"], _in_general(message, context)
        yield Cause(Code.NOT_DRA, f"{event['reason']}: {message}", context.kubectl("describe"), gist=gist)
    elif event:
        yield _failed_prepare(context, parse(message), f"{duration(context.snapshot.now - last_seen(event))} ago")
    elif error := _logged_error(context):
        yield _failed_prepare(context, error, "says the driver's log")


def _logged_error(context: PodContext) -> Message | None:
    """Only each claim's latest result counts, since a refusal may have been followed by success."""
    for claim in context.claims:
        lines = (line for line in reversed(context.driver_log or ()) if f"({claim['metadata']['uid']})" in line)
        # A line that names the claim after its summary is about another claim, which this one is in the way of.
        results = (
            each
            for each in map(parse, lines)
            if each.reason in PREPARE_RESULTS and claim["metadata"]["uid"] in each.summary
        )
        if (latest := next(results, None)) and latest.reason != Reason.PREPARED:
            return Message(latest.reason, latest.detail)
    return None


def _failed_prepare(context: PodContext, message: Message, when: str) -> Cause:
    error, gist = message.text, (_in_general(message.text, context),)
    absent = _NOT_REGISTERED.search(error)
    if absent and absent[1] in context.drivers and not is_ours(context, absent[1]):
        return vendor_missing(context, absent[1], f"the kubelet found it unregistered {when}")
    if message.reason == Reason.DEVICE_HELD:
        named = (claim for claim in context.snapshot.claims if claim["metadata"]["uid"] in error)
        if any(consumers_of(claim) for claim in named if claim not in context.claims):
            detail = (
                f"The scheduler has given it a device that overlaps another pod's ({when}): {error}. "
                "Wait for that to end, or delete this pod, so that a new one gets another:"
            )
            return Cause(Code.GPU_HELD, detail, context.kubectl("delete"), gist=("overlap", *gist))
        detail = (
            f"Another claim holds its GPU ({when}): {error}. A pod or claim that was removed by force leaves "
            "its container running. Wait for it to end, or see the holder on the node:"
        )
        driver = next((driver for driver in context.drivers if is_ours(context, driver)), None)
        fix = draplugin(f"status --node {context.node}", driver) if driver else context.kubectl("describe")
        return Cause(Code.GPU_HELD, detail, fix, gist=gist)
    if message.reason == Reason.DEVICE_DIRTY:
        detail = f"Memory of its GPU is in use outside any claim ({when}): {error}:"
        return Cause(Code.GPU_HELD, detail, context.kubectl("delete"), gist=("dirty",))
    detail = f"Its prepare failed ({when}): {error}. "
    if any("config" in (claim["spec"].get("devices") or {}) for claim in context.claims):
        detail += "If its config is at fault, create the claim and the pod again, since that cannot be changed. "
    detail += "The kubelet tries again within 90 s; once it is mended, at once:"
    return Cause(Code.PREPARE_FAILED, detail, _retry(context), gist=gist)


def _unexplained(context: PodContext, seconds: float) -> Cause:
    if seconds < _USUAL_SECONDS:
        return Cause(Code.IN_PROGRESS, f"The kubelet is starting it. A prepare may take {_USUAL_SECONDS} s.")
    if not context.claim_names:
        return Cause(Code.NOT_DRA, "It has no claim, and no Event says what it waits for.", context.kubectl("describe"))
    detail = "The cause is not known: no Event tells of a failure, though one may have expired."
    if ours := [driver for driver in context.drivers if is_ours(context, driver)]:
        if context.driver_log is None:
            fix = f"draplugin why {name_of(context.pod)} -n {context.namespace}"
            return Cause(Code.UNKNOWN, f"{detail} Have the driver's log searched too:", fix)
        detail += f" The node's journal is in '{draplugin(f'status --node {context.node}', ours[0])}'."
    detail += " Make the kubelet try again now, and then ask again:"
    return Cause(Code.UNKNOWN, detail, _retry(context), gist=("no Event", *ours))


def _retry(context: PodContext) -> str:
    """Any change to a pod makes the kubelet try again."""
    return context.kubectl("annotate", "--overwrite", f"draplugin/retry={int(context.snapshot.now)}")
