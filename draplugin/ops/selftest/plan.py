"""Decides what a selftest claims on each node, and says why it leaves the rest alone. All of it is pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from draplugin.cluster.tolerations import blocking
from draplugin.cluster.types import Pod
from draplugin.health.model import Health
from draplugin.ops.text import naturally, some
from draplugin.ops.view.devices import Device
from draplugin.ops.view.objects import is_ready, mig_class
from draplugin.ops.view.snapshot import ClusterSnapshot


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
    driver_pod: Pod
    # To ask for in the pod's limits, in which case the claim goes unused.
    resource: str | None = None

    def row(self, result: Result, detail: str) -> Row:
        return Row(self.node, self.name, self.product, result, detail)


def plan(snapshot: ClusterSnapshot, driver: str, node: str, *, is_expected: bool = True) -> Iterator[Target | Row]:
    """A target for each free GPU or static MIG instance, and a row for each that cannot be tested.

    A node with no driver fails if it `is_expected` to have one.
    """
    component, devices = snapshot.component(driver, node, "driver"), snapshot.devices_on(driver, node)
    if component.pod is None and not is_expected:
        yield Row(node, None, None, Result.SKIPPED, f"it has no draplugin for {driver}")
    elif not is_ready(snapshot.node[node]):
        yield Row(node, None, None, Result.FAILED, "the node is not Ready")
    elif not (component.pod and component.is_running and snapshot.slices_on(driver, node)):
        detail = f"it offers no GPUs, and its driver is {component.label}: run 'doctor'"
        yield Row(node, None, None, Result.FAILED, detail)
    else:
        for unit in sorted(_units(devices), key=lambda device: naturally(device.name)):
            yield _target(snapshot, unit, devices, component.pod)
        if troubles := snapshot.troubles_on(driver, node):
            yield Row(node, None, None, Result.FAILED, "; ".join(troubles))


def _units(devices: list[Device]) -> list[Device]:
    """The admin's MIG instances, also those that a fault has taken out of the slice, and the GPUs that have none."""
    made = [each for each in devices if each.attribute("type") == "mig" and each.attribute("uuid")]
    instances = made + [each for each in devices if each.parent and not each.published]
    partitioned = {each.parent for each in instances}
    return instances + [each for each in devices if each.parent is None and each.name not in partitioned]


def _target(snapshot: ClusterSnapshot, unit: Device, devices: list[Device], driver_pod: Pod) -> Target | Row:
    # A GPU that is offered only as instances to be made is tested through whichever the scheduler picks.
    parts = [each for each in devices if each.parent == unit.name and each.attribute("type") != "monitor"]
    offered = unit if unit.published else next((each for each in parts if each.published), unit)
    node, product, is_mig = unit.node or unit.pool, offered.attribute("productName"), offered.parent is not None
    if offered.health == Health.UNHEALTHY:
        return Row(node, unit.name, product, Result.FAILED, _why_withheld(offered))
    if holders := [str(holder) for part in (unit, *parts) for holder in part.users]:
        return Row(node, unit.name, product, Result.SKIPPED, f"held by {some(holders)}")
    if not offered.published or blocking(offered.taints, []):
        return Row(node, unit.name, product, Result.SKIPPED, _why_withheld(offered))
    device_class = mig_class(unit.driver) if is_mig else unit.driver
    if snapshot.knows("deviceclasses") and device_class not in snapshot.device_class:
        detail = f"DeviceClass {device_class} does not exist: set deviceClass.create=true"
        return Row(node, unit.name, product, Result.FAILED, detail)
    attribute = "uuid" if offered is unit else "parentUUID"
    uuid = offered.attribute(attribute) or ""
    return Target(node, unit.name, product, device_class, attribute, uuid, is_mig, driver_pod)


def _why_withheld(device: Device) -> str:
    if device.cordon is not None:
        return f"cordoned ({device.cordon or 'no reason given'})"
    if device.reason:
        return device.reason if device.health == Health.HEALTHY else f"{device.health}: {device.reason}"
    return f"it has the taint {some(taint['key'] for taint in device.taints)}" if device.taints else "not offered"
