"""Moves the nodes, a few at a time. All that a move has done shows on its Node, so another run can take it up."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.quantity import quantity
from draplugin.cluster.slices import is_labelled_ours
from draplugin.cluster.types import AllocationResult, JsonObject, Node, Pod
from draplugin.errors import Problem
from draplugin.ops.selftest.manifests import Manifests
from draplugin.ops.selftest.plan import Result, Row, Target, plan
from draplugin.ops.selftest.run import Selftest
from draplugin.ops.switch.fleet import GPU, UNDER_WAY, Fleet, Move, gpu_resources, is_plugins_pod, is_under_way
from draplugin.ops.text import some
from draplugin.ops.view.objects import annotations_of, full_name, status_of
from draplugin.ops.view.snapshot import ClusterSnapshot, Lister
from draplugin.ops.why.requests import devices_needed
from draplugin.ops.workloads import Workload, claims_with, evict_all, workloads_with

_POLL_SECONDS = 2
# The kubelet keeps a resource for five minutes after its plugin has gone, and the driver leaves it a margin.
_EXPIRY_SECONDS = 360
_NO_IMAGE = ("ErrImage", "ImagePullBackOff", "InvalidImageName")
_OUR_CORDON, _THEIR_CORDON = "cordoned", "was-cordoned"


def steps(move: Move, *, may_evict: bool) -> list[str]:
    """For a dry run. They are also how to do it by hand."""
    labels = " ".join(f"{key}-" if value is None else f"{key}={value}" for key, value in move.labels.items())
    cordons = not move.node["spec"].get("unschedulable") or _has_our_cordon(move.node)
    listed = (
        cordons and f"kubectl cordon {move.name}",
        move.why_drain
        and not move.is_labelled
        and ("evict its GPU pods" if may_evict else "wait for its GPU pods to end"),
        f"kubectl label --overwrite node {move.name} {labels}",
        f"wait until {'the old plugin' if move.is_back else 'draplugin'} offers its GPUs",
        move.waits_for_expiry and f"wait about 6 minutes, until the Node no longer has {GPU}",
        "check it with a pod",
        cordons and f"kubectl uncordon {move.name}",
    )
    return [step for step in listed if isinstance(step, str) and step]


def awaited(move: Move, now: ClusterSnapshot, driver: str) -> str:
    """What still has to happen on a node that has its new labels; empty once its GPUs have changed hands."""
    owners = {plugin.daemonset["metadata"]["uid"] for plugin in move.plugins}
    has_plugin = any(ref["uid"] in owners for pod in now.our_pods for ref in pod["metadata"].get("ownerReferences", []))
    offered = gpu_resources(status_of(now.node[move.name]).get("allocatable"))
    are_ours = {is_labelled_ours(each) for each in now.slices_on(driver, move.name)}
    if move.is_back:
        if not (False in are_ours if move.is_dra else offered):
            return "the old plugin to offer the GPUs"
        return "draplugin to withdraw the GPUs" if True in are_ours else ""
    if has_plugin or offered:
        return "the old plugin to leave"
    if not (component := now.component(driver, move.name, "driver")).is_running:
        return f"draplugin's driver, which is {component.label}"
    return "" if are_ours == {True} else "draplugin to offer the GPUs"


def _free_device(fleet: Fleet, move: Move, now: ClusterSnapshot) -> Target | None:
    """For the pod that checks a node once it has been moved. It asks for a GPU as the node's workloads will."""
    if move.is_back:
        return _free_of_old_plugin(fleet, move, now)
    planned = list(plan(now, fleet.facts.driver, move.name))
    if targets := [target for target in planned if isinstance(target, Target)]:
        target = min(targets, key=lambda target: target.is_mig)
        names = sorted(name for name in fleet.served if name.startswith(GPU))
        by_limit = names and not (move.is_dra or move.why_no_limits or target.is_mig)
        return replace(target, resource=names[0]) if by_limit else target
    rows = [row for row in planned if isinstance(row, Row)]
    if all(row.result == Result.FAILED for row in rows):
        raise Problem(f"none of its GPUs can be used: {some((row.detail for row in rows), '; ') or 'it offers none'}")
    return None


