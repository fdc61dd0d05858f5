"""Nodes that have a pod's devices, and that its DeviceClass leaves out since they cannot serve an extended resource."""

from collections.abc import Iterator
from dataclasses import replace

from draplugin.names import NoExtendedResources
from draplugin.ops.text import some
from draplugin.ops.view.kubelets import kubelet_version
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.nodes import NodeChoice


def nodes_left_out(nodes: NodeChoice) -> Iterator[Cause]:
    placement, snapshot = nodes.placement, nodes.context.snapshot
    if not snapshot.knows("deviceclasses", "resourceslices"):
        return
    reasons = placement.availability.without_extended_resources
    widened = [[replace(request, on_any_kubelet=True) for request in choices] for choices in placement.requests]
    left_out = [
        node
        for node in nodes.eligible
        if node in reasons
        and not placement.could_fit([node])
        and replace(placement, requests=widened).could_fit([node])
    ]
    if old := [node for node in left_out if reasons[node] == NoExtendedResources.KUBELET]:
        detail = (
            f"The devices for it on {with_versions(snapshot, old)} are left out, since that kubelet is too old for "
            "extended resources, or has the gate DRAExtendedResource off, and would start such a pod with no GPU. "
            "Upgrade it to 1.36, turn the gate on, or use a claim. Every such node is listed by:"
        )
        yield Cause(Code.KUBELET_TOO_OLD, detail, "draplugin doctor")
    elif left_out and not placement.could_fit(nodes.eligible):
        detail = f"Only fake GPUs match, on {some(left_out)}. Beside real ones, they serve no extended resource."
        yield Cause(Code.NO_MATCHING_DEVICE, f"{detail} Ask for them with a claim.")


def with_versions(snapshot: ClusterSnapshot, nodes: list[str]) -> str:
    return some(f"{name} ({kubelet_version(node)})" if (node := snapshot.node.get(name)) else name for name in nodes)
