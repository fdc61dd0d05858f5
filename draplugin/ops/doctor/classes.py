"""Checks that the DeviceClasses by which claims ask for a release's devices are there, and select its driver."""

import re
from collections.abc import Iterator
from functools import partial

from draplugin.cluster.slices import has_untainted_padding
from draplugin.cluster.types import DeviceClass
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.doctor.model import Check, Facts, Result
from draplugin.ops.text import some
from draplugin.ops.uninstall.helm import APP_LABEL
from draplugin.ops.view.objects import labels_of, name_of

_TEXT = r"""(?:'[^']*'|"[^"]*")"""
_DRIVER_TEST = re.compile(rf"device\.driver\s*(?:==\s*({_TEXT})|in\s*(\[[^]]*]))|({_TEXT})\s*==\s*device\.driver")
_TYPE = re.compile(r"\btype\b")
_DOMAIN = re.compile(r"""device\.attributes\[\s*['"]([^'"]+)['"]\s*]\.type\s*==\s*['"](\w+)['"]""")


def device_classes(facts: Facts) -> Iterator[Check]:
    check, driver = partial(Check, "device-class"), facts.plan.driver_name
    if not facts.is_installed:
        yield check(Result.OK, "not installed; the chart creates the DeviceClasses")
        return
    expected = _expected(facts)
    found = [trouble for name, kind in expected.items() if (trouble := _judge(facts, name, kind))]
    found += _open_to_padding(facts)
    there = [name for name in expected if name in facts.snapshot.device_class]
    yield from found or [check(Result.OK, f"the driver {driver} is selected by {some(there)}")]


def drivers_of(device_class: DeviceClass) -> set[str] | None:
    """The drivers to which its selectors confine it. None if they have no plain test of `device.driver`."""
    confined = None
    for expression in _expressions(device_class):
        if tests := _DRIVER_TEST.findall(expression):
            named = {text[1:-1] for test in tests for text in re.findall(_TEXT, "".join(test))}
            confined = named if confined is None else confined & named
    return confined


def _expressions(device_class: DeviceClass) -> list[str]:
    return [(each.get("cel") or {}).get("expression", "") for each in device_class["spec"].get("selectors") or []]


def _expected(facts: Facts) -> dict[str, str]:
    """By the name that the chart gives each class, the `type` of the devices that it selects."""
    driver = facts.plan.driver_name
    expected = {driver: "gpu", "mig.nvidia.com" if driver == DEFAULT_DRIVER_NAME else f"mig.{driver}": "mig"}
    return expected | ({f"monitor.{driver}": "monitor"} if facts.needs("DYNAMIC_MIG") else {})


def _judge(facts: Facts, name: str, kind: str) -> Check | None:
    check, driver = partial(Check, "device-class"), facts.plan.driver_name
    create = f"upgrade or sync release {facts.release} with deviceClass.create=true"
    if (device_class := facts.snapshot.device_class.get(name)) is None:
        return _missing(facts, name, kind, create)
    replace = f"delete DeviceClass {name}, then {create}"
    drivers, expressions = drivers_of(device_class), _expressions(device_class)
    if drivers is None and not expressions:
        return check(Result.WARN, f"DeviceClass {name} has no selector, so it selects any driver's devices", replace)
    if drivers is None:
        detail = f"DeviceClass {name} has no plain test of device.driver, so whether it selects {driver} is not known"
        return check(Result.UNKNOWN, detail, f"kubectl get deviceclass {name} -o yaml")
    if driver not in drivers:
        selected = f"the driver {some(sorted(drivers))}" if drivers else "no driver"
        return check(Result.FAIL, f"DeviceClass {name} selects {selected}, not {driver}", replace)
    if (types := _DOMAIN.findall(" ".join(expressions))) and (driver, kind) not in types:
        detail = f"DeviceClass {name} selects the type {types[0][1]} of {types[0][0]}, not {kind} of {driver}"
        return check(Result.FAIL, detail, replace)
    return None


def _open_to_padding(facts: Facts) -> Iterator[Check]:
    driver = facts.plan.driver_name
    if not any(each["spec"]["driver"] == driver and has_untainted_padding(each) for each in facts.snapshot.slices):
        return
    for each in facts.snapshot.classes:
        if driver in (drivers_of(each) or {driver}) and not any(map(_TYPE.search, _expressions(each))):
            detail = (
                f"DeviceClass {name_of(each)} does not test `type`, so it matches padding, and its pods stay Pending"
            )
            fix = f"add the selector device.driver == '{driver}' && device.attributes['{driver}'].type == 'gpu'"
            yield Check("device-class", Result.WARN, detail, fix)


def _missing(facts: Facts, name: str, kind: str, fix: str) -> Check | None:
    """With deviceClass.create=false the operator may have named classes otherwise, or left out those not in use."""
    check, driver = partial(Check, "device-class"), facts.plan.driver_name
    selecting = [each for each in facts.snapshot.classes if driver in (drivers_of(each) or ())]
    if not any(APP_LABEL.items() <= labels_of(each).items() for each in selecting):
        devices = (device for node in facts.own_nodes for device in facts.snapshot.devices_on(driver, name_of(node)))
        if kind != "gpu" and not any(device.attribute("type") == kind for device in devices):
            return None
        if others := [name_of(each) for each in selecting if _may_select(each, driver, kind)]:
            return check(Result.WARN, f"there is no DeviceClass {name}, so claims must name {some(others)}", fix)
    return check(Result.FAIL, f"there is no DeviceClass {name}, so pods whose claims name it stay Pending", fix)


def _may_select(device_class: DeviceClass, driver: str, kind: str) -> bool:
    types = _DOMAIN.findall(" ".join(_expressions(device_class)))
    return not types or (driver, kind) in types
