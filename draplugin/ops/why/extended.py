"""Pods that ask for an extended resource, such as nvidia.com/gpu: where nothing serves it, and what it costs."""

from collections.abc import Iterator
from dataclasses import replace

from draplugin.cluster.types import Pod
from draplugin.names import DEFAULT_DRIVER_NAME, RESOURCE_NAME_ANNOTATION, NoExtendedResources
from draplugin.ops.text import draplugin, some
from draplugin.ops.view.objects import annotations_of, has_allocatable, kubelet_version, mig_class, name_of, status_of
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.context import PodContext
from draplugin.ops.why.nodes import NodeChoice
from draplugin.ops.why.requests import (
    IMPLICIT_RESOURCE,
    adds_init_containers,
    devices_needed,
    extended_limits,
    extended_resources,
)
from draplugin.ops.why.verdict import Verdict

_GPU, _MIG = "nvidia.com/gpu", "nvidia.com/mig-"
_GATE = "the feature gate DRAExtendedResource"
_OLDER_APIS: dict[tuple[int, ...], str] = {(1, 32): "v1beta1", (1, 33): "v1beta2"}
_EXAMPLE = """\
apiVersion: resource.k8s.io/{version}
kind: ResourceClaimTemplate
metadata: {{name: gpus}}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          {request}
# In the pod's spec:
#   resourceClaims: [{{name: gpus, resourceClaimTemplateName: gpus}}]
# In its container, in place of the limit on {resource}:
#   resources: {{claims: [{{name: gpus}}]}}
"""


def asks_for_gpus(pod: Pod) -> bool:
    return any(_is_for_gpus(name) for name, _ in extended_limits(pod))


def unserved_resources(context: PodContext, verdict: Verdict) -> Iterator[Cause]:
    snapshot, by_resource = context.snapshot, extended_resources(context.snapshot)
    named = [name for name in by_resource if not name.startswith(IMPLICIT_RESOURCE)]
    for resource, count in devices_needed(context.pod).items():
        is_ours = resource in by_resource or (_is_for_gpus(resource) and snapshot.classes)
        is_unserved = resource not in by_resource or verdict.lacks(resource)
        has_device_plugin = any(has_allocatable(node, resource) for node in snapshot.nodes)
        if has_device_plugin or not (is_ours and is_unserved and snapshot.knows("nodes")):
            continue
        if resource in named and snapshot.server_version >= (1, 36):
            yield _forgotten(context, resource, by_resource[resource])
            continue
        left_on = [name_of(node) for node in snapshot.nodes if resource in (status_of(node).get("allocatable") or {})]
        if resource in named and left_on:
            yield _left_by_a_plugin(resource, left_on)
            continue
        if resource in named:
            why = f"DeviceClass {by_resource[resource]} would, but {_GATE} is off in the scheduler"
        elif lost := _class_meant_for(snapshot, resource):
            why = f"DeviceClass {lost} lost its extendedResourceName while {_GATE} was off: upgrade its release again"
        elif named:
            why = f"no DeviceClass has that extendedResourceName; they have {some(named)}"
            why += " (for MIG, see the chart's deviceClass.migProfiles)" if resource.startswith(_MIG) else ""
        elif () < snapshot.server_version < (1, 34):
            why = f"DRA can only with {_GATE}, which came with Kubernetes 1.34"
        else:
            why = f"DRA can only if {_GATE} is on, as it is by default from 1.36, and a DeviceClass names the resource"
        detail = f"It asks for {resource}: {count}. No device plugin serves that, and {why}. Write this claim instead:"
        example = _example(snapshot, resource, count, by_resource.get(resource))
        yield Cause(Code.EXTENDED_RESOURCE_OFF, detail, example=example)


def _left_by_a_plugin(resource: str, nodes: list[str]) -> Cause:
    detail = (
        f"It asks for {resource}, which a device plugin has left at 0 on {some(nodes)}. Before Kubernetes 1.36 the "
        "scheduler then does not try DRA there. The driver removes it from a node six minutes after the plugin has "
        "gone and the last of that plugin's pods has ended. Those pods are listed by:"
    )
    return Cause(Code.EXTENDED_RESOURCE_OFF, detail, draplugin("status", DEFAULT_DRIVER_NAME))


def _forgotten(context: PodContext, resource: str, device_class: str) -> Cause:
    detail = (
        f"It asks for {resource}, and the scheduler does not know that DeviceClass {device_class} serves that. Unless "
        f"{_GATE} has been turned off, it forgot when another class gave up the name (kubernetes#141103). "
        "Remind it, and it will try this pod again within five minutes:"
    )
    fix = f"kubectl annotate --overwrite deviceclass/{device_class} draplugin/retry={int(context.snapshot.now)}"
    return Cause(Code.EXTENDED_RESOURCE_OFF, detail, fix)


def _class_meant_for(snapshot: ClusterSnapshot, resource: str) -> str | None:
    """Before 1.36, it is likelier that the gate is still off."""
    meant = (found for found in snapshot.classes if annotations_of(found).get(RESOURCE_NAME_ANNOTATION) == resource)
    return next(map(name_of, meant), None) if snapshot.server_version >= (1, 36) else None


def added_by_init_containers(context: PodContext) -> str:
    """A sentence, if the pod is given more devices than it needs at any one time."""
    if not adds_init_containers(context.snapshot.server_version):
        return ""
    for resource, needed in devices_needed(context.pod).items():
        given = sum(count for name, count in extended_limits(context.pod) if name == resource)
        if given > needed and resource in extended_resources(context.snapshot):
            return (
                f"It needs {needed} of {resource} and takes {given}, since before Kubernetes 1.35 an init "
                "container's are added to the others' (kubernetes#134880). One claim that they all name would not be."
            )
    return ""


def _is_for_gpus(resource: str) -> bool:
    return resource == _GPU or resource.startswith((_MIG, IMPLICIT_RESOURCE))


def _example(snapshot: ClusterSnapshot, resource: str, count: int, device_class: str | None) -> str:
    driver = min(snapshot.our_drivers or [DEFAULT_DRIVER_NAME], key=lambda name: (name != DEFAULT_DRIVER_NAME, name))
    fields = [f"count: {count}"]
    if device_class is None and resource.startswith(_MIG):
        device_class = mig_class(driver)
        # The device plugin writes the profile 1g.10gb+me as 1g.10gb.me.
        size, _, extras = resource.removeprefix(_MIG).partition("gb")
        expression = f"device.attributes['{driver}'].profile == '{size}gb{extras.replace('.', '+', 1)}'"
        fields.append(f'selectors: [{{cel: {{expression: "{expression}"}}}}]')
    fields.insert(0, f"deviceClassName: {device_class or driver}")
    version = _OLDER_APIS.get(snapshot.server_version[:2], "v1")
    # In v1beta1 the fields are in the request itself.
    request = "\n          ".join(fields) if version == "v1beta1" else f"exactly: {{{', '.join(fields)}}}"
    return _EXAMPLE.format(version=version, request=request, resource=resource)


def nodes_left_out(nodes: NodeChoice) -> Iterator[Cause]:
    """Those that have its devices, and that its DeviceClass leaves out as they cannot serve an extended resource."""
    placement, snapshot = nodes.placement, nodes.context.snapshot
    if not snapshot.knows("deviceclasses", "resourceslices"):
        return
    reasons = snapshot.without_extended_resources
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
