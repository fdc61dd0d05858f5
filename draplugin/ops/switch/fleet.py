"""What a switch has learnt of a cluster, and what it would do to each node. All of it is pure."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from draplugin.cluster.features import version
from draplugin.cluster.pods import NodePod
from draplugin.cluster.types import Container, DaemonSet, Node, Pod, ResourceQuota
from draplugin.ops.doctor.model import Facts
from draplugin.ops.doctor.releases import selects
from draplugin.ops.view.objects import (
    annotations_of,
    containers_of,
    has_ended,
    kubelet_version,
    labels_of,
    name_of,
    status_of,
)

# A node with this label is ours: NVIDIA's plugin keeps off it, and the release may select it.
SWITCHED = "draplugin/switched"
# On a node from a move's first step to its last. It says whether the move is to take the cordon away.
UNDER_WAY = "draplugin/switching"
GPU = "nvidia.com/gpu"
GATE = "DRAExtendedResource"
_OPERATOR_LABEL = "nvidia.com/gpu.deploy."
_RESOURCE = re.compile(r"nvidia\.com/(gpu($|\.)|mig-)")


def gpu_resources(amounts: Mapping[str, str] | None) -> set[str]:
    """Those of NVIDIA's device plugin, unless they are 0."""
    return {name for name, amount in (amounts or {}).items() if _RESOURCE.match(name) and amount != "0"}


def asked_for(containers: Iterable[Container]) -> set[str]:
    return {name for each in containers for name in gpu_resources((each.get("resources") or {}).get("limits"))}


def is_plugins_pod(pod: Pod) -> bool:
    """Whether it has its GPUs from a device plugin, or is about to."""
    is_through_dra = status_of(pod).get("extendedResourceClaimStatus")
    return bool(asked_for(containers_of(pod))) and not (has_ended(pod) or is_through_dra)


def operator_labels(pod: Pod) -> list[str]:
    """Those by which GPU Operator keeps one of its own pods on a node."""
    return [key for key in pod["spec"].get("nodeSelector") or {} if key.startswith(_OPERATOR_LABEL)]


@dataclass(frozen=True)
class OldPlugin:
    daemonset: DaemonSet
    # NVIDIA's DRA driver, and not its device plugin.
    is_dra: bool

    @property
    def pod(self) -> Pod:
        return self.daemonset["spec"]["template"]


def old_plugins(daemonsets: Iterable[DaemonSet]) -> list[OldPlugin]:
    found = []
    for daemonset in daemonsets:
        spec = daemonset["spec"]["template"]["spec"]
        is_dra = "gpu-kubelet-plugin" in str(spec["containers"])
        # By the rule that the driver has for it.
        if is_dra or NodePod.of({"metadata": daemonset["metadata"], "spec": spec}).is_nvidias_device_plugin:
            found.append(OldPlugin(daemonset, is_dra))
    return found


def relabelled(node: Node, changes: Mapping[str, str | None]) -> Node:
    labels = {key: value for key, value in {**labels_of(node), **changes}.items() if value is not None}
    return {**node, "metadata": {**node["metadata"], "labels": labels}}


def is_switched(node: Node) -> bool:
    return labels_of(node).get(SWITCHED) == "true"


def is_under_way(node: Node) -> bool:
    return UNDER_WAY in annotations_of(node)


@dataclass(frozen=True)
class Move:
    node: Node
    is_back: bool
    # Those that run there, or would once it is switched back.
    plugins: tuple[OldPlugin, ...]
    # None removes a label.
    labels: Mapping[str, str | None]
    # Why its GPU pods have to go first; empty if they can stay.
    why_drain: str = ""
    # Why it would have no GPU for a pod that asks in its limits; empty if it would.
    why_no_limits: str = ""
    # The scheduler takes `nvidia.com/gpu: 0` for a device plugin's, so the driver has to remove that.
    waits_for_expiry: bool = False

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def is_dra(self) -> bool:
        return any(plugin.is_dra for plugin in self.plugins)

    @property
    def is_labelled(self) -> bool:
        return labels_of(relabelled(self.node, self.labels)) == labels_of(self.node)

    @property
    def staying(self) -> list[OldPlugin]:
        """Those that the labels do not take off the node."""
        node = relabelled(self.node, self.labels)
        return [plugin for plugin in self.plugins if not self.is_back and selects(plugin.daemonset, node)]

    @property
    def is_done(self) -> bool:
        return self.is_labelled and not (is_under_way(self.node) or self.staying)


