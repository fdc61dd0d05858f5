"""Why a pod waits although some nodes have the devices for it, at the latest once their holders have gone."""

from dataclasses import dataclass
from functools import cached_property

from draplugin.ops.text import some
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.by_verdict import only_the_verdict
from draplugin.ops.why.nodes import NodeChoice
from draplugin.ops.why.obstacles import held, held_somewhere, nearest_allocation
from draplugin.ops.why.requests import wish
from draplugin.ops.why.scheduler.placement import Outcome, When
from draplugin.ops.why.scheduler.verdict import Verdict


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
        wanted = (free_devices, room)
        return [
            name for name in self.names if (name in self._now.allocations, name not in self.nodes.crowded) == wanted
        ]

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
            causes.append(
                Cause(Code.NOT_DRA, f"No claim keeps it off {names}. The scheduler says: {self.verdict.text}")
            )
        elif self._free:
            causes.append(only_the_verdict(self.verdict, f"by its own rules it fits on {names}"))
        if crowded := self._with(free_devices=True, room=False):
            causes.append(self.nodes.why_not(crowded))
        return causes

    def _holders(self) -> list[Cause]:
        """A holder is named only on a node that is sure to take the pod without it."""
        placement, full = self.nodes.placement, self._with(free_devices=False, room=True)
        found = nearest_allocation(placement, full) if self._in_doubt <= 0 else None
        lacking_both = self._with(free_devices=False, room=False)
        if found := found or nearest_allocation(placement, lacking_both, self.nodes.has_room_without):
            return [held(placement, *found, has_priority=self.nodes.context.pod["spec"].get("priority", 0) > 0)]
        if len(full) > self._in_doubt > 0:
            return [held_somewhere(placement, full, self._in_doubt, self.verdict.text)]
        return []
