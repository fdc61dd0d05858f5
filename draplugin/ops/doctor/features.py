"""The API versions and feature gates, and what each missing one costs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from draplugin.cluster.features import COUNTERS_CRASH, crashes_on_counters, version
from draplugin.ops.doctor.model import Check, Facts, fail, ok, unknown, warn

_DRA = "DynamicResourceAllocation"


@dataclass(frozen=True)
class Gate:
    name: str
    # Minor versions.
    since: int
    on_by_default: int
    cost: str
    # The setting that cannot work without it, by its variable's name.
    needed_by: str = ""


_HEALTH = Gate("ResourceHealthStatus", 34, 36, "a pod's status does not show its GPUs' health")
_BASIC = Gate(_DRA, 32, 34, "no claim works")
_OF_THE_SERVER = (
    _BASIC,
    Gate("DRAAdminAccess", 32, 34, "a monitoring pod cannot reach GPUs that others hold"),
    Gate("DRAResourceClaimDeviceStatus", 32, 33, "a claim's status does not show its GPUs' health"),
    Gate("DRAPrioritizedList", 33, 34, "a claim cannot list alternatives with firstAvailable"),
    Gate("DRADeviceTaints", 33, 36, "an unhealthy GPU leaves the slice, and no claim can tolerate its fault"),
    Gate("DRAPartitionableDevices", 33, 36, "MIG instances cannot be made on demand", "DYNAMIC_MIG"),
    Gate("DRAConsumableCapacity", 34, 36, "separate claims cannot share one GPU", "CONSUMABLE_SHARES"),
    Gate("DRAExtendedResource", 34, 36, "a pod cannot ask for nvidia.com/gpu in its limits"),
    _HEALTH,
)


def api_versions(facts: Facts) -> Iterator[Check]:
    server = f"Kubernetes {facts.server_version}"
    if not facts.api_versions:
        fix = f"use 1.34.2 or later; on 1.32 or 1.33, turn on {_DRA} and --runtime-config=resource.k8s.io/v1beta1=true"
        yield fail(f"{server} serves no resource.k8s.io version that draplugin speaks", fix)
    elif "v1" in facts.api_versions:
        yield ok(f"{server} serves resource.k8s.io {', '.join(facts.api_versions)}")
    else:
        detail = f"{server} serves resource.k8s.io {', '.join(facts.api_versions)}, so manifests for v1 are refused"
        fix = f"write claims for {facts.api_versions[0]}; with 'helm template', set resourceApiVersion to it"
        yield warn(detail, fix)


def server_gates(facts: Facts) -> Iterator[Check]:
    return (replace(_server_gate(facts, gate), name=f"gate/{gate.name}") for gate in _OF_THE_SERVER)


def _server_gate(facts: Facts, gate: Gate) -> Check:
    minor, gates = facts.server_minor, facts.server_gates
    if minor < gate.since:
        fix = f"it needs Kubernetes 1.{gate.since}"
    elif not gates:
        usual = "on" if minor >= gate.on_by_default else "off"
        detail = f"the server's metrics cannot be read; {usual} by default, and without it {gate.cost}"
        return unknown(detail, "look at kube-apiserver's --feature-gates")
    elif gates.get(gate.name, True):  # A gate is removed some versions after it was locked on.
        return ok("on in the API server")
    else:
        fix = f"set --feature-gates={gate.name}=true on the control plane and the kubelets"
    if gate.needed_by and facts.needs(gate.needed_by):
        return fail(f"off, so {gate.cost}; the install's values need it", fix)
    return (fail if gate is _BASIC else warn)(f"off, so {gate.cost}", fix)


def scheduler_version(facts: Facts) -> Iterator[Check]:
    if facts.needs("DYNAMIC_MIG") and crashes_on_counters(version(facts.server_version)):
        yield fail(f"dynamicMig is off, since {COUNTERS_CRASH}", "upgrade the control plane")


def kubelet_gates(facts: Facts) -> Iterator[Check]:
    for node, gates in facts.kubelet_gates.items():
        who = f"{node} (one node is asked for each kubelet version)"
        if not gates:
            fix = f"on the node, look for {_DRA} in the kubelet's featureGates; it is on by default from 1.34"
            yield unknown(f"{who}: the kubelet's metrics cannot be read", fix, (node,))
            continue
        # A gate that is off in the API server too has been reported there.
        wanted = [gate for gate in (_BASIC, _HEALTH) if gate is _BASIC or facts.server_gates.get(gate.name)]
        missing = [gate for gate in wanted if gates.get(gate.name) is False]
        for gate in missing:
            conclude, fix = fail if gate is _BASIC else warn, "turn it on in the kubelet's featureGates"
            yield conclude(f"{who}: {gate.name} is off, so {gate.cost}", fix, (node,))
        if not missing:
            yield ok(f"{who}: {_DRA} is on", nodes=(node,))
