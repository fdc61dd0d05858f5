"""Checks what the nodes must have: a kubelet with no known hang, CDI, the chart's two directories and usable GPUs.

No API shows a node's files. Before an install we can only go by signs such as labels. After it, our pods have tried.
"""

import posixpath
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from draplugin.cluster.features import version
from draplugin.cluster.types import CoreEvent, Node
from draplugin.ops.doctor.model import Check, Facts, by_node, fail, ok, unknown, warn
from draplugin.ops.status.shortfall import shortfalls
from draplugin.ops.text import draplugin, some
from draplugin.ops.view.components import ComponentState, is_from_chart, setting_of
from draplugin.ops.view.objects import (
    deadlocks_when_idle,
    full_name,
    kubelet_version,
    labels_of,
    name_of,
    node_info,
    status_of,
)
from draplugin.paths import DEFAULT_KUBELET_DIR
from draplugin.reasons import Reason


def kubelet_versions(facts: Facts) -> Iterator[Check]:
    def judge(node: Node) -> Check:
        kubelet = kubelet_version(node)
        upgrade = "upgrade to 1.34.2 or later"
        if not version(kubelet):
            return unknown("the node reports no version", "on the node: kubelet --version")
        if version(kubelet) < (1, 32):
            return fail(f"{kubelet} is older than 1.32, and cannot talk to draplugin", upgrade)
        if deadlocks_when_idle(node):
            detail = f"{kubelet} can deadlock after 30 idle minutes, leaving pods Terminating (kubernetes#133920)"
            return fail(detail, upgrade)
        if version(kubelet) < (1, 34):
            # It notes a claim before it looks for the driver, and then insists on unpreparing it.
            detail = f"on {kubelet}, a pod that arrives after the last plugin has left cannot be deleted"
            return warn(detail, f"{upgrade}; until then, 'draplugin rescue' frees such a pod")
        return ok(f"{kubelet} has none of the hangs that are checked for")

    return by_node(facts.gpu_nodes, judge)


def cdi_support(facts: Facts) -> Iterator[Check]:
    def judge(node: Node) -> Check:
        runtime = node_info(node, "containerRuntimeVersion")
        kind, number = runtime.partition(":")[0], version(runtime)
        on_by_default = {"containerd": (2,), "cri-o": (1, 27)}.get(kind)
        if on_by_default and number >= on_by_default:
            return ok(f"{runtime} has CDI on by default")
        if kind == "containerd" and number >= (1, 7):
            detail = f"{runtime} needs enable_cdi = true, which no API shows; without it, pods start with no GPU"
            return unknown(detail, "on the node: containerd config dump | grep enable_cdi")
        if kind == "containerd" and number:
            return fail(f"{runtime} has no CDI", "upgrade to containerd 2, or 1.7 with enable_cdi = true")
        detail = f"whether {runtime or 'its runtime'} has CDI is not known"
        return unknown(detail, "after installing, run examples/one-gpu.yaml and read its log")

    return by_node(facts.gpu_nodes, judge)


def kubelet_dir(facts: Facts) -> Iterator[Check]:
    installed = facts.setting("KUBELET_DIR")
    wanted = facts.plan.kubelet_dir or installed or DEFAULT_KUBELET_DIR
    others = _registries_of_others(facts)
    look = f"on the node, look for --root-dir in 'pgrep -a kubelet'; with none, it is {DEFAULT_KUBELET_DIR}"

    def judge(node: Node) -> Check:
        components = [facts.component(node, role) for role in ("driver", "shim")]
        # In a rollout that is the old pod, which may have another value than the DaemonSet.
        if ready := [each.pod for each in components if each.pod and each.state == ComponentState.READY]:
            if (working := setting_of(ready, "KUBELET_DIR") or installed) in (None, wanted):
                return ok(f"the kubelet has registered the plugin from {wanted}")
            return fail(f"the kubelet uses {working}, not {wanted}", f"keep kubeletDir={working}")
        sign, evidence = (
            _kubelet_dir_by_distribution(node) or others.get(wanted) or next(iter(others.values()), ("", ""))
        )
        fix = f"set kubeletDir={sign}" if sign and sign != wanted else f"correct kubeletDir: {look}"
        down = (component.pod for component in components if component.pod and not component.is_running)
        events = (event for pod in down for event in facts.snapshot.events_of(pod))
        if wanted == installed and any(_is_bad_mount(event, wanted) for event in events):
            return fail(f"our pods cannot start, because {wanted}/plugins_registry is not there", fix)
        if wanted == installed and facts.why_no_gpus(node).reason == Reason.KUBELET_NOT_ANSWERING:
            return fail(f"no kubelet has answered in {wanted}", fix)
        return _by_sign(wanted, sign, evidence, fix if sign else look)

    return by_node(facts.own_nodes, judge)


