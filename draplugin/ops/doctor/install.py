"""Checks what runs on the GPU nodes: our pods, a competing plugin, or nothing although there are claims."""

from collections.abc import Iterator
from functools import partial

from draplugin.cluster.slices import is_labelled_ours
from draplugin.cluster.types import Node
from draplugin.driver.conflicts import find_conflict
from draplugin.ops.doctor.model import Check, Facts, Result, by_node, has_gpu_label
from draplugin.ops.doctor.nodes import why_no_gpus
from draplugin.ops.uninstall.helm import APP_LABEL
from draplugin.ops.view.components import ComponentState
from draplugin.ops.view.objects import is_ready, labels_of, name_of, status_of

_LABEL_NODES = "kubectl label node NODE nvidia.com/gpu.present=true"


def rivals(facts: Facts) -> Iterator[Check]:
    snapshot, ours, check = facts.snapshot, facts.plan.driver_name, partial(Check, "rivals", Result.FAIL)
    fix = "drain the node's GPU pods, then remove it from the node: draplugin offers no GPUs beside it"
    other_drivers = {
        device.node: device.driver
        for device in snapshot.devices.values()
        if device.driver != ours and (device.attribute("parentUUID") or device.attribute("uuid") or "")[:4] == "GPU-"
    }

    def judge(node: Node) -> Check | None:
        if plugin := find_conflict(ours, node, [], []):
            return check(plugin.partition(": ")[0], fix)
        if not all(map(is_labelled_ours, snapshot.slices_on(ours, name_of(node)))):
            return check(f"another DRA driver publishes devices under the name {ours}", fix)
        if other := other_drivers.get(name_of(node)):
            return check(f"the DRA driver {other} hands out NVIDIA GPUs", fix)
        return None

    found = list(by_node(snapshot.nodes, judge))
    device_class = snapshot.device_class.get(ours)
    if device_class and not facts.is_installed and not APP_LABEL.items() <= labels_of(device_class).items():
        detail = f"DeviceClass {ours} belongs to something else, so Helm will refuse to create it"
        found.append(Check("rivals", Result.WARN, detail, "delete it, or set deviceClass.create=false"))
    yield from found or [Check("rivals", Result.OK, "no device plugin or other DRA driver hands out NVIDIA GPUs")]


def our_pods(facts: Facts) -> Iterator[Check]:
    check = partial(Check, "install")
    if not facts.is_installed:
        if "shim" in facts.our_daemonsets:
            yield check(Result.WARN, "uninstalled, and the shim is still there", "draplugin uninstall")
        elif labelled := sum(map(has_gpu_label, facts.snapshot.nodes)):
            yield check(Result.OK, f"not installed; by default it would run on {labelled} of the nodes")
        else:
            detail = "not installed, and no node has a GPU label: it needs one, or a nodeSelector, or fakeGpus.count"
            yield check(Result.WARN, detail, _LABEL_NODES)
        return
    for role, daemonset in facts.our_daemonsets.items():
        status = status_of(daemonset)
        wanted, made = status.get("desiredNumberScheduled", 0), status.get("currentNumberScheduled", 0)
        if made < wanted:
            fix = f"kubectl describe -n {facts.namespace} daemonset/{name_of(daemonset)}"
            yield check(Result.FAIL, f"only {made} of {wanted} {role} pods have been created", fix)
        elif not wanted:
            yield check(Result.FAIL, f"no node matches the {role}'s nodeSelector and affinity", _LABEL_NODES)

    def judge(node: Node) -> Check | None:
        components = {role: facts.component(node, role) for role in sorted(facts.our_daemonsets)}
        if not any(component.pod for component in components.values()):
            return check(Result.WARN, "none of our pods is there", "compare its labels with the chart's nodeSelector")
        if not is_ready(node):
            return check(Result.WARN, "the node is down", "kubectl get nodes")
        for role, component in components.items():
            if component.state != ComponentState.READY:
                reason = why_no_gpus(facts, node) if role == "driver" else ""
                fix = f"kubectl describe pods -n {facts.namespace} -l app.kubernetes.io/component={role}"
                return check(Result.FAIL, f"the {role} is {component.label}{reason and ': '}{reason}", fix)
        return check(Result.OK, f"{' and '.join(components)} Ready, in namespace {facts.namespace}")

    yield from by_node(facts.gpu_nodes, judge)


def claims_without_shim(facts: Facts) -> Iterator[Check]:
    snapshot, ours, check = facts.snapshot, facts.plan.driver_name, partial(Check, "shim")
    in_use = {d.node or d.pool for d in snapshot.devices.values() if d.driver == ours and d.holders}

    def judge(node: Node) -> Check | None:
        if name_of(node) not in in_use or facts.component(node, "shim").is_running:
            return None
        if facts.component(node, "driver").is_running:
            detail = "has claims and no running shim, so its pods cannot be deleted while the driver is down"
            return check(Result.WARN, detail, "set shim.enabled=true, or mend the shim's pod")
        if not all(map(is_labelled_ours, snapshot.slices_on(ours, name_of(node)))):
            detail = "has claims of another vendor's driver and no shim, so its pods stick if that is removed first"
            return check(Result.WARN, detail, "drain its GPU pods before you remove that driver")
        detail = "has claims, and neither a shim nor a driver to unprepare them, so its pods cannot be deleted"
        return check(Result.FAIL, detail, f"draplugin rescue --driver-name {ours}")

    fine = "every node that has claims has a running shim" if in_use else f"no node has a claim of {ours}"
    yield from list(by_node(snapshot.nodes, judge)) or [check(Result.OK, fine)]
