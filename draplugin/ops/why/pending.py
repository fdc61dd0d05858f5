"""Why the scheduler has not placed a pod.

The scheduler says only "cannot allocate all claims". So its rules are followed again here: as things are, once the
holders have gone, and once every fault is mended. The first of these in which the pod fits gives the cause.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from draplugin.deprecation import accepts_old_names
from draplugin.ops.text import some
from draplugin.ops.view.objects import full_name, status_of
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.availability import Availability
from draplugin.ops.why.context import PodContext, missing_claims, node_down, unhealthy_gpus
from draplugin.ops.why.extended import unserved_resources
from draplugin.ops.why.mismatch import never_fits, selector_failures
from draplugin.ops.why.nodes import NodeChoice, silent_nodes
from draplugin.ops.why.obstacles import faults, held, nearest_allocation
from draplugin.ops.why.requests import requests_of, wish
from draplugin.ops.why.scheduler.node_filters import has_rules_that_are_not_evaluated
from draplugin.ops.why.scheduler.placement import Placement, When
from draplugin.ops.why.scheduler.resources import requests_of_pod
from draplugin.ops.why.scheduler.verdict import Verdict

_USUAL_SECONDS = 15


@accepts_old_names
def why_pending(context: PodContext, availability: Availability, seconds: float) -> list[Cause]:
    if gates := context.pod["spec"].get("schedulingGates"):
        detail = f"It waits for a controller to lift its scheduling gates: {some(gate['name'] for gate in gates)}."
        return [Cause(Code.NOT_DRA, detail, context.kubectl("describe"))]
    if causes := list(missing_claims(context)):
        return causes
    if not (verdict := Verdict.of(context.pod)).text:
        if seconds < _USUAL_SECONDS:
            return [Cause(Code.IN_PROGRESS, "The scheduler has not looked at it yet.")]
        detail = (
            f"The cause is not known: {context.pod['spec'].get('schedulerName')} has given no verdict. Is it running?"
        )
        return [Cause(Code.UNKNOWN, detail, context.kubectl("describe"))]
    if causes := list(_of_allocated_claims(context)):
        return causes
    allocated = [claim for claim in context.claims if status_of(claim).get("allocation")]
    placement = Placement(availability, requests_of(context), allocated)
    if (key := _all_that_matters(context, placement, verdict)) not in availability.known_causes:
        availability.known_causes[key] = _causes(NodeChoice(context, placement), verdict)
    return [replace(cause, fix=cause.fix or context.kubectl("describe")) for cause in availability.known_causes[key]]


def _all_that_matters(context: PodContext, placement: Placement, verdict: Verdict) -> str:
    """Pods with the same key have the same causes. So a cause must not name its pod, and is given its fix later."""
    spec = context.pod["spec"]
    places = [spec.get(name) for name in ("nodeSelector", "affinity", "tolerations", "priority")]
    claims = list(map(full_name, placement.own_claims))
    said, rules = [verdict.is_error, verdict.text], has_rules_that_are_not_evaluated(context.pod)
    return json.dumps([repr(placement.requests), places, requests_of_pod(context.pod), claims, said, rules])


def _of_allocated_claims(context: PodContext) -> Iterator[Cause]:
    """A claim that another pod already uses ties this one to its node and devices."""
    for node in sorted({device.node for _, device in context.allocated_devices if device.node}):
        yield from node_down(context, node)
    yield from unhealthy_gpus(context)


def _causes(nodes: NodeChoice, verdict: Verdict) -> list[Cause]:
    placement, snapshot = nodes.placement, nodes.context.snapshot
    if not snapshot.knows("deviceclasses", "resourceslices"):
        return [_only_the_verdict(verdict, "you may not list the devices")]
    if causes := list(unserved_resources(nodes.context, verdict)):
        return causes
    for request in (request for choices in placement.requests for request in choices):
        if request.device_class not in snapshot.device_class:
            detail = f"DeviceClass {request.device_class} does not exist. Install its driver, or name one of these:"
            return [Cause(Code.CLASS_MISSING, detail, "kubectl get deviceclasses")]
    if not placement.could_fit(nodes.eligible):
        return _fits_no_eligible_node(nodes, verdict)
    without_holders = placement.on(nodes.eligible, When.WITHOUT_HOLDERS)
    if errors := [*selector_failures(placement, nodes.eligible), *without_holders.aborted.values()]:
        detail = (
            f"The scheduler gives up on the pod whenever it meets this, even if another device would do: {errors[0]}."
        )
        return [Cause(Code.SCHEDULER_ERROR, f"{detail} Correct the claim, and create the pod again.")]
    if verdict.is_error:
        code = Code.SCHEDULER_ERROR if verdict.is_about_dra else Code.NOT_DRA
        return [Cause(code, f"The scheduler gives up on the pod: {verdict.text}")]
    if without_holders.allocations:
        return _waits(nodes, verdict, list(without_holders.allocations))
    if without_holders.undecided:
        return [_only_the_verdict(verdict, next(iter(without_holders.undecided.values())))]
    mended = placement.on(nodes.eligible, When.WITHOUT_HOLDERS_OR_FAULTS).allocations
    fault = faults(placement, mended) or _only_the_verdict(verdict, "the devices that it needs are not in their slices")
    return list(dict.fromkeys([*_before_devices(verdict), fault]))


def _fits_no_eligible_node(nodes: NodeChoice, verdict: Verdict) -> list[Cause]:
    placement = nodes.placement
    paused, silent = silent_nodes(nodes)
    if others := [node for node in nodes.excluded if placement.could_fit([node])]:
        return [*paused, nodes.why_not(others), *silent]
    if not nodes.eligible and nodes.excluded:
        first = [nodes.why_not(list(nodes.excluded))]
    else:
        first = list(_before_devices(verdict))
    if not placement.requests:
        return first or [_only_the_verdict(verdict, "there is no node")]
    mismatch = never_fits(placement, [*nodes.eligible, *nodes.excluded])
    if mismatch.code == Code.DRIVER_MISSING and (paused or silent):
        return [*first, *paused, *silent]
    return [*first, *paused, mismatch, *silent]


def _waits(nodes: NodeChoice, verdict: Verdict, fitting: list[str]) -> list[Cause]:
    """The devices of these nodes would do, at the latest once their holders have gone."""
    placement = nodes.placement
    now = placement.on(fitting, When.NOW)
    roomy = [node for node in fitting if node not in nodes.crowded]
    # The scheduler has turned this many nodes away for a reason that we do not evaluate, and does not say which.
    unexplained = len(nodes.eligible) - len(nodes.crowded) - verdict.nodes_that_lacked_devices
    free = [node for node in roomy if node in now.allocations]
    if now.undecided:
        return [_only_the_verdict(verdict, next(iter(now.undecided.values())))]
    if len(free) > max(unexplained, 0):
        if not nodes.context.snapshot.knows("resourceclaims"):
            detail = f"It asks for {wish(placement.requests)}. Claims that you may not list hold them. Wait for those."
            return [Cause(Code.NO_FREE_DEVICE, detail)]
        return [
            _only_the_verdict(verdict, f"by its own rules it fits on {some(free)}, unless that has only just changed")
        ]
    causes = [_turned_away(verdict, free)] if free else []
    if crowded := [node for node in fitting if node in nodes.crowded and node in now.allocations]:
        causes.append(nodes.why_not(crowded))
    full = [node for node in fitting if node not in now.allocations]
    sure = [node for node in full if node not in nodes.crowded] if len(roomy) > unexplained else []
    lacking_both = [node for node in full if node in nodes.crowded]
    found = nearest_allocation(placement, sure) or nearest_allocation(placement, lacking_both, nodes.has_room_without)
    if found:
        return [*causes, held(placement, *found, has_priority=nodes.context.pod["spec"].get("priority", 0) > 0)]
    if causes:
        return causes
    if not roomy:
        return [nodes.why_not(fitting)]
    return [_only_the_verdict(verdict, f"its devices on {some(roomy)} are held, but may not be all that keeps it away")]


def _before_devices(verdict: Verdict) -> Iterator[Cause]:
    if not verdict.is_about_dra:
        yield Cause(
            Code.NOT_DRA,
            f"Something other than its claims keeps it from every node. The scheduler says: {verdict.text}",
        )


def _turned_away(verdict: Verdict, free: list[str]) -> Cause:
    if not verdict.nodes_that_lacked_devices:
        return _only_the_verdict(verdict, f"by its own rules it fits on {some(free)}")
    return Cause(Code.NOT_DRA, f"No claim keeps it off {some(free)}. The scheduler says: {verdict.text}")


def _only_the_verdict(verdict: Verdict, doubt: str) -> Cause:
    if verdict.is_about_dra:
        return Cause(Code.UNKNOWN, f"The cause is not known: {doubt}. The scheduler says: {verdict.text}")
    return next(_before_devices(verdict))
