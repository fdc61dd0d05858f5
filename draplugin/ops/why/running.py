"""What is wrong with the claims of a pod that runs."""

import re
from collections.abc import Iterator
from itertools import product

from draplugin.names import (
    DEFAULT_DRIVER_NAME,
    FAULTY_WORKLOAD,
    NO_EXTENDED_RESOURCES,
    PROGRAM_ERROR,
    NoExtendedResources,
)
from draplugin.ops.text import some
from draplugin.ops.view.objects import containers_of, status_of
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.context import PodContext, node_down, unhealthy_gpus
from draplugin.ops.why.extended import added_by_init_containers, with_versions
from draplugin.ops.why.starting import failing_containers

_PROGRAM_ERROR = re.compile(r"Workload (\S+): XID \d+ on \S+ \((\S+)\)")


def trouble_while_running(context: PodContext) -> list[Cause]:
    failing = list(failing_containers(context))
    unused = [*unused_claims(context), *_of_extended_resources(context)]
    return [*node_down(context, context.node), *faulty_workload(context), *failing, *unhealthy_gpus(context), *unused]


def faulty_workload(context: PodContext) -> Iterator[Cause]:
    """A driver sees only its own node, so what a workload has done on several is joined here."""
    own = _PROGRAM_ERROR.match((context.event(PROGRAM_ERROR) or {}).get("message", ""))
    messages = (event.get("message", "") for event in context.snapshot.events if event.get("reason") == PROGRAM_ERROR)
    uuids = {error[2] for error in map(_PROGRAM_ERROR.match, messages) if error and error[1] == own[1]} if own else ()
    if len(uuids) > 1 or context.event(FAULTY_WORKLOAD):
        detail = (
            "Its workload has caused XID 13 or 31 on several GPUs, so the fault is in its program, most often a bad "
            "memory access. Run it under compute-sanitizer, or look for the CUDA error in:"
        )
        yield Cause(Code.FAULTY_WORKLOAD, detail, context.kubectl("logs"))


def _of_extended_resources(context: PodContext) -> Iterator[Cause]:
    name = (status_of(context.pod).get("extendedResourceClaimStatus") or {}).get("resourceClaimName")
    if (claim := context.snapshot.claim.get(f"{context.namespace}/{name}")) is None:
        return
    devices = [device for _, device in context.snapshot.devices_of(claim)]
    if any(device.attribute(NO_EXTENDED_RESOURCES) == NoExtendedResources.KUBELET for device in devices):
        detail = (
            f"It holds {some(map(str, devices))}, and its containers have no GPU: the kubelet of "
            f"{with_versions(context.snapshot, [context.node])} is too old for extended resources, or has the gate "
            "DRAExtendedResource off. Have its DeviceClass leave out such nodes, as the chart's do, and replace it:"
        )
        yield Cause(Code.KUBELET_TOO_OLD, detail, context.kubectl("delete"), gist=("no GPU",))
    elif added := added_by_init_containers(context):
        yield Cause(Code.CLAIM_UNUSED, f"{added} Create it again with one, after:", context.kubectl("delete"))


def unused_claims(context: PodContext) -> Iterator[Cause]:
    """Only for GPUs: other drivers, such as those for networks, serve the pod as a whole."""
    spec, snapshot = context.pod["spec"], context.snapshot
    named = {
        (use["name"], use.get("request"))
        for container in containers_of(context.pod)
        for use in (container.get("resources") or {}).get("claims") or []
    }
    statuses = status_of(context.pod).get("resourceClaimStatuses") or []
    made = {status["name"]: status.get("resourceClaimName") for status in statuses}
    by_claim: dict[str | None, list[str]] = {}
    for entry in spec.get("resourceClaims") or []:
        by_claim.setdefault(entry.get("resourceClaimName") or made.get(entry["name"]), []).append(entry["name"])
    for claim_name, names in by_claim.items():
        claim = snapshot.claim.get(f"{context.namespace}/{claim_name}")
        unseen = [
            device
            for result, device in (snapshot.devices_of(claim) if claim else ())
            if device.driver in {DEFAULT_DRIVER_NAME, *snapshot.our_drivers}
            and named.isdisjoint(product(names, (None, result.get("request", "").partition("/")[0])))
        ]
        if unseen:
            detail = (
                f"It holds {some(map(str, unseen))}, which none of its containers can see: they get a claim's devices "
                f"only if they name it. Create it again with `resources: {{claims: [{{name: {names[0]}}}]}}` in a "
                "container, after:"
            )
            yield Cause(Code.CLAIM_UNUSED, detail, context.kubectl("delete"), gist=(names[0],))
