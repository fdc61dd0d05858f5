"""Checks what runs on the GPU nodes: our pods, a competing plugin, or nothing although there are claims."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from draplugin.cluster.brake import BrakeState
from draplugin.cluster.types import Node
from draplugin.driver.rivals import is_named_for_gpus
from draplugin.ops.doctor.model import Check, Facts, by_node, fail, has_gpu_label, ok, warn
from draplugin.ops.doctor.releases import how_to_select, selects
from draplugin.ops.text import some
from draplugin.ops.view.components import COMPONENT_LABEL, INSTANCE_LABEL, ComponentState, is_from_chart
from draplugin.ops.view.devices import Device
from draplugin.ops.view.objects import has_allocatable, is_ready, name_of, status_of

_LABEL_NODES = "kubectl label node NODE nvidia.com/gpu.present=true"


def rivals(facts: Facts) -> Iterator[Check]:
    ours = facts.driver
    remove = "'draplugin switch' takes it off the node; until then, draplugin offers no GPU that it does"
    others = _other_drivers_gpus(facts)

    def judge(node: Node) -> Check | None:
        for device in facts.snapshot.devices_on(ours, name_of(node)):
            if device.plugin_pods and (claims := list(map(str, device.users))):
                detail = f"{some(claims)} has {device.name}, and a device plugin gave it to {some(device.plugin_pods)}"
                return fail(detail, "delete one of these pods; only 'draplugin switch --back' is a safe way back")
        rival = _rival_on(facts, node, others.get(name_of(node), {}))
        if rival and facts.is_installed and not facts.is_own(node):
            return warn(f"{rival}, so the release must stay off this node", f"to move it over, {remove}")
        if rival:
            return fail(rival, remove)
        drivers = [release for release in facts.namesakes_on(node) if "driver" in release.daemonsets]
        if facts.is_installed and len(drivers) > 1:
            detail = f"releases {some(map(str, drivers))} all serve {ours} here, and only one's values take effect"
            return warn(detail, "give each release a nodeSelector of its own, or use nodeGroups")
        return None

    found = list(by_node((node for node in facts.snapshot.nodes if not facts.is_another_releases(node)), judge))
    if (device_class := facts.snapshot.device_class.get(ours)) and not facts.is_installed:
        if not is_from_chart(device_class):
            detail = f"DeviceClass {ours} belongs to something else, so Helm will refuse to create it"
            found.append(warn(detail, "delete it, or set deviceClass.create=false"))
        elif any(other.driver_name == ours and "driver" in other.daemonsets for other in facts.releases):
            detail = f"DeviceClass {ours} belongs to another release, so Helm will refuse to create it"
            found.append(warn(detail, "set deviceClass.create=false, or another driverName"))
    yield from found or [ok("no device plugin or other DRA driver hands out NVIDIA GPUs")]


def _other_drivers_gpus(facts: Facts) -> dict[str | None, dict[str, set[str]]]:
    """By node and driver, the UUIDs of NVIDIA's GPUs."""
    found: dict[str | None, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for device in facts.snapshot.devices.values():
        if device.driver != facts.driver and (uuid := _gpu_uuid(device)).startswith("GPU-"):
            found[device.node][device.driver].add(uuid)
    return found


def _gpu_uuid(device: Device) -> str:
    return device.attribute("parentUUID") or device.attribute("uuid") or ""


def _rival_on(facts: Facts, node: Node, others: Mapping[str, set[str]]) -> str | None:
    snapshot, ours = facts.snapshot, facts.driver
    # A driver that still publishes has seen by the plugin's IDs which GPUs it has to leave out.
    has_divided = snapshot.node_note(ours, name_of(node))
    for resource in () if has_divided else status_of(node).get("allocatable") or {}:
        if is_named_for_gpus(resource) and has_allocatable(node, resource):
            return f"a device plugin hands out this node's GPUs as {resource}"
    if snapshot.has_foreign_slices(ours, name_of(node)):
        return f"another DRA driver publishes devices under the name {ours}"
    # Two drivers can divide a node's GPUs between them, with excludeGpus.
    offered = set(filter(None, map(_gpu_uuid, snapshot.devices_on(ours, name_of(node)))))
    rival = next((driver for driver, uuids in others.items() if not offered or offered & uuids), None)
    return rival and f"the DRA driver {rival} hands out NVIDIA GPUs"


def our_pods(facts: Facts) -> Iterator[Check]:
    if not (facts.release and facts.is_installed):
        if "shim" in facts.our_daemonsets:
            fix = f"draplugin uninstall -n {facts.namespace}"
            yield warn("uninstalled, and the shim is still there", fix)
        elif elsewhere := [other for other in facts.releases if other.driver_name == facts.driver]:
            detail = f"not installed here, but as release {some(map(str, elsewhere))}"
            yield warn(detail, "to check that, leave out -n and --release")
        elif labelled := sum(map(has_gpu_label, facts.snapshot.nodes)):
            yield ok(f"not installed; by default it would run on {labelled} of the nodes")
        else:
            detail = "not installed, and no node has a GPU label: it needs one, or a nodeSelector, or fakeGpus.count"
            yield warn(detail, _LABEL_NODES)
        return
    name = facts.release.name
    homeless: dict[str, list[str]] = defaultdict(list)
    for role, daemonset in facts.our_daemonsets.items():
        status = status_of(daemonset)
        wanted, made = status.get("desiredNumberScheduled", 0), status.get("currentNumberScheduled", 0)
        if made < wanted:
            fix = f"kubectl describe -n {facts.namespace} daemonset/{name_of(daemonset)}"
            yield fail(f"only {made} of {wanted} {role} pods have been created", fix)
        elif not wanted:
            homeless[how_to_select(daemonset)].append(f"the {role}'s")
    for fix, roles in homeless.items():
        yield fail(f"no node matches {' or '.join(roles)} nodeSelector and affinity", fix)

    def judge(node: Node) -> Check | None:
        components = {role: facts.component(node, role) for role in sorted(facts.our_daemonsets)}
        if not any(component.pod for component in components.values()):
            driver = facts.our_daemonsets["driver"]
            describe = f"kubectl describe -n {facts.namespace} daemonset/{name_of(driver)}"
            fix = describe if selects(driver, node) else how_to_select(driver, node)
            return warn("none of our pods is there", fix)
        if not is_ready(node):
            return warn("the node is down", "kubectl get nodes")
        for role, component in components.items():
            if not component.pod and not selects(daemonset := facts.our_daemonsets[role], node):
                return fail(f"the {role} does not select this node", how_to_select(daemonset, node))
            if component.state != ComponentState.READY:
                reason = facts.why_no_gpus(node).detail if role == "driver" else ""
                fix = f"kubectl describe pods -n {facts.namespace} -l {INSTANCE_LABEL}={name},{COMPONENT_LABEL}={role}"
                return fail(f"the {role} is {component.label}{reason and ': '}{reason}", fix)
            if new := facts.failing_replacement(node, role):
                detail = f"the old {role} still works, and the one with the new values is {new.label}"
                return fail(detail, f"helm rollback -n {facts.namespace} {name}, or correct the values")
        if name_of(node) in facts.nodes_whose_rollout_waits:
            fix = f"kubectl describe pods -n {facts.namespace} -l {INSTANCE_LABEL}={name},{COMPONENT_LABEL}=retirer"
            return fail("the rollout waits for the retirer to let an old pod go", fix)
        return ok(f"{' and '.join(components)} Ready, in namespace {facts.namespace}")

    yield from by_node(facts.gpu_nodes, judge)


def claims_without_shim(facts: Facts) -> Iterator[Check]:
    snapshot, ours = facts.snapshot, facts.driver
    in_use = {d.node or d.pool for d in snapshot.devices.values() if d.driver == ours and d.holders}
    for node in filter(facts.is_another_releases, snapshot.nodes):
        if facts.namesakes_on(node):
            in_use.discard(name_of(node))

    def judge(node: Node) -> Check | None:
        # Any release's pod can unprepare the claims of its driver name.
        if name_of(node) not in in_use or snapshot.component(ours, name_of(node), "shim").is_running:
            return None
        if snapshot.component(ours, name_of(node), "driver").is_running:
            detail = "has claims and no running shim, so its pods cannot be deleted while the driver is down"
            return warn(detail, "set shim.enabled=true, or mend the shim's pod")
        if snapshot.has_foreign_slices(ours, name_of(node)):
            detail = "has claims of another vendor's driver and no shim, so its pods stick if that is removed first"
            return warn(detail, "drain its GPU pods before you remove that driver")
        detail = "has claims, and neither a shim nor a driver to unprepare them, so its pods cannot be deleted"
        return fail(detail, f"draplugin rescue --driver-name {ours}")

    fine = "every node that has claims has a running shim" if in_use else f"no node has a claim of {ours}"
    yield from list(by_node(snapshot.nodes, judge)) or [ok(fine)]


def brake(facts: Facts) -> Iterator[Check]:
    """It stays engaged after its cause has gone, and no alert tells that until the next GPU fails."""
    for config_map in facts.brakes:
        metadata = config_map["metadata"]
        if facts.release and metadata["labels"].get(INSTANCE_LABEL) == facts.release.name:
            if why := BrakeState.of(config_map).engaged:
                release = f"draplugin brake release -n {facts.namespace} --name {metadata['name']}"
                yield warn(f"engaged, so no failed GPU is healed: {why}. Mend the cause, then release it", release)
            else:
                yield ok("not engaged")
