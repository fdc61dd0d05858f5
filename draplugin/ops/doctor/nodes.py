"""Checks what the nodes must have: a kubelet with no known hang, CDI, and the two directories in the chart's values.

No API shows a node's files. Before an install we can only go by signs such as labels. After it, our pods have tried.
"""

import posixpath
from collections.abc import Iterator
from functools import partial

from draplugin.cluster.features import version
from draplugin.cluster.types import CoreEvent, Node
from draplugin.ops.doctor.model import Check, Facts, Result, by_node
from draplugin.ops.uninstall.helm import APP_LABEL, setting_of
from draplugin.ops.view import kubelets
from draplugin.ops.view.components import ComponentState
from draplugin.ops.view.objects import full_name, labels_of, name_of, status_of
from draplugin.paths import DEFAULT_KUBELET_DIR
from draplugin.reasons import NOT_OFFERING, Message, Reason, parse


def kubelet_versions(facts: Facts) -> Iterator[Check]:
    def judge(node: Node) -> Check:
        check, kubelet = partial(Check, "kubelet-version"), kubelets.kubelet_version(node)
        upgrade = "upgrade to 1.34.2 or later"
        if not version(kubelet):
            return check(Result.UNKNOWN, "the node reports no version", "on the node: kubelet --version")
        if kubelets.is_too_old(node):
            return check(Result.FAIL, f"{kubelet} is older than 1.32, and cannot talk to draplugin", upgrade)
        if kubelets.deadlocks_when_idle(node):
            detail = f"{kubelet} can deadlock after 30 idle minutes, leaving pods Terminating (kubernetes#133920)"
            return check(Result.FAIL, detail, upgrade)
        if kubelets.hangs_on_unprepared_pods(node):
            detail = f"on {kubelet}, a pod that arrives after the last plugin has left cannot be deleted"
            return check(Result.WARN, detail, f"{upgrade}; until then, 'draplugin rescue' frees such a pod")
        return check(Result.OK, f"{kubelet} has none of the hangs that are checked for")

    return by_node(facts.gpu_nodes, judge)


def cdi_support(facts: Facts) -> Iterator[Check]:
    def judge(node: Node) -> Check:
        check, runtime = partial(Check, "cdi"), kubelets.node_info(node, "containerRuntimeVersion")
        kind, number = runtime.partition(":")[0], version(runtime)
        on_by_default = {"containerd": (2,), "cri-o": (1, 27)}.get(kind)
        if on_by_default and number >= on_by_default:
            return check(Result.OK, f"{runtime} has CDI on by default")
        if kind == "containerd" and number >= (1, 7):
            detail = f"{runtime} needs enable_cdi = true, which no API shows; without it, pods start with no GPU"
            return check(Result.UNKNOWN, detail, "on the node: containerd config dump | grep enable_cdi")
        if kind == "containerd" and number:
            return check(Result.FAIL, f"{runtime} has no CDI", "upgrade to containerd 2, or 1.7 with enable_cdi = true")
        detail = f"whether {runtime or 'its runtime'} has CDI is not known"
        return check(Result.UNKNOWN, detail, "after installing, run examples/one-gpu.yaml and read its log")

    return by_node(facts.gpu_nodes, judge)


def kubelet_dir(facts: Facts) -> Iterator[Check]:
    installed = facts.setting("KUBELET_DIR")
    wanted = facts.plan.kubelet_dir or installed or DEFAULT_KUBELET_DIR
    check, others = partial(Check, "kubelet-dir"), _registries_of_others(facts)
    look = f"on the node, look for --root-dir in 'pgrep -a kubelet'; with none, it is {DEFAULT_KUBELET_DIR}"

    def judge(node: Node) -> Check:
        components = [facts.component(node, role) for role in ("driver", "shim")]
        # In a rollout that is the old pod, which may have another value than the DaemonSet.
        if ready := [each.pod for each in components if each.pod and each.state == ComponentState.READY]:
            if (working := setting_of(ready, "KUBELET_DIR") or installed) in (None, wanted):
                return check(Result.OK, f"the kubelet has registered the plugin from {wanted}")
            return check(Result.FAIL, f"the kubelet uses {working}, not {wanted}", f"keep kubeletDir={working}")
        sign, evidence = (
            _kubelet_dir_by_distribution(node) or others.get(wanted) or next(iter(others.values()), ("", ""))
        )
        fix = f"set kubeletDir={sign}" if sign and sign != wanted else f"correct kubeletDir: {look}"
        events = (
            e
            for component in components
            if component.pod and not component.is_running
            for e in facts.snapshot.events_of(component.pod)
        )
        if wanted == installed and any(_is_bad_mount(event, wanted) for event in events):
            return check(Result.FAIL, f"our pods cannot start, because {wanted}/plugins_registry is not there", fix)
        if wanted == installed and _not_offering(facts, node).reason == Reason.KUBELET_NOT_ANSWERING:
            return check(Result.FAIL, f"no kubelet has answered in {wanted}", fix)
        return _by_sign("kubelet-dir", wanted, sign, evidence, fix if sign else look)

    return by_node(facts.own_nodes, judge)


