"""Finds the nodes to ask, and the claims that name their answers' holders. It only reads."""

from dataclasses import dataclass, replace

from draplugin.cluster.api import Api
from draplugin.cluster.claims import results_of
from draplugin.cluster.types import Pod, ResourceClaim
from draplugin.errors import Problem
from draplugin.ops.top.ask import Progress, ask_nodes
from draplugin.ops.top.model import Top, held_by, join
from draplugin.ops.uninstall.helm import driver_name_of
from draplugin.ops.view.components import is_component, role_of
from draplugin.ops.view.objects import name_of
from draplugin.ops.view.snapshot import OURS, Lister, collection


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
        answers = ask_nodes(api, drivers, seconds, progress)
        # They are listed last, so that every claim that a node has named is among them.
        claims = lister.dra("resourceclaims")
        return replace(join(answers, _by_uid(claims)), may_list_claims=not lister.forbidden)

    claims = lister.dra("resourceclaims", scope.holders_namespace)
    if lister.forbidden:
        raise Problem(f"you may not list the ResourceClaims of namespace {scope.holders_namespace}: check -n")
    nodes = {each["pool"] for claim in claims for each in results_of(claim) if each["driver"] == scope.driver_name}
    if scope.node or scope.node_selector:
        nodes &= drivers.keys()
    top = join(ask_nodes(api, {node: drivers.get(node, []) for node in nodes}, seconds, progress), _by_uid(claims))
    return replace(top, devices=held_by(top.devices, lambda holder: holder.namespace == scope.holders_namespace))


def _by_uid(claims: list[ResourceClaim]) -> dict[str, ResourceClaim]:
    return {claim["metadata"]["uid"]: claim for claim in claims}


def _drivers_by_node(api: Api, scope: Scope) -> dict[str, list[Pod]]:
    """A node that has only a shim is listed with no pod."""
    lister, drivers = Lister(api), dict[str, list[Pod]]()
    query = OURS | ({"fieldSelector": f"spec.nodeName={scope.node}"} if scope.node else {})
    for pod in lister.items(collection("api/v1", "pods", scope.driver_namespace), query, is_component):
        if driver_name_of([pod]) == scope.driver_name and (node := pod["spec"].get("nodeName")):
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
