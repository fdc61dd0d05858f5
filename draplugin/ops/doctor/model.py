"""What `draplugin doctor` has learnt of a cluster, and the form of its conclusions."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from draplugin.cluster.types import DaemonSet, JsonObject, Node, ResourceQuota
from draplugin.ops.text import some
from draplugin.ops.uninstall.helm import APP_LABEL, driver_name_of, setting_of
from draplugin.ops.view.components import Component
from draplugin.ops.view.objects import labels_of, name_of, status_of, version
from draplugin.ops.view.snapshot import ClusterSnapshot

# Those of the chart's default affinity, with the value that each must have; None for any.
GPU_LABELS = {
    "nvidia.com/gpu.present": "true",
    "feature.node.kubernetes.io/pci-10de.present": "true",
    "feature.node.kubernetes.io/pci-0300_10de.present": "true",
    "feature.node.kubernetes.io/pci-0302_10de.present": "true",
    "feature.node.kubernetes.io/cpu-model.vendor_id": "NVIDIA",
    "cloud.google.com/gke-accelerator": None,
}


class Result(StrEnum):
    OK = "ok"
    # It works, at a cost.
    WARN = "warn"
    FAIL = "fail"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Check:
    name: str
    result: Result
    detail: str
    # How to mend it or, if it is unknown, how to find out.
    fix: str = ""
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """What the operator says that the install is or will be; None where they do not."""

    driver_name: str
    namespace: str | None = None
    kubelet_dir: str | None = None
    driver_root: str | None = None


@dataclass(frozen=True)
class DryRun:
    """A dry run of creating a pod."""

    namespace: str
    # None if it was admitted.
    refusal: str | None = None


@dataclass(frozen=True)
class Facts:
    plan: Plan
    snapshot: ClusterSnapshot = field(default_factory=ClusterSnapshot)
    server_version: str = ""
    # The versions of resource.k8s.io that are served.
    api_versions: tuple[str, ...] = ()
    daemonsets: list[DaemonSet] = field(default_factory=list)
    # Empty where they could not be read.
    server_gates: Mapping[str, bool] = field(default_factory=dict)
    # These two are by node, and for a few nodes only.
    kubelet_gates: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
    driver_logs: Mapping[str, list[str]] = field(default_factory=dict)
    # Of a pod as privileged as ours, and of a harmless one as large as ours. None if there was nowhere to try.
    privileged_dry_run: DryRun | None = None
    harmless_dry_run: DryRun | None = None
    quotas: list[ResourceQuota] = field(default_factory=list)
    has_cluster_autoscaler: bool = False
    # Karpenter's.
    node_pools: list[JsonObject] = field(default_factory=list)
    node_claims: list[JsonObject] = field(default_factory=list)

    @property
    def server_minor(self) -> int:
        return (*version(self.server_version), 0, 0)[1]

    @cached_property
    def our_daemonsets(self) -> dict[str, DaemonSet]:
        """By component."""
        return {
            labels_of(found).get("app.kubernetes.io/component", ""): found
            for found in self.daemonsets
            if APP_LABEL.items() <= labels_of(found).items()
            and driver_name_of([found["spec"]["template"]]) == self.plan.driver_name
            and self.plan.namespace in (None, found["metadata"]["namespace"])
        }

    @property
    def is_installed(self) -> bool:
        return "driver" in self.our_daemonsets

    @property
    def namespace(self) -> str:
        installed = (str(found["metadata"]["namespace"]) for found in self.our_daemonsets.values())
        return self.plan.namespace or next(installed, "draplugin")

    def setting(self, name: str) -> str | None:
        driver = self.our_daemonsets.get("driver")
        return setting_of([driver["spec"]["template"]], name) if driver else None

    def setting_on(self, node: Node, name: str) -> str | None:
        """With what the node's group overrides. A setting that is off is None."""
        groups = json.loads(self.setting("NODE_GROUPS") or "[]")
        matching = (each.get("flags", {}) for each in groups if each["nodeSelector"].items() <= labels_of(node).items())
        flags: dict[str, str] = next(matching, {})
        value = flags.get(name.lower().replace("_", "-"), self.setting(name)) or ""
        return None if value.strip().lower() in ("", "0", "false", "disabled") else value

    def component(self, node: Node, role: str) -> Component:
        return self.snapshot.component(self.plan.driver_name, name_of(node), role)

    def shows_gpus(self, node: Node) -> bool:
        return bool(
            has_gpu_label(node)
            or labels_of(node).get("karpenter.k8s.aws/instance-gpu-manufacturer") == "nvidia"
            or "nvidia.com/gpu" in (status_of(node).get("allocatable") or {})
            or self.snapshot.slices_on(self.plan.driver_name, name_of(node))
            or self.component(node, "driver").pod
        )

    @cached_property
    def gpu_nodes(self) -> list[Node]:
        """Every node, if none shows a sign of GPUs."""
        return list(filter(self.shows_gpus, self.snapshot.nodes)) or self.snapshot.nodes


def has_gpu_label(node: Node) -> bool:
    labels = labels_of(node)
    return any(key in labels and value in (None, labels[key]) for key, value in GPU_LABELS.items())


def by_node(nodes: Iterable[Node], judge: Callable[[Node], Check | None]) -> Iterator[Check]:
    """One check for each distinct conclusion, naming the nodes that it is true of."""
    groups = defaultdict(list)
    for node in nodes:
        if check := judge(node):
            groups[check].append(name_of(node))
    for check, names in groups.items():
        yield replace(check, detail=f"{some(names)}: {check.detail}", nodes=tuple(names))