def driver_root(facts: Facts) -> Iterator[Check]:
    installed = posixpath.normpath(facts.setting("DRIVER_ROOT") or "/")
    wanted = facts.plan.driver_root or installed
    check, is_tried = partial(Check, "driver-root"), facts.plan.driver_root in (None, installed)
    look = "on the node, see which directory has usr/bin/nvidia-smi or bin/nvidia-smi under it"

    def judge(node: Node) -> Check:
        if is_tried and facts.setting_on(node, "FAKE_GPUS"):
            return check(Result.OK, "the GPUs are fake, and need no NVIDIA driver")
        if is_tried and facts.component(node, "driver").state == ComponentState.READY:
            return check(Result.OK, f"the driver has found NVIDIA's files under {wanted}")
        sign, evidence = _driver_root_by_labels(node)
        fix = f"set nvidiaDriverRoot={sign}" if sign and sign != wanted else f"correct nvidiaDriverRoot: {look}"
        if is_tried and (message := _not_offering(facts, node)).reason == Reason.DRIVER_FILES_MISSING:
            return check(Result.FAIL, message.detail, fix)
        return _by_sign("driver-root", wanted, sign, evidence, fix if sign else look)

    return by_node(facts.own_nodes, judge)


def why_no_gpus(facts: Facts, node: Node) -> str:
    """In the driver's own words, if its log was read."""
    return _not_offering(facts, node).detail


def _not_offering(facts: Facts, node: Node) -> Message:
    messages = map(parse, reversed(facts.driver_logs.get(name_of(node), [])))
    return next((message for message in messages if message.reason in NOT_OFFERING), Message(None, ""))


def _by_sign(name: str, wanted: str, sign: str, evidence: str, fix: str) -> Check:
    if not sign:
        return Check(name, Result.UNKNOWN, f"nothing in the API shows whether {wanted} is right", fix)
    if sign == wanted:
        return Check(name, Result.OK, f"{wanted} is likely right: {evidence}")
    return Check(name, Result.WARN, f"{wanted} is likely wrong: {evidence}", fix)


def _is_bad_mount(event: CoreEvent, directory: str) -> bool:
    paths = (directory, posixpath.join(directory, "plugins_registry"))
    return any(f"{path} is not a directory" in event.get("message", "") for path in paths)


def _registries_of_others(facts: Facts) -> dict[str, tuple[str, str]]:
    """CSI drivers register in the same directory as we do."""
    found = {}
    for daemonset in facts.daemonsets:
        if status_of(daemonset).get("numberReady") and not APP_LABEL.items() <= labels_of(daemonset).items():
            for volume in daemonset["spec"]["template"]["spec"].get("volumes") or []:
                directory, last = posixpath.split(posixpath.normpath((volume.get("hostPath") or {}).get("path", "")))
                if last == "plugins_registry":
                    found[directory] = (directory, f"DaemonSet {full_name(daemonset)} registers in {directory}")
    return found


def _kubelet_dir_by_distribution(node: Node) -> tuple[str, str] | None:
    if "+k0s" in kubelets.kubelet_version(node):
        return "/var/lib/k0s/kubelet", "this is k0s"
    if "microk8s.io/cluster" in labels_of(node):
        return "/var/snap/microk8s/common/var/lib/kubelet", "this is MicroK8s"
    return None


def _driver_root_by_labels(node: Node) -> tuple[str, str]:
    labels = labels_of(node)
    operator = labels.get("nvidia.com/gpu.deploy.driver")
    if "cloud.google.com/gke-accelerator" in labels:
        return "/home/kubernetes/bin/nvidia", "this is GKE"
    if operator == "pre-installed":
        return "/", "GPU Operator found NVIDIA's driver on the host"
    if operator == "true":
        return "/run/nvidia/driver", "GPU Operator has labelled the node for its driver container"
    return "", ""
