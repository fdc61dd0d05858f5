"""Checks that pods which ask for an extended resource, such as nvidia.com/gpu, can have the release's GPUs."""

from collections.abc import Iterator
from functools import partial

from draplugin.cluster.types import DeviceClass
from draplugin.names import DEFAULT_DRIVER_NAME, FAKE_ANNOTATION, RESOURCE_NAME_ANNOTATION, NoExtendedResources
from draplugin.ops.doctor.classes import drivers_of
from draplugin.ops.doctor.model import Check, Facts, Result
from draplugin.ops.text import some
from draplugin.ops.uninstall.helm import APP_LABEL
from draplugin.ops.view.kubelets import nodes_without_extended_resources
from draplugin.ops.view.objects import labels_of, name_of, status_of

_check = partial(Check, "extended-resource")


def extended_resources(facts: Facts) -> Iterator[Check]:
    # The check of the gates has said so if it is off.
    if not (facts.is_installed and facts.server_gates.get("DRAExtendedResource", facts.server_minor >= 36)):
        return
    ours = [each for each in facts.snapshot.classes if facts.plan.driver_name in (drivers_of(each) or ())]
    found = [*_lost_names(facts, ours), *_rivals(facts, ours)]
    if served := sorted(filter(None, map(_resource, ours))):
        found += [*_open_to_old_kubelets(facts, ours), *_old_kubelets(facts)]
    yield from found or [_check(Result.OK, f"pods can ask for {some(served)}" if served else _who_else(facts))]


def _who_else(facts: Facts) -> str:
    others = [name_of(each) for each in facts.snapshot.classes if _resource(each) == "nvidia.com/gpu"]
    return "it serves no extended resource" + (
        f"; nvidia.com/gpu is that of DeviceClass {some(others)}" if others else ""
    )


def _resource(device_class: DeviceClass) -> str:
    return device_class["spec"].get("extendedResourceName", "")


def _annotations(device_class: DeviceClass) -> dict[str, str]:
    return device_class["metadata"].get("annotations") or {}


def _lost_names(facts: Facts, ours: list[DeviceClass]) -> Iterator[Check]:
    def is_meant_to_have_one(device_class: DeviceClass) -> bool:
        usually = name_of(device_class) == DEFAULT_DRIVER_NAME and APP_LABEL.items() <= labels_of(device_class).items()
        return bool(_annotations(device_class).get(RESOURCE_NAME_ANNOTATION, usually))

    if lost := [name_of(each) for each in ours if is_meant_to_have_one(each) and not _resource(each)]:
        lost.sort(key=lambda name: ".mig." in name)
        detail = (
            f"DeviceClass {some(lost)} has no extendedResourceName, so pods that ask for one stay Pending. "
            "The server drops the field while its gate is off, and an upgrade of Kubernetes does not bring it back"
        )
        how = "" if facts.server_minor >= 36 else ", with deviceClass.extendedResourceGate=true"
        yield _check(Result.WARN, detail, f"upgrade or sync release {facts.release} again{how}")


def _rivals(facts: Facts, ours: list[DeviceClass]) -> Iterator[Check]:
    contested = [(each, rival) for each in ours if (rival := _rival_of(facts, each))]
    # The MIG profiles' classes only repeat what is wrong with the first.
    for device_class, rival in sorted(contested, key=lambda pair: _resource(pair[0]))[:1]:
        is_fake = FAKE_ANNOTATION in _annotations(device_class)
        cost = "pods that ask for it may get fake GPUs" if is_fake else "only the newer counts"
        detail = f"both DeviceClass {name_of(device_class)} and {rival} serve {_resource(device_class)}, and {cost}"
        fix = "give one of them another deviceClass.extendedResourceName, or an empty one"
        yield _check(Result.FAIL if is_fake else Result.WARN, detail, fix)


def _rival_of(facts: Facts, device_class: DeviceClass) -> str | None:
    if not (resource := _resource(device_class)):
        return None
    for other in facts.snapshot.classes:
        if other is not device_class and _resource(other) == resource:
            return f"DeviceClass {name_of(other)}"
    # Real GPUs can share the name with a device plugin, since each node is served by one or the other.
    for node in facts.snapshot.nodes if FAKE_ANNOTATION in _annotations(device_class) else ():
        if (status_of(node).get("allocatable") or {}).get(resource, "0") != "0":
            return f"a device plugin on {name_of(node)}"
    return None


def _open_to_old_kubelets(facts: Facts, ours: list[DeviceClass]) -> Iterator[Check]:
    names = [name_of(each) for each in ours if _resource(each) and "noExtendedResources" not in str(each["spec"])]
    if names and any(_old_kubelets(facts)):
        detail = f"DeviceClass {some(names)} takes any kubelet, so a pod that asks for its resource may get no GPU"
        selector = f"!has(device.attributes['{facts.plan.driver_name}'].noExtendedResources)"
        yield _check(Result.FAIL, detail, f"add the selector {selector}")


def _old_kubelets(facts: Facts) -> Iterator[Check]:
    reasons = nodes_without_extended_resources(facts.snapshot)
    if nodes := [name for name in map(name_of, facts.own_nodes) if reasons.get(name) == NoExtendedResources.KUBELET]:
        detail = f"{some(nodes)}: the kubelet has DRAExtendedResource off, so only pods with a claim get its GPUs"
        yield _check(Result.WARN, detail, "upgrade it to 1.36, or turn the gate on in its featureGates", tuple(nodes))
