"""What the process in front does with the kubelet's calls: release here, and pass the rest on.

The kubelet retries a failed prepare only after a minute, so a prepare is held while a driver may come back.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import Claim, Outcome
from draplugin.errors import NoAnswer, Problem
from draplugin.kubelet.siblings import Siblings
from draplugin.shim.health import HealthRelay
from draplugin.shim.tally import Tally
from draplugin.timing import Deadline

log = logging.getLogger(__name__)


class Relay:
    def __init__(
        self, checkpoint: Checkpoint, siblings: Siblings, why_no_driver: Callable[[], str | None], patience: float
    ) -> None:
        self._checkpoint = checkpoint
        self._siblings = siblings
        self._why_no_driver = why_no_driver
        self.health = HealthRelay(siblings, patience).stream
        self.tally = Tally()

    def release(self, claim: Claim) -> None:
        with self.tally.timing("unprepare"):
            self._checkpoint.release(claim.uid)
        self.tally.add("unprepare", "ok")
        log.info("released claim %s", claim)

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, Outcome]:
        with self.tally.timing("prepare"):
            outcomes = self._hold_and_pass_on(claims, deadline)
        for outcome in outcomes.values():
            self.tally.add("prepare", "error" if outcome.error else "ok")
        return outcomes

    def _hold_and_pass_on(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, Outcome]:
        outcomes: dict[str, Outcome] = {}
        held = []
        for claim in claims:
            try:
                claim.check()
                if not deadline.listening():
                    # Its release may have come and gone, and then nobody would remove a hold.
                    raise Problem("the kubelet stopped waiting for this prepare")
                self._checkpoint.hold(claim.uid)
                held.append(claim)
            except Problem as problem:
                outcomes[claim.uid] = refuse(claim, problem)
        try:
            return outcomes | (self._pass_on(held, deadline) if held else {})
        except Problem as problem:
            return outcomes | {claim.uid: refuse(claim, problem) for claim in held}

    def _pass_on(self, claims: list[Claim], deadline: Deadline) -> dict[str, Outcome]:
        while True:
            if reason := self._why_no_driver():
                raise Problem(reason)
            if driver := self._siblings.active_driver():
                with suppress(NoAnswer):
                    # A little less than our own time, so that the kubelet hears why and not just "timeout".
                    return self._siblings.caller(driver).prepare(claims, deadline.remaining() * 0.95)
            if not deadline.wait(0.05):
                raise Problem("the draplugin driver on this node did not answer in time: see its pod's log")


def refuse(claim: Claim, problem: Problem) -> Outcome:
    log.warning("cannot prepare claim %s: %s", claim, problem)
    return Outcome(error=str(problem))
