"""Whether a driver's plugin is on a node, as far as the API shows. Only the kubelet knows for sure."""

import shlex
from collections.abc import Iterator

from draplugin.ops.text import draplugin
from draplugin.ops.view.components import ComponentState, setting_of
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.context import PodContext
from draplugin.paths import DEFAULT_KUBELET_DIR


def is_ours(context: PodContext, driver: str) -> bool:
    """A plugin of another vendor under the same name wins, and its slices show that it has."""
    return driver in context.snapshot.our_drivers and not context.snapshot.has_foreign_slices(driver, context.node)


def nobody_prepares(context: PodContext) -> Iterator[Cause]:
    for driver in context.drivers:
        component = context.snapshot.component(driver, context.node, "driver")
        if not is_ours(context, driver):
            if _has_no_slices(context, driver):
                yield vendor_missing(context, driver, "it publishes no devices there")
        elif component.state == ComponentState.DOWN:
            detail = (
                f"The {driver} driver on {context.node} is {component.label}. The pod starts once it is back; see why:"
            )
            yield Cause(Code.DRIVER_MISSING, detail, component.kubectl("describe"), gist=(driver, component.label))
        elif component.state == ComponentState.MISSING and context.snapshot.knows("pods"):
            detail = f"No {driver} driver is on {context.node}. Install draplugin there, or see what keeps it away:"
            yield Cause(Code.DRIVER_MISSING, detail, draplugin("doctor", driver), gist=(driver,))


def nobody_unprepares(context: PodContext) -> Iterator[Cause]:
    for driver in context.drivers:
        components = [context.snapshot.component(driver, context.node, role) for role in ("driver", "shim")]
        if any(component.is_running for component in components):
            continue
        if is_ours(context, driver) and context.snapshot.knows("pods"):
            labels = [component.label for component in components]
            detail = (
                f"Nothing on {context.node} can unprepare its claim: the {driver} driver is {labels[0]} and "
                f"the shim is {labels[1]}. Bring either back, or answer the kubelet in their place:"
            )
            yield Cause(Code.DRIVER_MISSING, detail, rescue(context, driver), gist=(driver, *labels))
        elif _has_no_slices(context, driver) and context.snapshot.knows("pods"):
            detail = (
                f"The kubelet needs {driver} to unprepare its claim, and that driver seems gone from {context.node}: "
                "it publishes no devices there. Bring it back, or answer the kubelet in its place:"
            )
            yield Cause(Code.DRIVER_MISSING, detail, rescue(context, driver), gist=(driver,))


def vendor_missing(context: PodContext, driver: str, evidence: str) -> Cause:
    detail = (
        f"The driver {driver} is missing on {context.node}: {evidence}. Bring it back. "
        "If you delete the pod instead and it stays Terminating, free it with:"
    )
    return Cause(Code.DRIVER_MISSING, detail, rescue(context, driver), gist=("vendor", driver))


def rescue(context: PodContext, driver: str) -> str:
    command = f"draplugin rescue --driver-name {driver} --node {context.node}"
    # Our own pods have the image, and know the kubelet's directory.
    pods = context.snapshot.our_pods
    directory = setting_of([pod for pod in pods if pod["spec"].get("nodeName") == context.node], "KUBELET_DIR")
    if directory not in (None, DEFAULT_KUBELET_DIR):
        command += f" --kubelet-dir {shlex.quote(str(directory))}"
    return command if context.snapshot.components else f"{command} --image DRAPLUGIN_IMAGE"


def _has_no_slices(context: PodContext, driver: str) -> bool:
    """The kubelet wipes the slices of a driver that has left. Slices that belong to no single node are ignored."""
    snapshot = context.snapshot
    return snapshot.knows("resourceslices") and not (
        snapshot.slices_on(driver, context.node) or snapshot.slices_on(driver, None)
    )
