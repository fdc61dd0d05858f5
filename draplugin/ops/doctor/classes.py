"""Checks the DeviceClasses by which claims, and pods that ask for nvidia.com/gpu, get a release's devices."""

import re
from collections.abc import Iterator

from draplugin.cluster.slices import has_untainted_padding
from draplugin.cluster.types import DeviceClass
from draplugin.names import (
    DEFAULT_DRIVER_NAME,
    FAKE_ANNOTATION,
    NO_EXTENDED_RESOURCES,
    RESOURCE_NAME_ANNOTATION,
    NoExtendedResources,
)
from draplugin.ops.doctor.model import Check, Facts, fail, ok, unknown, warn
from draplugin.ops.text import some
from draplugin.ops.view.components import is_from_chart
from draplugin.ops.view.objects import annotations_of, drivers_of, expressions, has_allocatable, mig_class, name_of

_TYPE = re.compile(r"\btype\b")
_DOMAIN = re.compile(r"""device\.attributes\[\s*['"]([^'"]+)['"]\s*]\.type\s*==\s*['"](\w+)['"]""")


def device_classes(facts: Facts) -> Iterator[Check]:
    driver = facts.driver
    if not facts.is_installed:
        yield ok("not installed; the chart creates the DeviceClasses")
        return
    expected = _expected(facts)
    found = [trouble for name, kind in expected.items() if (trouble := _judge(facts, name, kind))]
    found += _open_to_padding(facts)
    there = [name for name in expected if name in facts.snapshot.device_class]
    yield from found or [ok(f"the driver {driver} is selected by {some(there)}")]


def _expected(facts: Facts) -> dict[str, str]:
    """By the name that the chart gives each class, the `type` of the devices that it selects."""
    driver = facts.driver
    expected = {driver: "gpu", mig_class(driver): "mig"}
    return expected | ({f"monitor.{driver}": "monitor"} if facts.needs("DYNAMIC_MIG") else {})


def _judge(facts: Facts, name: str, kind: str) -> Check | None:
    driver = facts.driver
    create = f"upgrade or sync release {facts.release} with deviceClass.create=true"
    if (device_class := facts.snapshot.device_class.get(name)) is None:
        return _missing(facts, name, kind, create)
    replace = f"delete DeviceClass {name}, then {create}"
    drivers = drivers_of(device_class)
    if drivers is None and not device_class["spec"].get("selectors"):
        return warn(f"DeviceClass {name} has no selector, so it selects any driver's devices", replace)
    if drivers is None:
        detail = f"DeviceClass {name} has no plain test of device.driver, so whether it selects {driver} is not known"
        return unknown(detail, f"kubectl get deviceclass {name} -o yaml")
    if driver not in drivers:
        selected = f"the driver {some(sorted(drivers))}" if drivers else "no driver"
        return fail(f"DeviceClass {name} selects {selected}, not {driver}", replace)
    if other := _other_type(device_class, driver, kind):
        detail = f"DeviceClass {name} selects the type {other}, not {kind} of {driver}"
        return fail(detail, replace)
    return None


def _open_to_padding(facts: Facts) -> Iterator[Check]:
    driver = facts.driver
    if not any(each["spec"]["driver"] == driver and has_untainted_padding(each) for each in facts.snapshot.slices):
        return
    for name, found in facts.snapshot.device_class.items():
        if driver in (drivers_of(found) or {driver}) and not any(map(_TYPE.search, expressions(found["spec"]))):
            detail = f"DeviceClass {name} does not test `type`, so it matches padding, and its pods stay Pending"
            fix = f"add the selector device.driver == '{driver}' && device.attributes['{driver}'].type == 'gpu'"
            yield warn(detail, fix)


def _missing(facts: Facts, name: str, kind: str, fix: str) -> Check | None:
    """With deviceClass.create=false the operator may have named classes otherwise, or left out those not in use."""
    driver = facts.driver
    if not any(map(is_from_chart, facts.our_classes)):
        devices = (device for node in facts.own_nodes for device in facts.snapshot.devices_on(driver, name_of(node)))
        if kind != "gpu" and not any(device.attribute("type") == kind for device in devices):
            return None
        if others := [name_of(found) for found in facts.our_classes if not _other_type(found, driver, kind)]:
            return warn(f"there is no DeviceClass {name}, so claims must name {some(others)}", fix)
    return fail(f"there is no DeviceClass {name}, so pods whose claims name it stay Pending", fix)