@dataclass(frozen=True)
class Fleet:
    facts: Facts
    # Those that have not ended, and have anything to do with NVIDIA or with claims.
    pods: list[Pod] = field(default_factory=list)
    # Those pods and such templates, each under its workload's name, as in "deployment team/train".
    workloads: list[tuple[str, Pod]] = field(default_factory=list)
    quotas: list[ResourceQuota] = field(default_factory=list)
    # The data of the old plugins' ConfigMaps, by the UID of the DaemonSet.
    config_files: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # The resources that we may not read.
    unread: frozenset[str] = frozenset()

    @cached_property
    def plugins(self) -> list[OldPlugin]:
        return old_plugins(self.facts.daemonsets)

    @cached_property
    def served(self) -> set[str]:
        """The extended resources that the classes of our driver name have."""
        return {name for found in self.facts.our_classes if (name := found["spec"].get("extendedResourceName"))}

    @property
    def has_gate(self) -> bool:
        """A server without it drops those names."""
        return self.facts.server_gates.get(GATE, self.facts.server_minor >= 36 or bool(self.served))

    def has_had_gpus(self, node: Node) -> bool:
        """A plugin's DaemonSet may select every node. A resource stays on the Node, as 0, after its plugin."""
        resources = (*(status_of(node).get("capacity") or ()), *(status_of(node).get("allocatable") or ()))
        slices = self.facts.snapshot.slices_on(self.facts.driver, name_of(node))
        return bool(slices) or any(map(_RESOURCE.match, resources))

    def move(self, node: Node, *, is_back: bool) -> Move:
        keys = (key for plugin in self.plugins for key in operator_labels(plugin.pod))
        restored = {key: "true" for key in keys if is_switched(node) and labels_of(node).get(key) == "false"}
        back: dict[str, str | None] = {SWITCHED: None, **restored}
        plugins = tuple(plugin for plugin in self.plugins if selects(plugin.daemonset, relabelled(node, back)))
        if is_back:
            return Move(node, True, plugins, back, "NVIDIA's plugin cannot be told which GPUs our claims have")
        # Not removed, since GPU Operator would put them back.
        labels = {SWITCHED: "true"} | {key: "false" for plugin in plugins for key in operator_labels(plugin.pod)}
        why_no_limits, is_old = self._why_no_limits(node), self.facts.server_minor < 36
        if any(plugin.is_dra for plugin in plugins):
            return Move(node, False, plugins, labels, "only NVIDIA's DRA driver can undo what it has set up")
        if why_no_limits:
            why_drain = why_no_limits
        elif is_old:
            why_drain = f"before Kubernetes 1.36, {GPU} is the plugin's until 6 minutes after its last pod has ended"
        elif labels_of(node).get("nvidia.com/mps.capable") == "true":
            why_drain = "the plugin's MPS daemon leaves with it"
        elif self.facts.is_installed and "shim" not in self.facts.our_daemonsets:
            why_drain = "the release has no shim, without which the plugin's containers could not restart"
        else:
            why_drain = ""
        return Move(node, False, plugins, labels, why_drain, why_no_limits, is_old and not why_no_limits)

    def _why_no_limits(self, node: Node) -> str:
        kubelet = version(kubelet_version(node))
        if self.facts.server_minor < 34:
            return f"the gate {GATE} came with Kubernetes 1.34"
        if not self.has_gate:
            return f"the control plane has the gate {GATE} off"
        if kubelet < (1, 36) and self.facts.server_minor >= 36:
            return "the kubelet is older than 1.36, and the control plane is not"
        # One node of each version has been asked.
        asked = {kubelet_version(self.facts.snapshot.node[name]): on for name, on in self.facts.kubelet_gates.items()}
        if kubelet < (1, 34) or not asked.get(kubelet_version(node), {}).get(GATE, True):
            return f"the kubelet has the gate {GATE} off"
        return ""