def driver_root(facts: Facts) -> Iterator[Check]:
    installed = posixpath.normpath(facts.setting("DRIVER_ROOT") or "/")
    wanted = facts.plan.driver_root or installed
    is_tried = facts.plan.driver_root in (None, installed)
    look = "on the node, see which directory has usr/bin/nvidia-smi or bin/nvidia-smi under it"

    def judge(node: Node) -> Check:
        if is_tried and facts.setting_on(node, "FAKE_GPUS"):
            return ok("the GPUs are fake, and need no NVIDIA driver")
        if is_tried and facts.component(node, "driver").state == ComponentState.READY:
            return ok(f"the driver has found NVIDIA's files under {wanted}")
        sign, evidence = _driver_root_by_labels(node)
        fix = f"set nvidiaDriverRoot={sign}" if sign and sign != wanted else f"correct nvidiaDriverRoot: {look}"
        if is_tried and (message := facts.why_no_gpus(node)).reason == Reason.DRIVER_FILES_MISSING:
            return fail(message.detail, fix)
        return _by_sign(wanted, sign, evidence, fix if sign else look)

    return by_node(facts.own_nodes, judge)


def _by_sign(wanted: str, sign: str, evidence: str, fix: str) -> Check:
    if not sign:
        return unknown(f"nothing in the API shows whether {wanted} is right", fix)
    if sign == wanted:
        return ok(f"{wanted} is likely right: {evidence}")
    return warn(f"{wanted} is likely wrong: {evidence}", fix)


def _is_bad_mount(event: CoreEvent, directory: str) -> bool:
    paths = (directory, posixpath.join(directory, "plugins_registry"))
    return any(f"{path} is not a directory" in event.get("message", "") for path in paths)


def _registries_of_others(facts: Facts) -> dict[str, tuple[str, str]]:
    """CSI drivers register in the same directory as we do."""
    found = {}
    for daemonset in facts.daemonsets:
        if status_of(daemonset).get("numberReady") and not is_from_chart(daemonset):
            for volume in daemonset["spec"]["template"]["spec"].get("volumes") or []:
                directory, last = posixpath.split(posixpath.normpath((volume.get("hostPath") or {}).get("path", "")))
                if last == "plugins_registry":
                    found[directory] = (directory, f"DaemonSet {full_name(daemonset)} registers in {directory}")
    return found


def _kubelet_dir_by_distribution(node: Node) -> tuple[str, str] | None:
    if "+k0s" in kubelet_version(node):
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


def usable_gpus(facts: Facts) -> Iterator[Check]:
    """One finding for each cause, however many nodes it has struck. A node with no slice fails `install`."""
    driver, everywhere = facts.driver, shortfalls(facts.snapshot, facts.driver)
    short = {name: everywhere[name] for name in map(name_of, facts.own_nodes) if name in everywhere}
    # By what is wrong and what to do, then by node, the GPUs.
    causes: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, shortfall in short.items() if facts.is_installed else ():
        for gpu, code in shortfall.failed.items():
            command = f"gpu list -o wide --code {shlex.quote(code)}" if code else "status --trouble"
            causes[f"failed ({code})" if code else "failed", draplugin(command, driver)][node].append(gpu)
        for gpu in shortfall.unusable:
            causes["cannot be offered", draplugin("status --trouble", driver)][node].append(gpu)
        if shortfall.unseen:
            what = f"missing, by other {shortfall.instance_type} nodes"
            causes[what, "on the node, see 'lspci -d 10de:' and dmesg"][node] += ["a GPU"] * shortfall.unseen
    for (what, fix), on_nodes in causes.items():
        gpus = [gpu for names in on_nodes.values() for gpu in names]
        detail = f"{some(on_nodes)}: {gpus[0] if len(gpus) == 1 else f'{len(gpus)} GPUs'} {what}"
        if empty := [node for node in on_nodes if not short[node].usable]:
            detail += f"; no usable GPU is left on {some(empty)}"
        yield replace(fail(detail, fix), nodes=tuple(on_nodes))
    if facts.is_installed and not causes and _reporting(facts):
        yield ok("each node that publishes GPUs has as many usable ones as it should")


def left_out(facts: Facts) -> Iterator[Check]:
    driver = facts.driver

    def judge(node: Node) -> Check:
        devices = facts.snapshot.devices_on(driver, name_of(node))
        idle = (f"{gpu.name} is not offered: {gpu.not_offered}" for gpu in devices if gpu.not_offered)
        if reasons := [*facts.snapshot.troubles_on(driver, name_of(node)), *idle]:
            return warn(some(reasons, "; "), draplugin("status", driver))
        return ok("no GPU is left out because of how the node is set up")

    return by_node(_reporting(facts), judge)


def cdi_hook(facts: Facts) -> Iterator[Check]:

    def judge(node: Node) -> Check:
        note = facts.snapshot.node_note(facts.driver, name_of(node))
        # Before an install, a node's slices are those of some other release.
        if any(release.setting_on(node, "FAKE_GPUS") for release in facts.namesakes_on(node)):
            return ok("the GPUs are fake, and need no hook")
        if note.get("cdiHook"):
            return ok(f"containers are set up by {note['cdiHook']}")
        detail = (
            f"no nvidia-cdi-hook is used ({note.get('whyNoCdiHook')}), so 'ldconfig -p' in a container lists no "
            "libcuda, and an image's own copy can win over the node's"
        )
        fix = (
            "the image's hook needs cdiHook=auto, the default TOOLKIT, /sbin/ldconfig, and a kubeletDir without noexec"
        )
        return warn(detail, fix)

    return by_node(_reporting(facts), judge)


def _reporting(facts: Facts) -> list[Node]:
    return [node for node in facts.own_nodes if facts.snapshot.node_note(facts.driver, name_of(node))]