def _other_type(device_class: DeviceClass, driver: str, kind: str) -> str | None:
    """What it selects, if it plainly is not that type of that driver's devices."""
    types = _DOMAIN.findall(" ".join(expressions(device_class["spec"])))
    return f"{types[0][1]} of {types[0][0]}" if types and (driver, kind) not in types else None


def extended_resources(facts: Facts) -> Iterator[Check]:
    # The check of the gates has said so if it is off.
    if not (facts.is_installed and facts.server_gates.get("DRAExtendedResource", facts.server_minor >= 36)):
        return
    ours = facts.our_classes
    found = [*_lost_names(facts, ours), *_rivals(facts, ours)]
    if served := sorted(filter(None, map(_resource, ours))):
        found += [*_open_to_old_kubelets(facts, ours), *_old_kubelets(facts)]
    yield from found or [ok(f"pods can ask for {some(served)}" if served else _who_else(facts))]


def _who_else(facts: Facts) -> str:
    others = [name_of(each) for each in facts.snapshot.classes if _resource(each) == "nvidia.com/gpu"]
    whose = f"; nvidia.com/gpu is that of DeviceClass {some(others)}" if others else ""
    return f"it serves no extended resource{whose}"


def _resource(device_class: DeviceClass) -> str:
    return device_class["spec"].get("extendedResourceName", "")


def _lost_names(facts: Facts, ours: list[DeviceClass]) -> Iterator[Check]:
    def is_meant_to_have_one(device_class: DeviceClass) -> bool:
        usually = name_of(device_class) == DEFAULT_DRIVER_NAME and is_from_chart(device_class)
        return bool(annotations_of(device_class).get(RESOURCE_NAME_ANNOTATION, usually))

    if lost := [name_of(each) for each in ours if is_meant_to_have_one(each) and not _resource(each)]:
        lost.sort(key=lambda name: ".mig." in name)
        detail = (
            f"DeviceClass {some(lost)} has no extendedResourceName, so pods that ask for one stay Pending. "
            "The server drops the field while its gate is off, and an upgrade of Kubernetes does not bring it back"
        )
        how = "" if facts.server_minor >= 36 else ", with deviceClass.extendedResourceGate=true"
        yield warn(detail, f"upgrade or sync release {facts.release} again{how}")


def _rivals(facts: Facts, ours: list[DeviceClass]) -> Iterator[Check]:
    contested = [(each, rival) for each in ours if (rival := _rival_of(facts, each))]
    # The MIG profiles' classes only repeat what is wrong with the first.
    for device_class, rival in sorted(contested, key=lambda pair: _resource(pair[0]))[:1]:
        is_fake = FAKE_ANNOTATION in annotations_of(device_class)
        cost = "pods that ask for it may get fake GPUs" if is_fake else "only the newer counts"
        detail = f"both DeviceClass {name_of(device_class)} and {rival} serve {_resource(device_class)}, and {cost}"
        fix = "give one of them another deviceClass.extendedResourceName, or an empty one"
        yield (fail if is_fake else warn)(detail, fix)


def _rival_of(facts: Facts, device_class: DeviceClass) -> str | None:
    if not (resource := _resource(device_class)):
        return None
    for other in facts.snapshot.classes:
        if other is not device_class and _resource(other) == resource:
            return f"DeviceClass {name_of(other)}"
    # Real GPUs can share the name with a device plugin, since each node is served by one or the other.
    for node in facts.snapshot.nodes if FAKE_ANNOTATION in annotations_of(device_class) else ():
        if has_allocatable(node, resource):
            return f"a device plugin on {name_of(node)}"
    return None


def _open_to_old_kubelets(facts: Facts, ours: list[DeviceClass]) -> Iterator[Check]:
    names = [name_of(found) for found in ours if _resource(found) and NO_EXTENDED_RESOURCES not in str(found["spec"])]
    if names and any(_old_kubelets(facts)):
        detail = f"DeviceClass {some(names)} takes any kubelet, so a pod that asks for its resource may get no GPU"
        selector = f"!has(device.attributes['{facts.driver}'].{NO_EXTENDED_RESOURCES})"
        yield fail(detail, f"add the selector {selector}")


def _old_kubelets(facts: Facts) -> Iterator[Check]:
    reasons = facts.snapshot.without_extended_resources
    if nodes := [name for name in map(name_of, facts.own_nodes) if reasons.get(name) == NoExtendedResources.KUBELET]:
        detail = f"{some(nodes)}: the kubelet has DRAExtendedResource off, so only pods with a claim get its GPUs"
        yield warn(detail, "upgrade it to 1.36, or turn the gate on in its featureGates", tuple(nodes))
