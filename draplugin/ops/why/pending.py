"""Why the scheduler has not placed a pod.

The scheduler says only "cannot allocate all claims", so the devices are counted again here. That leaves out
affinities and constraints between devices: where the count finds enough, the answer is that it does not know.
"""

import re
from collections.abc import Iterator

from draplugin.cluster.tolerations import blocking
from draplugin.deprecation import accepts_old_names
from draplugin.ops.text import some
from draplugin.ops.view.devices import Device
from draplugin.ops.view.objects import condition, is_ready, labels_of
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.availability import Availability, Candidate
from draplugin.ops.why.context import PodContext, draplugin, missing_claims, node_down, unhealthy_gpus
from draplugin.ops.why.requests import DeviceRequest, expressions, requests_of

_USUAL_SECONDS = 15
_ABOUT_CLAIMS = re.compile("claim|device ?class", re.IGNORECASE)
# Added to the verdict on any pod that has a claim.
_NO_HELP = re.compile(r" ?(still not schedulable|no new claims to deallocate|preemption:).*", re.DOTALL)
_DRIVER = re.compile(r"""device\.driver\s*==\s*["']([a-z0-9][a-z0-9.-]*)["']""")


@accepts_old_names
def why_pending(context: PodContext, availability: Availability, seconds: float) -> list[Cause]:
    if gates := context.pod["spec"].get("schedulingGates"):
        detail = f"It waits for a controller to lift its scheduling gates: {some(gate['name'] for gate in gates)}."
        return [Cause(Code.NOT_DRA, detail, context.kubectl("describe"))]
    if causes := list(missing_claims(context)):
        return causes
    if not (verdict := _NO_HELP.sub("", condition(context.pod, "PodScheduled").get("message", ""))):
        if seconds < _USUAL_SECONDS:
            return [Cause(Code.IN_PROGRESS, "The scheduler has not looked at it yet.")]
        detail = (
            f"The cause is not known: {context.pod['spec'].get('schedulerName')} has given no verdict. Is it running?"
        )
        return [Cause(Code.UNKNOWN, detail, context.kubectl("describe"))]
    if causes := [*_of_allocated_claims(context), *_shortages(context, availability)]:
        return causes
    if not _ABOUT_CLAIMS.search(verdict):
        return [
            Cause(Code.NOT_DRA, f"No claim is in the way. The scheduler says: {verdict}", context.kubectl("describe"))
        ]
    detail = (
        "The cause is not known. No shortage of devices shows, but affinities, constraints between devices and "
        f"unusual selectors are not evaluated here. The scheduler says: {verdict}"
    )
    return [Cause(Code.UNKNOWN, detail, f"kubectl describe resourceclaims -n {context.namespace}")]


def _of_allocated_claims(context: PodContext) -> Iterator[Cause]:
    """A claim that another pod already uses ties this one to its node and devices."""
    for node in sorted({device.node for _, device in context.allocated_devices if device.node}):
        yield from node_down(context, node)
    yield from unhealthy_gpus(context)


def _shortages(context: PodContext, availability: Availability) -> Iterator[Cause]:
    if context.snapshot.knows("resourceslices", "deviceclasses"):
        for choices in requests_of(context):
            causes = [_shortage(context, availability, request) for request in choices]
            if None not in causes:
                yield from filter(None, causes)


def _shortage(context: PodContext, availability: Availability, request: DeviceRequest) -> Cause | None:
    if request.device_class not in context.snapshot.device_class:
        detail = f"DeviceClass {request.device_class} does not exist. Install its driver, or name one of these:"
        return Cause(Code.CLASS_MISSING, detail, "kubectl get deviceclasses")
    by_node = availability.candidates(request)
    if not by_node:
        return _none_match(context, request)
    anywhere = by_node.get(None, [])
    offers = {node: found + anywhere for node, found in by_node.items() if node} or {"": anywhere}
    enough = {node: found for node, found in offers.items() if len(found) >= (request.count or 1)}
    if not enough:
        most = max(map(len, offers.values()))
        detail = (
            f"It asks for {_wish(request)}, and no node has more than {most} that match. Ask for fewer, or compare:"
        )
        return Cause(Code.NO_MATCHING_DEVICE, detail, "kubectl describe resourceslices")
    ruled_out = {node: reason for node in enough if (reason := _why_not_on(context, node))}
    lacking = {node: _lacking(found, request) for node, found in enough.items()}
    if any(not lacking[node] and node not in ruled_out for node in enough):
        return None
    if allowed := [node for node in enough if node not in ruled_out]:
        nearest = min(allowed, key=lambda node: (lacking[node], -_held(enough[node])))
        return _obstacle(context, request, enough[nearest], lacking[nearest])
    if down := next((cause for node in ruled_out for cause in node_down(context, node)), None):
        return down
    reasons = some((f"{node} {reason}" for node, reason in ruled_out.items()), "; ")
    detail = f"It asks for {_wish(request)}, and may not run on the nodes that have them: {reasons}. Compare:"
    return Cause(Code.NO_MATCHING_DEVICE, detail, f"kubectl describe node {next(iter(ruled_out))}")


