"""Reads the API objects that a bug report needs, and chooses those that concern the nodes asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from http import HTTPStatus
from typing import Any

from draplugin.cluster.api import Api, ApiError, Query
from draplugin.cluster.claims import results_of
from draplugin.cluster.slices import is_labelled_ours
from draplugin.cluster.types import CoreEvent, DaemonSet, Node, Pod, ResourceClaim
from draplugin.errors import Problem
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.bundle.archive import Gap
from draplugin.ops.doctor.model import has_gpu_label
from draplugin.ops.text import some
from draplugin.ops.view.components import OURS, driver_name_of, is_component
from draplugin.ops.view.objects import full_name, has_claims, last_seen, name_of
from draplugin.ops.view.snapshot import ClusterSnapshot, collection, slim

_MOST_EVENTS = 10_000
# Of a workload's Events, those about its claims. Others can quote its command, or the output of its probes.
_ABOUT_CLAIMS = ("FailedScheduling", "Scheduled", "FailedPrepareDynamicResources", "FailedResourceClaimCreation")


@dataclass(frozen=True)
class Scope:
    """What the operator has asked for."""

    # Of the releases; None for any.
    namespace: str | None = None
    # With neither, every node that has GPUs or one of our pods.
    nodes: tuple[str, ...] = ()
    selector: str | None = None
    # Of each log and journal.
    lines: int = 2000
    # For each node.
    seconds: float = 60

    @property
    def is_narrowed(self) -> bool:
        return bool(self.nodes or self.selector)


@dataclass(frozen=True, kw_only=True)
class ClusterObjects(ClusterSnapshot):
    """As the API server has them, secrets and all. `forbidden` has the resources of which some list failed."""

    git_version: str
    resource_api: str | None
    daemonsets: list[DaemonSet]
    # The nodes to ask. If Nodes may not be listed, there are names here that `nodes` lacks.
    node_names: frozenset[str] = frozenset()
    # The pods that have claims.
    workloads: list[Pod] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    @cached_property
    def pods_and_templates(self) -> list[Pod]:
        return [*self.our_pods, *(daemonset["spec"]["template"] for daemonset in self.daemonsets)]

    @cached_property
    def our_drivers(self) -> set[str]:
        """Also of a release that has no pod on any node."""
        return super().our_drivers | set(filter(None, map(driver_name_of, self.pods_and_templates)))


def read_cluster(api: Api, scope: Scope) -> ClusterObjects:
    """Raises Problem if the API server does not answer at all, or if the scope names nodes that are not there."""
    git_version = api.request("GET", "/version").get("gitVersion", "")
    reader = _Reader(api, scope.namespace)
    nodes = _nodes(reader, scope)
    resource_api = reader.resource_api()
    group = f"apis/{resource_api}"
    cluster = ClusterObjects(
        git_version=git_version,
        resource_api=resource_api,
        nodes=nodes,
        daemonsets=reader.items("our DaemonSets", collection("apis/apps/v1", "daemonsets", scope.namespace), OURS),
        our_pods=reader.items("our pods", collection("api/v1", "pods", scope.namespace), OURS),
        slices=reader.items("ResourceSlices", collection(group, "resourceslices")) if resource_api else [],
        classes=reader.items("DeviceClasses", collection(group, "deviceclasses")) if resource_api else [],
        claims=reader.everywhere("ResourceClaims", group, "resourceclaims") if resource_api else [],
    )
    if scope.namespace and not (cluster.daemonsets or cluster.our_pods or reader.unread):
        reader.gaps.append(Gap("our pods' logs", f"no release is in namespace {scope.namespace}: leave out -n"))
    cluster = _narrowed(cluster, {*scope.nodes, *map(name_of, nodes)}) if scope.is_narrowed else _of_gpu_nodes(cluster)
    workloads = reader.everywhere("the pods that have claims", "api/v1", "pods", _is_workload(cluster, scope))
    cluster = replace(cluster, workloads=workloads)
    events = sorted(reader.everywhere("Events", "api/v1", "events", _is_relevant(cluster)), key=last_seen)
    if len(events) > _MOST_EVENTS:
        reader.gaps.append(Gap("the older Events", f"there are more than {_MOST_EVENTS}: use --node or -l"))
    return replace(cluster, events=events[-_MOST_EVENTS:], gaps=reader.gaps, forbidden=frozenset(reader.unread))


def _narrowed(cluster: ClusterObjects, names: set[str]) -> ClusterObjects:
    """What belongs to no one node stays, as does a claim that is not allocated and may be waiting for any."""

    def may_be_there(claim: ResourceClaim) -> bool:
        pools = {result["pool"] for result in results_of(claim)}
        return not pools or not pools.isdisjoint(names)

    return replace(
        cluster,
        node_names=frozenset(names),
        our_pods=[pod for pod in cluster.our_pods if pod["spec"].get("nodeName") in names or not is_component(pod)],
        slices=[each for each in cluster.slices if not (node := each["spec"].get("nodeName")) or node in names],
        claims=list(filter(may_be_there, cluster.claims)),
    )


def _of_gpu_nodes(cluster: ClusterObjects) -> ClusterObjects:
    names = {pod["spec"].get("nodeName", "") for pod in cluster.our_pods if is_component(pod)}
    names |= {each["spec"].get("nodeName", "") for each in cluster.slices if is_labelled_ours(each)}
    # A node whose driver is gone has no slices left, and may still have claims.
    results = (result for claim in cluster.claims for result in results_of(claim))
    pools = {result["pool"] for result in results if result["driver"] in {*cluster.our_drivers, DEFAULT_DRIVER_NAME}}
    nodes = [node for node in cluster.nodes if name_of(node) in names or name_of(node) in pools or has_gpu_label(node)]
    return replace(cluster, nodes=nodes, node_names=frozenset({*names, *map(name_of, nodes)} - {""}))


def _is_workload(cluster: ClusterObjects, scope: Scope) -> Callable[[Pod], bool]:
    def is_workload(pod: Pod) -> bool:
        node = pod["spec"].get("nodeName")
        return has_claims(pod) and (not scope.is_narrowed or not node or node in cluster.node_names)

    return is_workload


def _is_relevant(cluster: ClusterObjects) -> Callable[[CoreEvent], bool]:
    ours = {each["metadata"]["uid"] for each in (*cluster.daemonsets, *cluster.our_pods)}
    users = {each["metadata"]["uid"] for each in (*cluster.workloads, *cluster.claims)}
    pod_prefixes = tuple(f"{full_name(each)}-" for each in cluster.daemonsets)

    def is_relevant(event: CoreEvent) -> bool:
        about, source = event["involvedObject"], event.get("source") or {}
        is_from_us = source.get("component") in cluster.our_drivers
        if about.get("kind") == "Node":
            return about.get("name") in cluster.node_names
        if about.get("uid") in users:
            return is_from_us or event.get("reason") in _ABOUT_CLAIMS or "CDI device" in event.get("message", "")
        # Events outlive the pods that a rollout has replaced, and those that the driver has evicted.
        was_ours = f"{about.get('namespace')}/{about.get('name')}".startswith(pod_prefixes)
        return about.get("uid") in ours or ((was_ours or is_from_us) and source.get("host") in cluster.node_names)

    return is_relevant


@dataclass
class _Reader:
    """A list that fails is noted, and counts as empty."""

    api: Api
    namespace: str | None
    gaps: list[Gap] = field(default_factory=list)
    unread: set[str] = field(default_factory=set)

    def resource_api(self) -> str | None:
        try:
            return self.api.resource_api()
        except ApiError as error:
            self.gaps.append(Gap("ResourceSlices, DeviceClasses and ResourceClaims", str(error)))
            self.unread |= {"resourceslices", "deviceclasses", "resourceclaims"}
            return None

    def items(self, what: str, path: str, query: Query | None = None, keep: Callable[[Any], bool] = bool) -> list[Any]:
        try:
            return [slim(found) for found in self.api.items(path, query) if keep(found)]
        except ApiError as error:
            is_cluster_wide = error.status == HTTPStatus.FORBIDDEN and query is OURS and not self.namespace
            self.gaps.append(Gap(what, f"{error}; try -n with their namespace" if is_cluster_wide else str(error)))
            self.unread.add(path.rpartition("/")[2])
            return []

    def everywhere(self, what: str, group: str, resource: str, keep: Callable[[Any], bool] = bool) -> list[Any]:
        """Or else in the releases' namespace, where someone who may not list the cluster's may still have rights."""
        gaps_before = len(self.gaps)
        found = self.items(what, collection(group, resource), keep=keep)
        if self.namespace and len(self.gaps) > gaps_before:
            return self.items(f"{what} in {self.namespace}", collection(group, resource, self.namespace), keep=keep)
        return found


def _nodes(reader: _Reader, scope: Scope) -> list[Node]:
    if scope.selector:
        # With no list there is no telling which nodes were meant, so a failure here ends the command.
        if nodes := list(map(slim, reader.api.items("/api/v1/nodes", {"labelSelector": scope.selector}))):
            return nodes
        raise Problem(f"no node has the labels {scope.selector}: check -l")
    nodes = reader.items("Nodes", "/api/v1/nodes", keep=lambda node: not scope.nodes or name_of(node) in scope.nodes)
    if not reader.gaps and (unknown := sorted(set(scope.nodes) - set(map(name_of, nodes)))):
        raise Problem(f"there is no node {some(unknown)}: check --node")
    return nodes
