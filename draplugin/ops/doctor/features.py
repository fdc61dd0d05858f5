"""The API versions and feature gates, and what each missing one costs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from draplugin.cluster.features import COUNTERS_CRASH, crashes_on_counters, version
from draplugin.ops.doctor.model import Check, Facts, Result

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
        yield Check("api", Result.FAIL, f"{server} serves no resource.k8s.io version that draplugin speaks", fix)
    elif "v1" in facts.api_versions:
        yield Check("api", Result.OK, f"{server} serves resource.k8s.io {', '.join(facts.api_versions)}")
    else:
        detail = f"{server} serves resource.k8s.io {', '.join(facts.api_versions)}, so manifests for v1 are refused"
        fix = f"write claims for {facts.api_versions[0]}; with 'helm template', set resourceApiVersion to it"
        yield Check("api", Result.WARN, detail, fix)


def server_gates(facts: Facts) -> Iterator[Check]:
    minor = facts.server_minor
    for gate in _OF_THE_SERVER:
        name, is_on = f"gate/{gate.name}", _is_on(gate, minor, facts.server_gates)
        is_needed = gate is _BASIC or (bool(gate.needed_by) and facts.needs(gate.needed_by))
        if is_on:
            yield Check(name, Result.OK, "on in the API server")
        elif is_on is None:
            usual = "on" if minor >= gate.on_by_default else "off"
            detail = f"the server's metrics cannot be read; {usual} by default, and without it {gate.cost}"
            yield Check(name, Result.UNKNOWN, detail, "look at kube-apiserver's --feature-gates")
        else:
            fix = f"set --feature-gates={gate.name}=true on the control plane and the kubelets"
            yield Check(
                name,
                Result.FAIL if is_needed else Result.WARN,
                f"off, so {gate.cost}" + ("; the install's values need it" if is_needed and gate.needed_by else ""),
                fix if minor >= gate.since else f"it needs Kubernetes 1.{gate.since}",
            )


def scheduler_version(facts: Facts) -> Iterator[Check]:
    if facts.needs("DYNAMIC_MIG") and crashes_on_counters(version(facts.server_version)):
        yield Check("scheduler", Result.FAIL, f"dynamicMig is off, since {COUNTERS_CRASH}", "upgrade the control plane")


def kubelet_gates(facts: Facts) -> Iterator[Check]:
    name = "kubelet-gates"
    for node, gates in facts.kubelet_gates.items():
        who = f"{node} (one node is asked for each kubelet version)"
        if not gates:
            fix = f"on the node, look for {_DRA} in the kubelet's featureGates; it is on by default from 1.34"
            yield Check(name, Result.UNKNOWN, f"{who}: the kubelet's metrics cannot be read", fix, (node,))
            continue
        # A gate that is off in the API server too has been reported there.
        wanted = [gate for gate in (_BASIC, _HEALTH) if gate is _BASIC or facts.server_gates.get(gate.name)]
        missing = [gate for gate in wanted if gates.get(gate.name) is False]
        for gate in missing:
            result, fix = Result.FAIL if gate is _BASIC else Result.WARN, "turn it on in the kubelet's featureGates"
            yield Check(name, result, f"{who}: {gate.name} is off, so {gate.cost}", fix, (node,))
        if not missing:
            yield Check(name, Result.OK, f"{who}: {_DRA} is on", nodes=(node,))


def _is_on(gate: Gate, minor: int, gates: Mapping[str, bool]) -> bool | None:
    if gate.name in gates and minor >= gate.since:
        return gates[gate.name]
    if minor < gate.since:
        return False
    # A gate is removed some versions after it was locked on.
    return True if gates else None
