"""The pod that checks a node once it has been moved. It asks for a GPU as the node's workloads will."""

from collections import Counter
from dataclasses import dataclass

from draplugin.cluster.quantity import quantity
from draplugin.cluster.types import JsonObject
from draplugin.errors import Problem
from draplugin.ops.selftest.manifests import Manifests
from draplugin.ops.selftest.plan import Result, Row, Target, plan
from draplugin.ops.switch.fleet import GPU, Fleet, Move, gpu_resources, is_plugins_pod
from draplugin.ops.text import some
from draplugin.ops.view.objects import status_of
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.requests import devices_needed


@dataclass(frozen=True)
class CheckManifests(Manifests):
    # To ask for in the pod's limits, in which case the selftest's claim goes unused.
    resource: str | None = None
    is_back: bool = False

    def job(self, name: str, target: Target) -> JsonObject:
        job = super().job(name, target)
        pod = job["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        if self.resource:
            del pod["resourceClaims"], container["resources"]["claims"]
            container["resources"]["limits"] = {self.resource: "1"}
            container["command"] = ["draplugin", "selftest", "--here"]
        if self.is_back:
            # What NVIDIA's plugin gives a container depends on its runtime, so it is enough that this starts.
            container["command"] = ["draplugin", "--version"]
        return job


def choose(fleet: Fleet, move: Move, now: ClusterSnapshot) -> tuple[Target | None, str | None]:
    """A free device, if there is one, and the resource by which to ask for it, if not by a claim."""
    driver = fleet.facts.driver
    if move.is_back:
        return _of_old_plugin(fleet, move, now)
    planned = list(plan(now, driver, move.name))
    if targets := [each for each in planned if isinstance(each, Target)]:
        target = min(targets, key=lambda each: each.is_mig)
        names = sorted(name for name in fleet.served if name.startswith(GPU))
        by_limit = names and not (move.is_dra or move.why_no_limits or target.is_mig)
        return target, names[0] if by_limit else None
    rows = [each for each in planned if isinstance(each, Row)]
    if all(row.result == Result.FAILED for row in rows):
        raise Problem(f"none of its GPUs can be used: {some((row.detail for row in rows), '; ') or 'it offers none'}")
    return None, None


def _of_old_plugin(fleet: Fleet, move: Move, now: ClusterSnapshot) -> tuple[Target | None, str | None]:
    driver, pod = fleet.facts.driver, fleet.facts.our_daemonsets["driver"]["spec"]["template"]
    if move.is_dra:
        devices = now.devices_on(driver, move.name)
        free = (each for each in devices if each.attribute("type") == "gpu" and not (each.holders or each.taints))
        uuid, name = next(((each.attribute("uuid") or "", each.name) for each in free), ("", ""))
        return (Target(move.name, name, None, driver, "uuid", uuid, False, pod) if uuid else None), None
    allocatable = status_of(now.node[move.name]).get("allocatable") or {}
    used = sum(map(devices_needed, filter(is_plugins_pod, now.our_pods)), Counter[str]())
    for resource in sorted(gpu_resources(allocatable)):
        if quantity(allocatable[resource]) > used[resource]:
            return Target(move.name, resource, None, driver, "uuid", "", False, pod), resource
    return None, None
