"""Decides what a selftest claims on each node, and says why it leaves the rest alone. All of it is pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from draplugin.cluster.api import Object
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.devices import Device
from draplugin.ops.objects import blocking, is_ready, some
from draplugin.ops.status import naturally
from draplugin.ops.survey import Survey


class Result(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Row:
    node: str
    # None for what concerns the node as a whole.
    gpu: str | None
    product: str | None
    result: Result
    detail: str


@dataclass(frozen=True)
class Target:
    node: str
    name: str
    product: str | None
    device_class: str
    # The attribute, and its value, by which a claim selects it.
    attribute: str
    uuid: str
    is_mig: bool
    # The node's driver, whose image the test runs in.
    driver_pod: Object

    def row(self, result: Result, detail: str) -> Row:
        return Row(self.node, self.name, self.product, result, detail)


def plan(survey: Survey, driver: str, node: str, *, is_expected: bool = True) -> Iterator[Target | Row]:
    """A target for each free GPU or static MIG instance, and a row for each that cannot be tested.

    A node with no driver fails if it `is_expected` to have one.
    """
    part, devices = survey.part(driver, node, "driver"), survey.devices_on(driver, node)
    if part.pod is None and not is_expected:
        yield Row(node, None, None, Result.SKIPPED, f"it has no draplugin for {driver}")
    elif not is_ready(survey.node[node]):
        yield Row(node, None, None, Result.FAILED, "the node is not Ready")
    elif not (part.pod and part.is_running and survey.slices_on(driver, node)):
        yield Row(node, None, None, Result.FAILED, f"it offers no GPUs, and its driver is {part.label}: run 'doctor'")
    else:
        for unit in sorted(_units(devices), key=lambda device: naturally(device.name)):
            yield _target(survey, unit, devices, part.pod)
        if troubles := survey.troubles_on(driver, node):
            yield Row(node, None, None, Result.FAILED, "; ".join(troubles))


def _units(devices: list[Device]) -> list[Device]:
    """The admin's MIG instances, also those that a fault has taken out of the slice, and the GPUs that have none."""
    made = [each for each in devices if each.attribute("type") == "mig" and each.attribute("uuid")]
    instances = made + [each for each in devices if each.parent and not each.published]
    partitioned = {each.parent for each in instances}
    return instances + [each for each in devices if each.parent is None and each.name not in partitioned]


def _target(survey: Survey, unit: Device, devices: list[Device], driver_pod: Object) -> Target | Row:
    # A GPU that is offered only as instances to be made is tested through whichever the scheduler picks.
    parts = [each for each in devices if each.parent == unit.name and each.attribute("type") != "monitor"]
    offered = unit if unit.published else next((each for each in parts if each.published), unit)
    node, product, is_mig = unit.node or unit.pool, offered.attribute("productName"), offered.parent is not None
    if offered.health == "Unhealthy":
        return Row(node, unit.name, product, Result.FAILED, _why_withheld(offered))
    if holders := [str(holder) for each in (unit, *parts) for holder in each.holders if not holder.is_admin]:
        return Row(node, unit.name, product, Result.SKIPPED, f"held by {some(holders)}")
    if not offered.published or blocking(offered.taints, []):
        return Row(node, unit.name, product, Result.SKIPPED, _why_withheld(offered))
    device_class = _mig_class(unit.driver) if is_mig else unit.driver
    if survey.knows("deviceclasses") and device_class not in survey.device_class:
        detail = f"DeviceClass {device_class} does not exist: set deviceClass.create=true"
        return Row(node, unit.name, product, Result.FAILED, detail)
    attribute = "uuid" if offered is unit else "parentUUID"
    uuid = offered.attribute(attribute) or ""
    return Target(node, unit.name, product, device_class, attribute, uuid, is_mig, driver_pod)


def _why_withheld(device: Device) -> str:
    if device.cordon is not None:
        return f"cordoned ({device.cordon or 'no reason given'})"
    if device.reason:
        return device.reason if device.health == "Healthy" else f"{device.health}: {device.reason}"
    return f"it has the taint {some(taint['key'] for taint in device.taints)}" if device.taints else "not offered"


def _mig_class(driver: str) -> str:
    """As the chart names it."""
    return "mig.nvidia.com" if driver == DEFAULT_DRIVER_NAME else f"mig.{driver}"
