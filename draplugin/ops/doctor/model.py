"""What `draplugin doctor` has learnt of a cluster, and the form of its conclusions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property, partial

from draplugin.cluster.features import version
from draplugin.cluster.types import DaemonSet, DeviceClass, JsonObject, Node, Pod, ResourceQuota
from draplugin.ops.doctor.releases import InstalledRelease, installed_releases, selects
from draplugin.ops.text import some
from draplugin.ops.view.components import (
    Component,
    ComponentState,
    index_components,
    is_component,
    role_of,
    why_not_offering,
)
from draplugin.ops.view.objects import condition, drivers_of, is_staying, labels_of, moment, name_of, status_of
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.reasons import Message

_STARTING_SECONDS = 60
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
    # Those that it is true of, each as namespace/name.
    releases: tuple[str, ...] = ()


# A conclusion gets its check's name in checks.py.
ok = partial(Check, "", Result.OK)
warn = partial(Check, "", Result.WARN)
fail = partial(Check, "", Result.FAIL)
unknown = partial(Check, "", Result.UNKNOWN)


@dataclass(frozen=True)
class Plan:
    """What the operator says that the install is or will be; None where they do not."""

    driver_name: str
    namespace: str | None = None
    kubelet_dir: str | None = None
    driver_root: str | None = None
    release: str | None = None

    def fits(self, release: InstalledRelease) -> bool:
        return (
            self.driver_name == release.driver_name
            and self.namespace in (None, release.namespace)
            and self.release in (None, release.name)
        )


@dataclass(frozen=True)
class DryRun:
    """A dry run of creating a pod."""

    namespace: str
    # None if it was admitted.
    refusal: str | None = None


@dataclass(frozen=True)
class Facts:
    """The cluster, as it concerns one release: the first that fits the plan, or else the one that is planned."""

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
    # The ConfigMaps of the brakes in the release's namespace.
    brakes: list[JsonObject] = field(default_factory=list)
    has_cluster_autoscaler: bool = False
    # Karpenter's.
    node_pools: list[JsonObject] = field(default_factory=list)
    node_claims: list[JsonObject] = field(default_factory=list)

    @property
    def driver(self) -> str:
        return self.plan.driver_name

    @property
    def server_minor(self) -> int:
        return (*version(self.server_version), 0, 0)[1]

    @cached_property
    def releases(self) -> list[InstalledRelease]:
        """All in the cluster."""
        return installed_releases(self.daemonsets)

    @cached_property
    def release(self) -> InstalledRelease | None:
        return next(filter(self.plan.fits, self.releases), None)

    @cached_property
    def our_daemonsets(self) -> dict[str, DaemonSet]:
        """By component."""
        return dict(self.release.daemonsets) if self.release else {}

    @property
    def is_installed(self) -> bool:
        return "driver" in self.our_daemonsets

    @property
    def namespace(self) -> str:
        return self.release.namespace if self.release else self.plan.namespace or "draplugin"

    def setting(self, name: str) -> str | None:
        return self.release.setting(name) if self.release else None

    def setting_on(self, node: Node, name: str) -> str | None:
        """With what the node's group overrides. A setting that is off is None."""
        return self.release.setting_on(node, name) if self.release else None

    def needs(self, name: str) -> bool:
        """Whether the setting is on for one of the release's nodes or, while it has none, for a node in no group."""
        return any(self.setting_on(node, name) for node in self.own_nodes or [{"metadata": {}}])

    def component(self, node: Node, role: str) -> Component:
        return self._components.get((self.driver, name_of(node), role), Component())

    def why_no_gpus(self, node: Node) -> Message:
        """In the driver's own words, if its log was read."""
        return why_not_offering(self.driver_logs.get(name_of(node), []))

    @cached_property
    def _own_pods(self) -> list[Pod]:
        return list(filter(self.release.owns, self.snapshot.our_pods)) if self.release else []

    @cached_property
    def our_classes(self) -> list[DeviceClass]:
        """Those that select the driver."""
        return [found for found in self.snapshot.classes if self.driver in (drivers_of(found) or ())]

    @cached_property
    def _components(self) -> Mapping[tuple[str, str, str], Component]:
        return index_components(self._own_pods)

    def failing_replacement(self, node: Node, role: str) -> Component | None:
        """A new pod that does not work, beside the old one that `component` gives."""
        return self._failing_replacements.get((name_of(node), role))

    @cached_property
    def _failing_replacements(self) -> Mapping[tuple[str, str], Component]:
        best, found = {name_of(each.pod) for each in self._components.values() if each.pod}, {}
        for pod in self._own_pods:
            other, age = Component(pod), self.snapshot.now - moment(pod["metadata"]["creationTimestamp"])
            is_starting = other.why_down in ("", "ContainerCreating") and age < _STARTING_SECONDS
            is_second = is_component(pod) and is_staying(pod) and name_of(pod) not in best
            if is_second and other.state != ComponentState.READY and not is_starting:
                found[pod["spec"].get("nodeName", ""), role_of(pod)] = other
        return found

    @cached_property
    def nodes_whose_rollout_waits(self) -> set[str]:
        """Those that keep an old pod long after its replacement has become Ready."""
        long_ready = Counter(
            (pod["spec"]["nodeName"], role_of(pod))
            for pod in self._own_pods
            if is_component(pod) and is_staying(pod) and (ready := condition(pod, "Ready")).get("status") == "True"
            if self.snapshot.now - moment(ready.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"])
            > _STARTING_SECONDS
        )
        return {node for (node, _), count in long_ready.items() if count > 1}

    def releases_on(self, node: Node) -> list[InstalledRelease]:
        """Those that have a pod there, or should have."""
        return self._releases_by_node[name_of(node)]

    def namesakes_on(self, node: Node) -> list[InstalledRelease]:
        """Those of the node's releases that have this driver name."""
        return [release for release in self.releases_on(node) if release.driver_name == self.driver]

    @cached_property
    def _releases_by_node(self) -> Mapping[str, list[InstalledRelease]]:
        index = defaultdict(list)
        for release in self.releases:
            with_pods = {node for _, node, _ in index_components(filter(release.owns, self.snapshot.our_pods))}
            for node in self.snapshot.nodes:
                if name_of(node) in with_pods or any(selects(each, node) for each in release.daemonsets.values()):
                    index[name_of(node)].append(release)
        return index

    def is_own(self, node: Node) -> bool:
        return any(release is self.release for release in self.releases_on(node))

    def is_another_releases(self, node: Node) -> bool:
        return bool(self.release and self.releases_on(node)) and not self.is_own(node)

    def shows_gpus(self, node: Node) -> bool:
        return bool(
            has_gpu_label(node)
            or labels_of(node).get("karpenter.k8s.aws/instance-gpu-manufacturer") == "nvidia"
            or "nvidia.com/gpu" in (status_of(node).get("allocatable") or {})
            or self.snapshot.slices_on(self.driver, name_of(node))
            or self.component(node, "driver").pod
        )

    @cached_property
    def gpu_nodes(self) -> list[Node]:
        """The release's nodes, and the GPU nodes that no release has. Every node, if none shows a sign of GPUs."""
        nodes = [node for node in self.snapshot.nodes if not self.is_another_releases(node)]
        return [node for node in nodes if self.is_own(node) or self.shows_gpus(node)] or ([] if self.release else nodes)

    @cached_property
    def own_nodes(self) -> list[Node]:
        """Those to which the release's values apply or, before an install, may come to."""
        return list(filter(self.is_own, self.gpu_nodes)) if self.release else self.gpu_nodes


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
