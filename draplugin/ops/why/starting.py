"""Why a pod that has a node does not start.

The kubelet tells of a failed prepare only in an Event. So what lasts comes first: nodes, slices, claims, our pods.
"""

import re
from collections.abc import Iterator

from draplugin.ops.objects import (
    condition,
    container_states,
    duration,
    full_name,
    last_seen,
    name_of,
    results_of,
    status_of,
)
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.case import Case, draplugin, missing_claims, node_down, unhealthy_gpus
from draplugin.ops.why.plugins import is_ours, nobody_prepares, vendor_missing

# The kubelet's deadline for a prepare.
_USUAL_SECONDS = 45
_PREPARE_FAILED = "FailedPrepareDynamicResources"
_FAILURES = (_PREPARE_FAILED, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_NOT_REGISTERED = re.compile(
    r"(?:DRA driver|plugin name) (\S+) (?:is not registered|not found in the list of registered DRA plugins)"
)
_HELD = re.compile(r"held by claim ")
_FORGOTTEN = "unable to get claim info for ResourceClaim"
_ON_ITS_WAY = (None, "ContainerCreating", "PodInitializing")


def why_not_starting(case: Case, seconds: float) -> list[Cause]:
    if causes := list(node_down(case, case.node)) or list(failing_containers(case)):
        return causes
    if _is_past_prepare(case, seconds):
        detail = "Any claims are prepared. It waits for an image or an init container:"
        return [Cause(Code.NOT_DRA, detail, case.kubectl("describe"))]
    lasting = [*missing_claims(case), *_not_allocated(case), *nobody_prepares(case), *unhealthy_gpus(case)]
    return lasting or list(_given_twice(case)) or list(_last_failure(case)) or [_unexplained(case, seconds)]


def failing_containers(case: Case) -> Iterator[Cause]:
    for state in container_states(case.pod):
        waiting = state.get("waiting") or {}
        if waiting.get("reason") not in _ON_ITS_WAY:
            detail = f"Container {state['name']} is in {waiting['reason']}: {waiting.get('message', 'no message')}."
            if _FORGOTTEN in f"{waiting.get('message')} {(case.event('Failed') or {}).get('message')}":
                detail = (
                    f"Container {state['name']} cannot restart, since the kubelet has released its claim. It does so "
                    "when a pod that shares the claim is deleted before it has started (kubernetes#140212). Replace it:"
                )
                yield Cause(Code.KUBELET_BUG, detail, case.kubectl("delete"))
            elif "CDI" in waiting.get("message", "") and status_of(case.pod).get("phase") == "Running":
                advice = "Its CDI spec has gone since it started, as happens when its device is lost. Replace it:"
                yield Cause(Code.CDI_FAILED, f"{detail} {advice}", case.kubectl("delete"))
            elif "CDI" in waiting.get("message", ""):
                advice = "The runtime must read CDI specs from where the driver writes them:"
                yield Cause(Code.CDI_FAILED, f"{detail} {advice}", "draplugin doctor")
            else:
                yield Cause(Code.NOT_DRA, f"{detail} No claim is in the way:", case.kubectl("describe"))


def _is_past_prepare(case: Case, seconds: float) -> bool:
    if condition(case.pod, "PodReadyToStartContainers").get("status") == "True":
        return True
    # That condition lags for as long as an image is being pulled, and GPU images are large.
    event = case.event("Pulling", *_FAILURES)
    return event is not None and event["reason"] == "Pulling" and case.survey.now - last_seen(event) <= seconds


def _not_allocated(case: Case) -> Iterator[Cause]:
    for claim in case.claims:
        if claim not in case.survey.reserved_for(case.pod):
            detail = (
                f"ResourceClaim {name_of(claim)} is not {'reserved' if results_of(claim) else 'allocated'} for it, as "
                "happens when spec.nodeName bypasses the scheduler. Create it again with a nodeSelector, after:"
            )
            yield Cause(Code.NOT_ALLOCATED, detail, case.kubectl("delete"))


def _given_twice(case: Case) -> Iterator[Cause]:
    for result, device in case.grants:
        if not (result.get("adminAccess") or result.get("shareID")):
            for other in device.holders:
                if other.claim not in case.claims and not other.is_admin:
                    detail = (
                        f"Its GPU, {device}, is also allocated to claim {full_name(other.claim)} ({other}). "
                        "Wait for that to end, or delete this pod, so that a new one gets another:"
                    )
                    yield Cause(Code.GPU_HELD, detail, case.kubectl("delete"))


def _last_failure(case: Case) -> Iterator[Cause]:
    event = case.event(*_FAILURES)
    if event and event["reason"] != _PREPARE_FAILED:
        yield Cause(Code.NOT_DRA, f"{event['reason']}: {event.get('message')}", case.kubectl("describe"))
    elif event:
        yield _failed_prepare(case, event.get("message", ""), f"{duration(case.survey.now - last_seen(event))} ago")
    elif error := _logged_error(case):
        yield _failed_prepare(case, error, "says the driver's log")


def _logged_error(case: Case) -> str | None:
    """The last word on each claim counts: a refusal may have been followed by success."""
    for claim in case.claims:
        about = re.compile(rf"(cannot prepare|prepared) claim \S+ \({re.escape(claim['metadata']['uid'])}\):? (.*)")
        last = next(filter(None, map(about.search, reversed(case.driver_log or ()))), None)
        if last and last[1] != "prepared":
            return last[2]
    return None


def _failed_prepare(case: Case, error: str, when: str) -> Cause:
    absent = _NOT_REGISTERED.search(error)
    if absent and absent[1] in case.drivers and not is_ours(case, absent[1]):
        return vendor_missing(case, absent[1], f"the kubelet found it unregistered {when}")
    if _HELD.search(error):
        detail = (
            f"Another claim holds its GPU ({when}): {error}. A pod or claim that was removed by force leaves "
            "its container running. Wait for it to end, or see the holder on the node:"
        )
        driver = next((driver for driver in case.drivers if is_ours(case, driver)), None)
        fix = draplugin(f"status --node {case.node}", driver) if driver else case.kubectl("describe")
        return Cause(Code.GPU_HELD, detail, fix)
    detail = f"Its prepare failed ({when}): {error}. The kubelet tries again within 90 s; once that is mended, at once:"
    return Cause(Code.PREPARE_FAILED, detail, _retry(case))


def _unexplained(case: Case, seconds: float) -> Cause:
    if seconds < _USUAL_SECONDS:
        return Cause(Code.IN_PROGRESS, f"The kubelet is starting it. A prepare may take {_USUAL_SECONDS} s.")
    if not case.claim_names:
        return Cause(Code.NOT_DRA, "It has no claim, and no Event says what it waits for.", case.kubectl("describe"))
    detail = "The cause is not known: no Event tells of a failure, though one may have expired."
    if ours := [driver for driver in case.drivers if is_ours(case, driver)]:
        if case.driver_log is None:
            fix = f"draplugin why {name_of(case.pod)} -n {case.namespace}"
            return Cause(Code.UNKNOWN, f"{detail} Have the driver's log searched too:", fix)
        detail += f" The node's journal is in '{draplugin(f'status --node {case.node}', ours[0])}'."
    return Cause(Code.UNKNOWN, f"{detail} Make the kubelet try again now, and then ask again:", _retry(case))


def _retry(case: Case) -> str:
    """Any change to a pod makes the kubelet try again."""
    return case.kubectl("annotate", "--overwrite", f"draplugin/retry={int(case.survey.now)}")
