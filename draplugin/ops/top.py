"""`draplugin top`: asks each node for its GPUs' usage, and names the pods that hold them. It only reads.

It asks through the API server's pod proxy. That is one GET for a node, which its driver answers from memory. An exec
would start a Python process on each.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from http import HTTPStatus

import msgspec
import urllib3

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.claims import consumers_of, results_of
from draplugin.cluster.connection import MOST_CONNECTIONS
from draplugin.cluster.types import Pod, ResourceClaim
from draplugin.driver.reports import USAGE_PATH, DeviceUsage, HolderUsage, NodeUsage
from draplugin.errors import Problem
from draplugin.ops.text import naturally
from draplugin.ops.threads import concurrently
from draplugin.ops.view.components import OURS, Component, driver_name_of, is_component, role_of, setting_of
from draplugin.ops.view.objects import has_ended, name_of, status_of
from draplugin.ops.view.snapshot import Lister, collection
from draplugin.ops.why.requests import extended_limits

# Called with how many nodes are done, and how many there are.
Progress = Callable[[int, int], None]

_PROBE_PORT = "8081"


@dataclass(frozen=True)
class Holder:
    usage: HolderUsage
    # Both are None if the claim has been deleted, or may not be listed.
    namespace: str | None = None
    claim: str | None = None
    pods: tuple[str, ...] = ()

    def is_idle_for(self, seconds: float) -> bool | None:
        """None if that cannot be told: NVML has no figure, or nobody has watched for that long."""
        usage = self.usage
        if usage.held_seconds < seconds:
            return False
        if usage.idle_seconds is None:
            return None
        if usage.idle_seconds >= seconds:
            return True
        return None if usage.idle_is_lower_bound else False


@dataclass(frozen=True)
class Device:
    node: str
    usage: DeviceUsage
    holders: tuple[Holder, ...]

    def as_json(self) -> dict[str, object]:
        holders = [
            {"namespace": each.namespace, "claim": each.claim, "pods": each.pods} | asdict(each.usage)
            for each in self.holders
        ]
        return {"node": self.node} | vars(self.usage) | {"holders": holders}


@dataclass(frozen=True)
class Silence:
    """Why a node gave no figures."""

    # With nothing in it that is particular to the node, so that nodes with one reason can be listed together.
    reason: str
    may_be_firewall: bool = False


@dataclass(frozen=True)
class Top:
    devices: list[Device]
    # By node.
    unanswered: dict[str, Silence]
    nodes_asked: int
    may_list_claims: bool = True


def _join(
    answers: Mapping[str, NodeUsage | Silence], claims: Iterable[ResourceClaim], plugin_pods: Iterable[Pod]
) -> Top:
    """`answers` are by node."""
    by_uid = {claim["metadata"]["uid"]: claim for claim in claims}
    pods_by_uid = {pod["metadata"]["uid"]: pod for pod in plugin_pods}

    def named(usage: HolderUsage) -> Holder:
        if pod := pods_by_uid.get(usage.pod_uid):
            return Holder(usage, pod["metadata"]["namespace"], None, (name_of(pod),))
        if (claim := by_uid.get(usage.claim_uid)) is None:
            return Holder(usage)
        pods = tuple(pod["name"] for pod in consumers_of(claim))
        return Holder(usage, claim["metadata"]["namespace"], claim["metadata"]["name"], pods)

    top = Top([], {}, len(answers))
    for node in sorted(answers, key=naturally):
        if isinstance(answer := answers[node], Silence):
            top.unanswered[node] = answer
        else:
            for usage in answer.devices:
                # A monitor has admin access to every GPU, and takes nothing from anyone.
                holders = (named(holder) for holder in usage.holders if holder.access != "admin")
                top.devices.append(Device(node, usage, tuple(holders)))
    return top


def held_by(devices: list[Device], is_wanted: Callable[[Holder], bool]) -> list[Device]:
    """The devices that have such a holder, with only those holders."""
    narrowed = (replace(device, holders=tuple(filter(is_wanted, device.holders))) for device in devices)
    return [device for device in narrowed if device.holders]


SORT_KEYS: dict[str, Callable[[Device], float | None]] = {
    "use": lambda device: device.usage.utilization,
    "memory": lambda device: device.usage.memory_used_bytes,
    "power": lambda device: device.usage.power_watts,
    "temperature": lambda device: device.usage.temperature_celsius,
    "held": lambda device: max((each.usage.held_seconds for each in device.holders), default=None),
    "idle": lambda device: max(
        (each.usage.idle_seconds for each in device.holders if each.usage.idle_seconds is not None), default=None
    ),
}


def highest_first(devices: list[Device], key: str) -> list[Device]:
    """Those that lack the figure come last."""
    return sorted(devices, key=lambda device: 1 if (value := SORT_KEYS[key](device)) is None else -value)


@dataclass(frozen=True, kw_only=True)
class Scope:
    driver_name: str
    # None means any, in each of these.
    driver_namespace: str | None = None
    node: str | None = None
    node_selector: str | None = None
    holders_namespace: str | None = None


def read_top(api: Api, scope: Scope, seconds: float, progress: Progress) -> Top:
    """`seconds` is how long each node may take."""
    drivers, lister = _drivers_by_node(api, scope), Lister(api)
    if scope.holders_namespace is None:
        answers = _ask_nodes(api, drivers, seconds, progress)
        # They are listed last, so that every claim that a node has named is among them.
        claims = lister.dra("resourceclaims")
        devices = (device for answer in answers.values() if isinstance(answer, NodeUsage) for device in answer.devices)
        pods = _plugin_pods(api, None) if any(holder.pod_uid for device in devices for holder in device.holders) else []
        return replace(_join(answers, claims, pods), may_list_claims=not lister.forbidden)

    claims = lister.dra("resourceclaims", scope.holders_namespace)
    if lister.forbidden:
        raise Problem(f"you may not list the ResourceClaims of namespace {scope.holders_namespace}: check -n")
    nodes = {each["pool"] for claim in claims for each in results_of(claim) if each["driver"] == scope.driver_name}
    pods = _plugin_pods(api, scope.holders_namespace)
    nodes |= {pod["spec"]["nodeName"] for pod in pods} & drivers.keys()
    if scope.node or scope.node_selector:
        nodes &= drivers.keys()
    top = _join(_ask_nodes(api, {node: drivers.get(node, []) for node in nodes}, seconds, progress), claims, pods)
    return replace(top, devices=held_by(top.devices, lambda holder: holder.namespace == scope.holders_namespace))


def _plugin_pods(api: Api, namespace: str | None) -> list[Pod]:
    """Those that may have a GPU from a device plugin."""

    def may_have_one(pod: Pod) -> bool:
        is_placed = bool(pod["spec"].get("nodeName")) and not has_ended(pod)
        return is_placed and any(extended_limits(pod)) and not status_of(pod).get("extendedResourceClaimStatus")

    return Lister(api).items(collection("api/v1", "pods", namespace), keep=may_have_one)


def _drivers_by_node(api: Api, scope: Scope) -> dict[str, list[Pod]]:
    """A node that has only a shim is listed with no pod."""
    lister, drivers = Lister(api), dict[str, list[Pod]]()
    query = OURS | ({"fieldSelector": f"spec.nodeName={scope.node}"} if scope.node else {})
    for pod in lister.items(collection("api/v1", "pods", scope.driver_namespace), query, is_component):
        if driver_name_of(pod) == scope.driver_name and (node := pod["spec"].get("nodeName")):
            pods = drivers.setdefault(node, [])
            if role_of(pod) == "driver":
                pods.append(pod)
    if lister.forbidden:
        if scope.driver_namespace:
            raise Problem(f"you may not list pods in namespace {scope.driver_namespace}: ask for that permission")
        raise Problem("you may not list pods in all namespaces: give the driver's namespace with --driver-namespace")
    if scope.node and not drivers:
        raise Problem(f"node {scope.node} has no driver or shim of {scope.driver_name}: check --node")
    if scope.node_selector:
        chosen = set(map(name_of, api.items("/api/v1/nodes", {"labelSelector": scope.node_selector})))
        return {node: pods for node, pods in drivers.items() if node in chosen}
    return drivers


def _ask_nodes(
    api: Api, drivers: Mapping[str, Sequence[Pod]], seconds: float, progress: Progress
) -> dict[str, NodeUsage | Silence]:
    """`drivers` has each node's driver pods."""

    def ask(node: str) -> tuple[str, NodeUsage | Silence]:
        return node, _ask_node(api, drivers[node], seconds)

    answers = {}
    progress(0, len(drivers))
    for node, answer in concurrently([partial(ask, node) for node in drivers], MOST_CONNECTIONS):
        answers[node] = answer
        progress(len(answers), len(drivers))
    return answers


