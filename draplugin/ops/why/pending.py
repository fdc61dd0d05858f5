"""Why the scheduler has not placed a pod.

The scheduler says only "cannot allocate all claims". So its rules are followed again here: as things are, once the
holders have gone, and once every fault is mended. The first of these in which the pod fits gives the cause.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from draplugin.ops.text import naturally, some
from draplugin.ops.view.objects import full_name, name_of, status_of
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.availability import Availability
from draplugin.ops.why.context import PodContext, missing_claims, node_down, unhealthy_gpus
from draplugin.ops.why.extended import added_by_init_containers, nodes_left_out, unserved_resources
from draplugin.ops.why.mismatch import never_fits, selector_failures
from draplugin.ops.why.nodes import NodeChoice, silent_nodes
from draplugin.ops.why.obstacles import FittingNodes, faults
from draplugin.ops.why.requests import requests_of
from draplugin.ops.why.scheduler.node_filters import Filter, has_rules_that_are_not_evaluated, requests_of_pod
from draplugin.ops.why.scheduler.placement import Placement, When
from draplugin.ops.why.verdict import Verdict, before_devices, only_the_verdict, quota_refusal

_USUAL_SECONDS = 15
_WHATEVER_THE_NODE = (Code.EXTENDED_RESOURCE_OFF, Code.CLASS_MISSING, Code.SCHEDULER_ERROR)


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
    if refusal := quota_refusal(verdict.text, context.namespace, "The scheduler cannot make its claim"):
        return [refusal]
    if nominated := status_of(context.pod).get("nominatedNodeName"):
        detail = f"The scheduler has chosen {nominated} for it, and waits for the pods that it has preempted there:"
        return [Cause(Code.IN_PROGRESS, detail, f"kubectl get pods -A --field-selector spec.nodeName={nominated}")]
    if causes := list(_of_allocated_claims(context)):
        return causes
    allocated = [claim for claim in context.claims if status_of(claim).get("allocation")]
    placement = Placement(availability, requests_of(context), allocated)
    if (key := _all_that_matters(context, placement, verdict)) not in availability.known_causes:
        availability.known_causes[key] = _with_old_kubelets(NodeChoice(context, placement), verdict)
    causes = [replace(cause, fix=cause.fix or context.kubectl("describe")) for cause in availability.known_causes[key]]
    return [_with_init_containers(cause, context) for cause in causes]


def _with_init_containers(cause: Cause, context: PodContext) -> Cause:
    if cause.code in (Code.NO_FREE_DEVICE, Code.NO_MATCHING_DEVICE) and (added := added_by_init_containers(context)):
        return replace(cause, detail=f"{added} {cause.detail}")
    return cause


def _with_old_kubelets(nodes: NodeChoice, verdict: Verdict) -> list[Cause]:
    causes = _causes(nodes, verdict)
    if not causes or causes[0].code in _WHATEVER_THE_NODE or not (left_out := list(nodes_left_out(nodes))):
        return causes
    # Those nodes may be the only ones with such devices.
    return [*(cause for cause in causes if cause.code != Code.NO_MATCHING_DEVICE), *left_out]


def _all_that_matters(context: PodContext, placement: Placement, verdict: Verdict) -> str:
    """Pods with the same key have the same causes. So a cause must not name its pod, and is given its fix later."""
    spec = context.pod["spec"]
    places = [spec.get(name) for name in ("nodeSelector", "affinity", "tolerations", "priority")]
    claims = [list(map(full_name, placement.own_claims)), context.volume_selectors]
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
        return [only_the_verdict(verdict, "you may not list the devices")]
    if causes := list(unserved_resources(nodes.context, verdict)):
        return causes
    for request in placement.all_requests:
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
        causes = FittingNodes(nodes, verdict, list(without_holders.allocations)).causes()
    # What keeps it off those nodes is not the whole story, if it may fit on another.
    if without_holders.undecided and all(cause.code == Code.NOT_DRA for cause in causes):
        causes.append(only_the_verdict(verdict, next(iter(without_holders.undecided.values()))))
    if causes:
        return causes
    mended = placement.on(nodes.eligible, When.WITHOUT_HOLDERS_OR_FAULTS)
    doubt = next(iter(mended.undecided.values()), "the devices that it needs are not in their slices")
    fault = faults(placement, mended.allocations) or only_the_verdict(verdict, doubt)
    return list(dict.fromkeys([*before_devices(verdict), fault]))


def _fits_no_eligible_node(nodes: NodeChoice, verdict: Verdict) -> list[Cause]:
    placement = nodes.placement
    paused, silent = silent_nodes(nodes)
    if others := [node for node in nodes.excluded if placement.could_fit([node])]:
        return [*paused, *_on_its_own_nodes(nodes, others), *silent]
    if not nodes.eligible and nodes.excluded:
        first = [nodes.why_not(list(nodes.excluded))]
    else:
        first = list(before_devices(verdict))
    if not placement.requests:
        return first or [only_the_verdict(verdict, "there is no node")]
    mismatch = never_fits(placement, [*nodes.eligible, *nodes.excluded])
    if mismatch.code == Code.DRIVER_MISSING and (paused or silent):
        return [*first, *paused, *silent]
    return [*first, *paused, mismatch, *silent]


def _on_its_own_nodes(nodes: NodeChoice, others: list[str]) -> list[Cause]:
    """Those other nodes could satisfy it. That is the whole story only if they are closed to it just for now."""
    placement, filters = nodes.placement, {nodes.excluded[node].filter for node in others}
    classes = {request.device_class for request in placement.all_requests}
    entries = (entry for name in classes for entry in placement.availability.in_class(name).entries)
    with_devices = sorted({entry.device.node or "" for entry in entries}.intersection(nodes.eligible), key=naturally)
    if filters == {Filter.ALLOCATED_CLAIM} and nodes.eligible:
        tie = f"claim {some(map(name_of, placement.own_claims))} already has devices, and ties it to"
        return [never_fits(placement, nodes.eligible, f"{tie} {some(nodes.eligible)}. There, ")]
    if not with_devices or filters & {Filter.DOWN, Filter.CORDON, Filter.RESOURCES}:
        return [nodes.why_not(others)]
    where = f"on the nodes that it may use ({some(with_devices)}), "
    return [never_fits(placement, nodes.eligible, where), nodes.why_not(others)]