def _free_of_old_plugin(fleet: Fleet, move: Move, now: ClusterSnapshot) -> Target | None:
    driver, pod = fleet.facts.driver, fleet.facts.our_daemonsets["driver"]["spec"]["template"]
    if move.is_dra:
        for gpu in now.devices_on(driver, move.name):
            if gpu.attribute("type") == "gpu" and not (gpu.holders or gpu.taints) and (uuid := gpu.attribute("uuid")):
                return Target(move.name, gpu.name, None, driver, "uuid", uuid, False, pod)
        return None
    allocatable = status_of(now.node[move.name]).get("allocatable") or {}
    used = sum(map(devices_needed, filter(is_plugins_pod, now.our_pods)), Counter[str]())
    for resource in sorted(gpu_resources(allocatable)):
        if quantity(allocatable[resource]) > used[resource]:
            return Target(move.name, resource, None, driver, "uuid", "", False, pod, resource)
    return None


def _has_our_cordon(node: Node) -> bool:
    return annotations_of(node).get(UNDER_WAY) == _OUR_CORDON


@dataclass(frozen=True, kw_only=True)
class Switch:
    api: Api
    fleet: Fleet
    may_evict: bool
    # For each thing that it waits for.
    seconds: int
    say: Callable[[str], None]
    # The nodes that it has begun and not finished.
    unfinished: set[str] = field(default_factory=set)
    _said: set[str] = field(default_factory=set)

    def run(self, moves: list[Move], parallel: int) -> dict[str, str]:
        """By node, why it failed. After a failure, those under way are finished and no other is begun."""
        waiting, finished = list(moves), 0
        running: dict[str, Iterator[None]] = {}
        failures: dict[str, str] = {}
        while running or (waiting and not failures):
            time.sleep(_POLL_SECONDS if running else 0)
            while waiting and not failures and len(running) < parallel:
                move = waiting.pop(0)
                running[move.name] = self._move(move)
            for name, progress in list(running.items()):
                try:
                    next(progress)
                    continue
                except StopIteration:
                    finished += 1
                    self.say(f"[{finished}/{len(moves)}] {name}: switched{' back' if moves[0].is_back else ''}")
                except Problem as problem:
                    failures[name] = str(problem)
                    self.say(f"{name}: failed: {problem}")
                del running[name]
        return failures

    def _move(self, move: Move) -> Iterator[None]:
        """It yields whenever it waits."""
        # Also with no drain: a pod that is placed just as the plugin leaves would be failed by the kubelet.
        self._cordon(move)
        yield  # For the scheduler to see it.
        if not move.is_labelled:
            yield from self._wait(move, self._emptying if move.why_drain else self._admitting)
        self._patch(move, {"metadata": {"labels": move.labels}})
        yield from self._wait(move, lambda move: awaited(move, self._look(move), self.fleet.facts.driver))
        if move.waits_for_expiry:
            yield from self._wait(move, self._expiring, _EXPIRY_SECONDS)
        if move.is_back and not move.is_dra:
            # A pod that tolerates the cordon may have been given a claim meanwhile.
            yield from self._wait(move, self._emptying)
        self.say(f"{move.name}: {self._check(move)}")
        spec = {"unschedulable": None} if _has_our_cordon(self._node(move)) else {}
        self._patch(move, {"metadata": {"annotations": {UNDER_WAY: None}}, "spec": spec})
        self.unfinished.remove(move.name)

    def _wait(self, move: Move, look: Callable[[Move], str], more_seconds: int = 0) -> Iterator[None]:
        end = time.monotonic() + self.seconds + more_seconds
        while True:
            try:
                if not (what := look(move)):
                    return
            except ApiError as error:
                if error.status and error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                    raise
                what = f"an answer: {error}"
            if time.monotonic() > end:
                raise Problem(f"waited {self.seconds + more_seconds} s for {what}")
            self._say_once(f"{move.name}: waiting for {what}")
            yield

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self.say(line)

    def _cordon(self, move: Move) -> None:
        node = self._node(move)
        is_theirs = node["spec"].get("unschedulable") and not _has_our_cordon(node)
        note = {UNDER_WAY: _THEIR_CORDON if is_theirs else _OUR_CORDON}
        self._patch(move, {"metadata": {"annotations": note}, "spec": {"unschedulable": True}})
        self.unfinished.add(move.name)
        self.say(f"{move.name}: {'going on where an earlier run stopped' if is_under_way(node) else 'cordoned'}")

    def _admitting(self, move: Move) -> str:
        pods = [full_name(pod) for pod in self._pods(move) if is_plugins_pod(pod) and "startTime" not in status_of(pod)]
        return f"the kubelet to admit {some(pods)}" if pods else ""

    def _emptying(self, move: Move) -> str:
        def is_here(result: AllocationResult) -> bool:
            is_of_node = (result["driver"], result["pool"]) == (self.fleet.facts.driver, move.name)
            return is_of_node and not result.get("adminAccess")

        if move.is_back or move.is_dra:
            claims = list(claims_with(self.api, is_here))
            pods = workloads_with(self.api, claims, move.name)
        else:
            claims, pods = [], [Workload.of(pod) for pod in self._pods(move) if is_plugins_pod(pod)]
        if self.may_evict:
            # One round, so that the other nodes get their turn.
            evict_all(self.api, pods, lambda: pods, 0.5, lambda result: self._say_once(f"{move.name}: {result}"))
        names = list(map(str, pods)) or [f"claim {full_name(claim)}" for claim in claims]
        return f"{some(names)} to end" if names else ""

    def _expiring(self, move: Move) -> str:
        stale = self.fleet.served & (status_of(self._node(move)).get("allocatable") or {}).keys()
        return f"{some(sorted(stale))} to leave the Node, which takes about 6 minutes" if stale else ""

    def _check(self, move: Move) -> str:
        if not self.fleet.facts.is_installed:
            return "not checked with a pod, since there is no release to take an image from"
        lister = Lister(self.api)
        now = replace(self._look(move), claims=lister.dra("resourceclaims"), classes=lister.dra("deviceclasses"))
        if (target := _free_device(self.fleet, move, now)) is None:
            return "not checked with a pod, since no GPU is free"
        self.say(f"{move.name}: checking with a pod that asks for {target.resource or target.name}")
        # What NVIDIA's plugin gives a container depends on its runtime, so it is enough that this starts.
        manifests = Manifests(driver_name=self.fleet.facts.driver, seconds=self.seconds, only_starts=move.is_back)
        selftest = Selftest(self.api, self.fleet.facts.namespace, manifests, 1)
        try:
            (row,) = selftest.run([target])
        finally:
            selftest.clean_up()
        # A release whose image cannot be had is a reason to go back, and must not bar the way.
        if row.result == Result.FAILED and not (move.is_back and row.detail.startswith(_NO_IMAGE)):
            raise Problem(f"its check with a pod failed: {row.detail}")
        return f"the check {'passed' if row.result == Result.PASSED else f'was skipped: {row.detail}'}"

    def _node(self, move: Move) -> Node:
        node: Node = self.api.request("GET", f"/api/v1/nodes/{move.name}")
        return node

    def _patch(self, move: Move, patch: JsonObject) -> None:
        self.api.request("PATCH", f"/api/v1/nodes/{move.name}", patch)

    def _pods(self, move: Move) -> list[Pod]:
        return list(self.api.items("/api/v1/pods", {"fieldSelector": f"spec.nodeName={move.name}"}))

    def _look(self, move: Move) -> ClusterSnapshot:
        """At this node alone, and with all its pods among `our_pods`."""
        query = {"fieldSelector": f"spec.nodeName={move.name}"}
        slices = list(self.api.items(f"/apis/{self.api.resource_api()}/resourceslices", query))
        return ClusterSnapshot(nodes=[self._node(move)], slices=slices, our_pods=self._pods(move))
