"""Checks for what would keep Argo CD from calling the install Synced and Healthy."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from draplugin.cluster.types import ApiObject, DeviceClass
from draplugin.ops.doctor.classes import drivers_of
from draplugin.ops.doctor.model import Check, Facts, Result
from draplugin.ops.text import some
from draplugin.ops.view.objects import labels_of, name_of

_IGNORE_HEALTH = "argocd.argoproj.io/ignore-healthcheck"
_GATE = "DRAExtendedResource"


def argo_cd(facts: Facts) -> Iterator[Check]:
    check, driver = partial(Check, "argo-cd"), facts.our_daemonsets.get("driver")
    if driver is None or not _is_tracked(driver):
        yield check(Result.OK, "no install has Argo CD's tracking annotation or label")
        return
    ours = (each for each in facts.snapshot.classes if facts.plan.driver_name in (drivers_of(each) or ()))
    found, classes = [], list(filter(_is_tracked, ours))
    if dropped := [name_of(each) for each in classes if _lost_its_resource_name(each)]:
        detail = f"the server drops extendedResourceName from DeviceClass {some(dropped)}, so it stays OutOfSync"
        fix = f"turn the gate {_GATE} on, or set deviceClass.extendedResourceName to an empty string"
        found.append(check(Result.WARN, detail, fix))
    if _annotations(driver).get(_IGNORE_HEALTH) != "true":
        detail = "a node that offers no GPUs has a driver that is not Ready, which keeps the Application Progressing"
        found.append(check(Result.WARN, detail, f"upgrade the chart, which sets {_IGNORE_HEALTH} on the driver"))
    yield from found or [check(Result.OK, "nothing that is checked for keeps the Application OutOfSync or Progressing")]


def _annotations(found: ApiObject) -> dict[str, str]:
    return found["metadata"].get("annotations") or {}


def _is_tracked(found: ApiObject) -> bool:
    return "argocd.argoproj.io/tracking-id" in _annotations(found) or "argocd.argoproj.io/instance" in labels_of(found)


def _lost_its_resource_name(device_class: DeviceClass) -> bool:
    """Argo CD applies as kubectl does, so what it sent is in an annotation."""
    with suppress(ValueError, LookupError, TypeError):
        sent = json.loads(_annotations(device_class)["kubectl.kubernetes.io/last-applied-configuration"])
        return bool(sent["spec"]["extendedResourceName"]) and not device_class["spec"].get("extendedResourceName")
    return False