def _wish(request: DeviceRequest) -> str:
    amount = "all devices" if request.count is None else f"{request.count} device{'s' * (request.count != 1)}"
    return f"{amount} of class {request.device_class}" + (
        f" where {' && '.join(request.selectors)}" * bool(request.selectors)
    )


def _lacking(candidates: list[Candidate], request: DeviceRequest) -> int:
    free = sum(candidate.obstacle is None for candidate in candidates)
    return max(0, (request.count or sum(candidate.surely_matches for candidate in candidates)) - free)


def _held(candidates: list[Candidate]) -> int:
    return sum(candidate.obstacle == Code.NO_FREE_DEVICE for candidate in candidates)


def _why_not_on(context: PodContext, name: str) -> str | None:
    if (node := context.snapshot.node.get(name)) is None:
        return None
    spec = context.pod["spec"]
    if not is_ready(node):
        return "is down"
    if not (spec.get("nodeSelector") or {}).items() <= labels_of(node).items():
        return "does not match its nodeSelector"
    if taints := blocking(node["spec"].get("taints") or [], spec.get("tolerations") or []):
        return f"has the taint {taints[0]['key']}"
    return None


def _none_match(context: PodContext, request: DeviceRequest) -> Cause:
    snapshot = context.snapshot
    named = _DRIVER.search(" ".join(expressions(snapshot.device_class[request.device_class]["spec"])))
    if named and not any(found["spec"]["driver"] == named[1] for found in snapshot.slices):
        detail = f"No node publishes any device of {named[1]}"
        if named[1] in snapshot.our_drivers:
            return Cause(Code.DRIVER_MISSING, f"{detail}. See what its pods lack:", draplugin("doctor", named[1]))
        return Cause(Code.DRIVER_MISSING, f"{detail}. Install that driver, or see to its pods:", "kubectl get ds -A")
    detail = f"It asks for {_wish(request)}, and no device matches. Correct the claim after comparing it with:"
    return Cause(Code.NO_MATCHING_DEVICE, detail, "kubectl describe resourceslices")


def _obstacle(context: PodContext, request: DeviceRequest, candidates: list[Candidate], lacking: int) -> Cause:
    """Why the best node has too few devices. It blames a fault only if freeing all held devices would not do."""
    held = [candidate for candidate in candidates if candidate.obstacle == Code.NO_FREE_DEVICE]
    faulty = [candidate for candidate in candidates if candidate.obstacle not in (None, Code.NO_FREE_DEVICE)]
    faulty.sort(key=lambda candidate: (not candidate.surely_matches, candidate.obstacle != Code.GPU_UNHEALTHY))
    asks = f"It asks for {_wish(request)}, and too few are free."
    faults = some(map(_fault, faulty), "; ")
    if len(held) >= lacking:
        holders = some((f"{c.device} is held by {some(map(str, c.holders))}" for c in held), "; ")
        driver = held[0].device.driver
        fix = draplugin("status", driver) if driver in context.snapshot.our_drivers else "kubectl get resourceclaims -A"
        detail = (
            f"{asks} {holders}{f'; {faults}' if faults else ''}. Wait, or delete one of the holders that this lists:"
        )
        return Cause(Code.NO_FREE_DEVICE, detail, fix)
    device = faulty[0].device
    where = f"{device.parent or device.name} --node {device.node}"
    match faulty[0].obstacle:
        case Code.GPU_UNHEALTHY:
            detail = f"{asks} {faults}. A repaired GPU returns by itself; to have it back with no repair:"
            return Cause(Code.GPU_UNHEALTHY, detail, draplugin(f"gpu clear {where}", device.driver))
        case Code.GPU_CORDONED:
            detail = f"{asks} {faults}. End the cordon:"
            return Cause(Code.GPU_CORDONED, detail, draplugin(f"gpu uncordon {where}", device.driver))
    if _is_withheld(device):
        return Cause(
            Code.DEVICE_TAINTED, f"{asks} {faults}. Its state is shown by:", draplugin("status", device.driver)
        )
    detail = f"{asks} {faults}. Remove the taint's cause, or tolerate it in the claim; it is shown by:"
    return Cause(Code.DEVICE_TAINTED, detail, "kubectl describe resourceslices")


def _fault(candidate: Candidate) -> str:
    device = candidate.device
    name = f"{device}{'' if candidate.surely_matches else ', which may match,'}"
    match candidate.obstacle:
        case Code.GPU_UNHEALTHY:
            return f"{name} is unhealthy ({device.reason})"
        case Code.GPU_CORDONED:
            return f"{name} is cordoned ({device.cordon or 'no reason given'})"
    if _is_withheld(device):
        return f"{name} is withheld ({device.reason})"
    return f"{name} has the taint {some(t['key'] for t in device.taints)}" if device.taints else f"{name} is withdrawn"


def _is_withheld(device: Device) -> bool:
    """Whether our driver keeps the device back and says why, as for a GPU that has not joined its fabric."""
    is_passing = any(taint["key"].endswith(("/starting", "/resetting")) for taint in device.taints)
    return bool(device.reason) and (not device.published or is_passing)
