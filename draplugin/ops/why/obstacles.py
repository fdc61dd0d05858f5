"""Why a pod waits although some nodes have the devices for it: those are held, or have a fault."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from draplugin.cluster.quantity import quantity_text
from draplugin.ops.text import draplugin, some
from draplugin.ops.view.devices import Device, Holder, Key, key_of
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.availability import Candidate
from draplugin.ops.why.nodes import NodeChoice
from draplugin.ops.why.requests import driver_of, wish
from draplugin.ops.why.scheduler.allocator import Pick, is_in_doubt
from draplugin.ops.why.scheduler.placement import Outcome, Placement, When, devices_held
from draplugin.ops.why.verdict import Verdict, only_the_verdict

_MOST_NODES_COMPARED = 20


@dataclass(frozen=True)
class FittingNodes:
    nodes: NodeChoice
    verdict: Verdict
    names: list[str]

    def causes(self) -> list[Cause]:
        if self._now.undecided:
            return [only_the_verdict(self.verdict, next(iter(self._now.undecided.values())))]
        if self._free and self._in_doubt < 0:
            return [self._nothing_in_sight()]
        if causes := [*self._kept_from_free_devices(), *self._holders()]:
            return causes
        if full := self._with(free_devices=False, room=True):
            doubt = f"its devices on {some(full)} are held, but may not be all that keeps it away"
            return [only_the_verdict(self.verdict, doubt)]
        return [self.nodes.why_not(self.names)]

    @cached_property
    def _now(self) -> Outcome:
        return self.nodes.placement.on(self.names, When.NOW)

    def _with(self, *, free_devices: bool, room: bool) -> list[str]:
        """Room is enough CPU, memory and the like."""
        names = (name for name in self.names if (name in self._now.allocations) == free_devices)
        return [name for name in names if (name not in self.nodes.crowded) == room]

    @cached_property
    def _free(self) -> list[str]:
        return self._with(free_devices=True, room=True)

    @cached_property
    def _in_doubt(self) -> int:
        """How many nodes the scheduler has turned away by a rule that we do not evaluate, without saying which.

        The free nodes must be among those, or the pod would be on one of them. So these are the rest.
        """
        passed_our_rules = len(self.nodes.eligible) - len(self.nodes.crowded)
        return passed_our_rules - self.verdict.nodes_that_lacked_devices - len(self._free)

    def _nothing_in_sight(self) -> Cause:
        if self.nodes.context.snapshot.knows("resourceclaims"):
            doubt = f"by its own rules it fits on {some(self._free)}, unless that has only just changed"
            return only_the_verdict(self.verdict, doubt)
        asks = f"It asks for {wish(self.nodes.placement.requests)}."
        return Cause(Code.NO_FREE_DEVICE, f"{asks} Claims that you may not list hold them. Wait for those.")

    def _kept_from_free_devices(self) -> list[Cause]:
        causes, names = [], some(self._free)
        if self._free and self.verdict.nodes_that_lacked_devices:
            detail = f"No claim keeps it off {names}. The scheduler says: {self.verdict.text}"
            causes.append(Cause(Code.NOT_DRA, detail))
        elif self._free:
            causes.append(only_the_verdict(self.verdict, f"by its own rules it fits on {names}"))
        if crowded := self._with(free_devices=True, room=False):
            causes.append(self.nodes.why_not(crowded))
        return causes

    def _holders(self) -> list[Cause]:
        """A holder is named only on a node that is sure to take the pod without it."""
        placement, full = self.nodes.placement, self._with(free_devices=False, room=True)
        found = _nearest_allocation(placement, full) if self._in_doubt <= 0 else None
        lacking_both = self._with(free_devices=False, room=False)
        if found := found or _nearest_allocation(placement, lacking_both, self.nodes.has_room_without):
            return [_held(placement, *found, has_priority=self.nodes.context.pod["spec"].get("priority", 0) > 0)]
        if len(full) > self._in_doubt > 0:
            return [_held_somewhere(placement, full, self._in_doubt, self.verdict.text)]
        return []


def _nearest_allocation(
    placement: Placement, nodes: list[str], is_enough: Callable[[str, Sequence[Holder]], bool] = lambda *_: True
) -> tuple[str, list[Pick], list[Holder]] | None:
    """The node on which the fewest holders must go, what the pod would get there, and those holders."""
    allocations = placement.on(nodes, When.WITHOUT_HOLDERS).allocations
    costs = {node: devices_held(h for p in picks for h in p.candidate.holders) for node, picks in allocations.items()}
    compared = sorted(allocations.items(), key=lambda item: costs[item[0]])[:_MOST_NODES_COMPARED]
    found = ((node, *placement.without_fewest_holders(node, picks)) for node, picks in compared)
    enough = (each for each in found if each[2] and is_enough(each[0], each[2]))
    return min(enough, key=lambda each: devices_held(each[2]), default=None)


def _held(placement: Placement, node: str, picks: list[Pick], holders: list[Holder], *, has_priority: bool) -> Cause:
    count = len({name for holder in holders for name in holder.pods or [str(holder)]})
    advice = "Wait for that holder, or delete it." if count == 1 else f"Wait for those {count} holders, or delete them."
    advice += " Its priority does not help, since the scheduler does not preempt for devices." if has_priority else ""
    faulty = (each for pick in picks for each in placement.candidates(pick.request, node) if each.is_faulty)
    if out := some((_fault(placement, each) for each in faulty if each.surely_matches), "; "):
        advice += f" Besides, {out}."
    detail = (
        f"It asks for {wish(placement.requests)}, and {_what_is_left(placement, node, picks)}. "
        f"{_who_holds(placement, picks, holders)}. {advice} Every holder is listed by:"
    )
    return Cause(Code.NO_FREE_DEVICE, detail, _listing(placement, holders[0].result["driver"]))


def _held_somewhere(placement: Placement, nodes: list[str], closed: int, verdict: str) -> Cause:
    """Up to `closed` of these nodes would not take the pod anyway, and we cannot tell which."""
    detail = (
        f"It asks for {wish(placement.requests)}, and too few are free on {some(nodes)}. Another rule may keep it off "
        f"{closed} of these, so wait, and delete a holder only on a node that you know it may use. "
        f"The scheduler says: {verdict} Every holder is listed by:"
    )
    device_class = placement.snapshot.device_class[placement.requests[0][0].device_class]
    return Cause(Code.NO_FREE_DEVICE, detail, _listing(placement, driver_of(device_class) or ""))


def _listing(placement: Placement, driver: str) -> str:
    is_ours = driver in placement.snapshot.our_drivers
    return draplugin("status", driver) if is_ours else "kubectl get resourceclaims -A"


def faults(placement: Placement, allocations: Mapping[str, list[Pick]]) -> Cause | None:
    """For allocations that need a faulty device. None if there is no such allocation, or if a selector is in doubt."""

    def faulty(picks: list[Pick]) -> list[Candidate]:
        candidates = (replace(p.candidate, surely_matches=False) if is_in_doubt(p) else p.candidate for p in picks)
        return [candidate for candidate in candidates if candidate.is_faulty]

    def is_sure(picks: list[Pick]) -> bool:
        return all(pick.candidate.surely_matches or not pick.candidate.device.published for pick in picks)

    def doubts_and_faults(picks: list[Pick]) -> tuple[int, int]:
        return sum(not each.surely_matches for each in faulty(picks)), len(faulty(picks))

    if not (usable := [picks for picks in allocations.values() if faulty(picks) and is_sure(picks)]):
        return None
    picks = min(usable, key=doubts_and_faults)
    needed = sorted(faulty(picks), key=lambda candidate: candidate.obstacle != Code.GPU_UNHEALTHY)
    named = some((_fault(placement, candidate) for candidate in needed), "; ")
    detail = f"It asks for {wish(placement.requests)}, and too few can be had: {named}."
    if any(pick.candidate.holders for pick in picks):
        detail += " Some that it needs are held too, but freeing them is not enough."
    device = needed[0].device
    where = f"{device.gpu} --node {device.node}"
    match needed[0].obstacle:
        case Code.GPU_UNHEALTHY if not (device.published or "withdrawn" in device.note):
            advice = "It returns by itself once NVML finds it again, which may take a reboot. Its past is shown by:"
            return Cause(Code.GPU_UNHEALTHY, f"{detail} {advice}", draplugin(f"gpu history {where}", device.driver))
        case Code.GPU_UNHEALTHY:
            advice = "A repaired GPU returns by itself; to have it back with no repair:"
            return Cause(Code.GPU_UNHEALTHY, f"{detail} {advice}", draplugin(f"gpu clear {where}", device.driver))
        case Code.GPU_CORDONED:
            fix = draplugin(f"gpu uncordon {where}", device.driver)
            return Cause(Code.GPU_CORDONED, f"{detail} End the cordon:", fix)
    if device.note.get("pluginPods"):
        advice = "It is offered within seconds of that pod's end. Every holder is listed by:"
        return Cause(Code.NO_FREE_DEVICE, f"{detail} {advice}", draplugin("status", device.driver))
    if _is_withheld(device):
        return Cause(Code.DEVICE_TAINTED, f"{detail} Its state is shown by:", draplugin("status", device.driver))
    has_rules = placement.snapshot.taint_rules
    of_node = f" --field-selector spec.nodeName={device.node}" if device.node else ""
    fix = "kubectl get devicetaintrules -o yaml" if has_rules else f"kubectl describe resourceslices{of_node}"
    return Cause(Code.DEVICE_TAINTED, f"{detail} Remove the taint's cause, or tolerate it in the claim; see:", fix)


def _what_is_left(placement: Placement, node: str, picks: list[Pick]) -> str:
    usage, bookings = placement.availability.usage, [pick.candidate.booking for pick in picks]
    for budget, needed in bookings[0].capacity.items() if len(picks) == 1 else ():
        if needed > (left := max(usage.left(budget), 0)):
            amounts = f"{quantity_text(left)} of {quantity_text(budget.limit)} {budget.name}"
            return f"needs {quantity_text(needed)} where {budget.owner[2]} on {node} has {amounts} left"
    if any(booking.counters or booking.is_share for booking in bookings):
        return "too few are free"
    candidates = {each.booking.device: each for pick in picks for each in placement.candidates(pick.request, node)}
    free = sum(candidate.obstacle is None for candidate in candidates.values())
    if len(picks) == 1:
        return "none is free"
    if free >= len(picks):
        return f"the {free} that are free on {node} do not satisfy all of that together"
    counts = Counter(id(pick.request) for pick in picks).values()
    total = f"{' + '.join(map(str, counts))} = {len(picks)}" if len(counts) > 1 else len(picks)
    return f"needs {total} on one node. The nearest is {node}, with {free} of {len(candidates)} free"


def _who_holds(placement: Placement, picks: list[Pick], holders: list[Holder]) -> str:
    wanted = {pick.device for pick in picks}
    near = placement.holders_near(picks) | {id(holder) for pick in picks for holder in pick.candidate.holders}
    by_holder: dict[tuple[str, bool], list[Key]] = {}
    for holder in holders:
        overlaps = id(holder) in near and key_of(holder.result) not in wanted
        by_holder.setdefault((str(holder), overlaps), []).append(key_of(holder.result))

    def held_by(name: str, overlaps: bool, keys: list[Key]) -> str:
        last = placement.snapshot.devices[keys[-1]]
        devices = f"{some(key[2] for key in keys)} {f'on {last.node}' if last.node else f'in pool {last.pool}'}"
        verb = "is" if len(set(keys)) == 1 else "are"
        return f"{devices}{', which it would overlap,' if overlaps else ''} {verb} held by {name}"

    return some((held_by(*who, keys) for who, keys in by_holder.items()), "; ")


def _fault(placement: Placement, candidate: Candidate) -> str:
    device, name, asides = candidate.device, str(candidate.device), []
    gpu = placement.snapshot.devices.get((device.driver, device.pool, device.parent or ""))
    if gpu and (gpu.reason or gpu.cordon is not None) and (gpu.reason, gpu.cordon) == (device.reason, device.cordon):
        name, asides = str(gpu), ["the GPU of its MIG devices"]
    if not candidate.surely_matches:
        asides.append("which may match")
    name += f", {', '.join(asides)}," if asides else ""
    match candidate.obstacle:
        case Code.GPU_UNHEALTHY:
            return f"{name} is unhealthy ({device.reason})"
        case Code.GPU_CORDONED:
            return f"{name} is cordoned ({device.cordon or 'no reason given'})"
    if _is_withheld(device):
        return f"{name} is withheld ({device.reason})"
    return f"{name} has the taint {some(t['key'] for t in device.taints)}" if device.taints else f"{name} is withdrawn"


def _is_withheld(device: Device) -> bool:
    """Whether our driver keeps the device back and says why, as for a GPU that has not joined its fabric."""
    is_passing = any(taint["key"].endswith(("/starting", "/resetting")) for taint in device.taints)
    return bool(device.reason) and (not device.published or is_passing)
