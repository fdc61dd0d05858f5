"""Which nodes a Pending pod may use, and what to say of those that it may not, or that offer nothing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from draplugin.cluster.claims import consumers_of
from draplugin.cluster.selectors import as_text
from draplugin.ops.text import draplugin, group_by, naturally, some
from draplugin.ops.view.components import ComponentState
from draplugin.ops.view.devices import Holder
from draplugin.ops.view.objects import labels_of, node_affinity
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.context import PodContext, node_down
from draplugin.ops.why.requests import driver_of, extended_resources
from draplugin.ops.why.scheduler.node_filters import (
    Exclusion,
    Filter,
    Requests,
    exclusion,
    has_rules_that_are_not_evaluated,
    requests_of_pod,
    shortage,
)
from draplugin.ops.why.scheduler.placement import Placement
from draplugin.ops.why.verdict import Verdict
from draplugin.reasons import Reason


@dataclass(frozen=True)
class NodeChoice:
    context: PodContext
    placement: Placement

    @cached_property
    def excluded(self) -> dict[str, Exclusion]:
        """Those that it could not use even if they were empty."""
        pod, claims, volumes = self.context.pod, self.placement.own_claims, self.context.volume_selectors
        nodes = self.context.snapshot.node.items()
        found = {name: exclusion(pod, claims, volumes, node) or self._shortage(name, ()) for name, node in nodes}
        return {name: each for name, each in found.items() if each}

    @cached_property
    def eligible(self) -> list[str]:
        snapshot = self.context.snapshot
        names = snapshot.node if snapshot.knows("nodes") else {d.node for d in snapshot.devices.values() if d.node}
        return sorted((name for name in names if name not in self.excluded), key=naturally)

    @cached_property
    def crowded(self) -> dict[str, Exclusion]:
        """The eligible ones on which other pods have left too little of a plain resource."""
        if not Verdict.of(self.context.pod).is_about_resources:
            return {}
        found = {name: self._shortage(name, self._pods_on(name).values()) for name in self.eligible}
        return {name: each for name, each in found.items() if each}

    def has_room_without(self, node: str, holders: Sequence[Holder]) -> bool:
        """Whether a crowded node is sure to take the pod once these have gone, and their CPU and memory with them."""
        leaving = {pod["uid"] for holder in holders for pod in consumers_of(holder.claim)}
        staying = (requests for uid, requests in self._pods_on(node).items() if uid not in leaving)
        is_in_doubt = has_rules_that_are_not_evaluated(self.context.pod)
        return not (is_in_doubt or self._shortage(node, staying))

    def why_not(self, nodes: list[str]) -> Cause:
        """Of these excluded or crowded nodes, it tells of those that come nearest."""
        exclusions = {name: self.excluded.get(name) or self.crowded[name] for name in sorted(nodes, key=naturally)}
        nearest = max(each.filter for each in exclusions.values())
        names = [name for name, each in exclusions.items() if each.filter == nearest]
        if nearest == Filter.DOWN:
            return next(node_down(self.context, names[0]))
        is_everywhere = len(nodes) == len(self.context.snapshot.node) or not self.placement.requests
        detail = "It may run on no node" if is_everywhere else "It may not run on the nodes that have its devices"
        nearest_first = sorted(exclusions, key=lambda name: -exclusions[name].filter)
        by_reason = group_by(nearest_first, lambda name: exclusions[name].reason)
        reasons = (f"{'each of ' if len(each) > 1 else ''}{some(each)} {reason}" for reason, each in by_reason.items())
        detail += f": {some(reasons, '; ')}."
        match nearest:
            case Filter.AFFINITY:
                fix = "kubectl get nodes --show-labels"
                return Cause(Code.NOT_DRA, f"{detail} {self._labels(names)} Compare:", fix)
            case Filter.VOLUME:
                return Cause(Code.NOT_DRA, f"{detail} Where each volume is, is shown by:", "kubectl describe pv")
            case Filter.CORDON:
                return Cause(Code.NOT_DRA, f"{detail} When its maintenance is over:", f"kubectl uncordon {names[0]}")
        advice = {Filter.TAINT: "Tolerate it, or see why it is there:", Filter.RESOURCES: "Request less, or compare:"}
        return Cause(Code.NOT_DRA, f"{detail} {advice.get(nearest, 'Compare:')}", f"kubectl describe node {names[0]}")

    def _labels(self, nodes: list[str]) -> str:
        terms = node_affinity(self.context.pod).get("nodeSelectorTerms") or []
        required = [each for term in terms for each in term.get("matchExpressions") or []]
        equal = self.context.pod["spec"].get("nodeSelector") or {}
        fields = [each for term in terms for each in term.get("matchFields") or []]
        wants = [*(f"{key}={value}" for key, value in equal.items()), *map(as_text, [*required, *fields])]
        labels = [labels_of(self.context.snapshot.node[name]) for name in nodes]
        keys = [*equal, *(each["key"] for each in required)]
        have = (some(f"{key}={each[key]}" for each in labels if key in each) or f"no label {key}" for key in keys)
        return f"It names {some(wants)}, and they have {some(have, '; ') or 'other names'}."

    def _pods_on(self, node: str) -> Mapping[str, Requests]:
        return self.context.snapshot.requests_by_node.get(node, {})

    def _shortage(self, node: str, others: Iterable[Requests]) -> Exclusion | None:
        found = self.context.snapshot.node.get(node)
        reason = shortage(self._requests, found, others, self._through_dra) if found else None
        return Exclusion(Filter.RESOURCES, reason) if reason else None

    @cached_property
    def _requests(self) -> Requests:
        return requests_of_pod(self.context.pod)

    @cached_property
    def _through_dra(self) -> dict[str, str]:
        return extended_resources(self.context.snapshot)


def silent_nodes(nodes: NodeChoice) -> tuple[list[Cause], list[Cause]]:
    """For the eligible nodes on which our driver has no slice: those that are paused, and the others."""
    snapshot, paused, others = nodes.context.snapshot, [], []
    classes = {request.device_class for request in nodes.placement.all_requests}
    for driver in sorted(snapshot.our_drivers.intersection(driver_of(snapshot.device_class[name]) for name in classes)):
        silent = {
            node: component
            for node in nodes.eligible
            if (component := snapshot.component(driver, node, "driver")).pod and not snapshot.slices_on(driver, node)
        }
        logged = {node: message for node in silent if (message := snapshot.why_no_slices.get((driver, node)))}
        if names := [node for node, message in logged.items() if message.reason == Reason.PAUSED]:
            detail = f"NVML is paused on {some(names)}, so no GPU is offered there. Once its maintenance is over:"
            paused.append(Cause(Code.NODE_PAUSED, detail, draplugin(f"gpu resume --node {names[0]}", driver)))
        states = [
            f"{node} ({logged[node].detail if node in logged else f'its driver is {component.label}'})"
            for node, component in silent.items()
            if node not in names and component.state != ComponentState.DRAINING
        ]
        if states:
            detail = f"No GPU is offered on {some(states, '; ')}, which may have what it asks for. See what is lacking:"
            others.append(Cause(Code.DRIVER_MISSING, detail, draplugin("doctor", driver)))
    return paused, others