def _ask_node(api: Api, pods: Sequence[Pod], seconds: float) -> NodeUsage | Silence:
    """During a rollout a node has two drivers, of which only the active one has figures."""
    best_first = sorted(pods, key=lambda pod: Component(pod).rank)
    if not best_first:
        return Silence("it has no driver pod")
    if not (best := Component(best_first[0])).is_running:
        return Silence(f"its driver is {best.label}")
    silences = []
    for pod in (pod for pod in best_first if Component(pod).is_running):
        if isinstance(answer := _ask_pod(api, pod, seconds), NodeUsage):
            return answer
        silences.append(answer)
    return Silence("; ".join(dict.fromkeys(silence.reason for silence in silences)), silences[0].may_be_firewall)


def _ask_pod(api: Api, pod: Pod, seconds: float) -> NodeUsage | Silence:
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    port = setting_of([pod], "PROBE_PORT") or _PROBE_PORT
    try:
        path = f"/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy{USAGE_PATH}"
        page = api.text(path, {"key": pod["metadata"]["uid"]}, seconds=seconds)
        usage = msgspec.json.decode(page, type=NodeUsage)
        return usage if usage.devices else Silence(usage.why_none or "its driver has no GPUs")
    except msgspec.DecodeError:
        return Silence("its answer cannot be read")
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            raise Problem(f"{error}: top needs the right to get pods/proxy in namespace {namespace}") from error
        return _silence(error, name, seconds)


def _silence(error: ApiError, pod: str, seconds: float) -> Silence:
    if isinstance(error.__cause__, urllib3.exceptions.ReadTimeoutError):
        return Silence(f"no answer in {seconds:g} s", may_be_firewall=True)
    if error.status == HTTPStatus.UNAUTHORIZED:
        return Silence("its driver does not know its pod's UID: upgrade the chart along with the image")
    if error.status == HTTPStatus.NOT_FOUND:
        # The API server's own 404 names the pod, and a driver's does not.
        is_gone = f'"{pod}"' in str(error)
        return Silence("its driver's pod has just gone" if is_gone else "its driver is too old to report usage")
    if error.status not in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT):
        return Silence(str(error))
    if "connection refused" in str(error):
        return Silence("its driver does not listen")
    return Silence("the API server cannot reach its driver's pod", may_be_firewall=True)
