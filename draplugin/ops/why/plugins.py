"""Whether a driver's plugin is on a node, as far as the API shows. Only the kubelet knows for sure."""

import shlex
from collections.abc import Iterator

from draplugin.cluster.slices import is_labelled_ours
from draplugin.ops.kept import setting_of
from draplugin.ops.parts import PartState
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.case import Case, draplugin

_DEFAULT_KUBELET_DIR = "/var/lib/kubelet"


def is_ours(case: Case, driver: str) -> bool:
    """A plugin of another vendor under the same name wins, and its slices show that it has."""
    return driver in case.survey.our_drivers and all(map(is_labelled_ours, case.survey.slices_on(driver, case.node)))


def nobody_prepares(case: Case) -> Iterator[Cause]:
    for driver in case.drivers:
        part = case.survey.part(driver, case.node, "driver")
        if not is_ours(case, driver):
            if _has_no_slices(case, driver):
                yield vendor_missing(case, driver, "it publishes no devices there")
        elif part.state == PartState.DOWN:
            detail = f"The {driver} driver on {case.node} is {part.label}. The pod starts once it is back; see why:"
            yield Cause(Code.DRIVER_MISSING, detail, part.kubectl("describe"))
        elif part.state == PartState.MISSING and case.survey.knows("pods"):
            detail = f"No {driver} driver is on {case.node}. Install draplugin there, or see what keeps it away:"
            yield Cause(Code.DRIVER_MISSING, detail, draplugin("doctor", driver))


def nobody_releases(case: Case) -> Iterator[Cause]:
    for driver in case.drivers:
        parts = [case.survey.part(driver, case.node, component) for component in ("driver", "shim")]
        if any(part.is_running for part in parts):
            continue
        if is_ours(case, driver) and case.survey.knows("pods"):
            detail = (
                f"Nothing on {case.node} can release its claim: the {driver} driver is {parts[0].label} and the "
                f"shim is {parts[1].label}. Bring either back, or answer the kubelet in their place:"
            )
            yield Cause(Code.DRIVER_MISSING, detail, rescue(case, driver))
        elif _has_no_slices(case, driver) and case.survey.knows("pods"):
            detail = (
                f"The kubelet needs {driver} to release its claim, and that driver seems gone from {case.node}: "
                "it publishes no devices there. Bring it back, or answer the kubelet in its place:"
            )
            yield Cause(Code.DRIVER_MISSING, detail, rescue(case, driver))


def vendor_missing(case: Case, driver: str, evidence: str) -> Cause:
    detail = (
        f"The driver {driver} is missing on {case.node}: {evidence}. Bring it back. "
        "If you delete the pod instead and it stays Terminating, free it with:"
    )
    return Cause(Code.DRIVER_MISSING, detail, rescue(case, driver))


def rescue(case: Case, driver: str) -> str:
    command = f"draplugin rescue --driver-name {driver} --node {case.node}"
    # Our own pods have the image, and know the kubelet's directory.
    pods = case.survey.our_pods
    directory = setting_of([pod for pod in pods if pod["spec"].get("nodeName") == case.node], "KUBELET_DIR")
    if directory not in (None, _DEFAULT_KUBELET_DIR):
        command += f" --kubelet-dir {shlex.quote(str(directory))}"
    return command if case.survey.parts else f"{command} --image DRAPLUGIN_IMAGE"


def _has_no_slices(case: Case, driver: str) -> bool:
    """The kubelet wipes the slices of a driver that has left. Those of no one node say nothing about this one."""
    survey = case.survey
    return survey.knows("resourceslices") and not (
        survey.slices_on(driver, case.node) or survey.slices_on(driver, None)
    )
