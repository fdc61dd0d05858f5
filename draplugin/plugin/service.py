"""Handles the kubelet's calls: an unprepare in this process, and a prepare or a health stream in the active driver.

The kubelet retries a failed prepare only after a minute. So a prepare waits here while the driver may yet come back.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import Claim, DeviceHealth, PrepareResult
from draplugin.errors import NoAnswer, Problem
from draplugin.plugin.health_relay import HealthRelay
from draplugin.plugin.peers import Peers
from draplugin.reasons import Reason, tagged
from draplugin.timing import Deadline

log = logging.getLogger(__name__)


class CallStats:
    """Counts nothing. With metrics on, plugin/metrics.py puts one in its place that does."""

    def timing(self, call: str) -> AbstractContextManager[object]:
        return nullcontext()

    def count(self, call: str, outcome: str) -> None:
        pass


class PluginService:
    def __init__(self, *, checkpoint: Checkpoint, peers: Peers, patience: float) -> None:
        self._checkpoint = checkpoint
        self._peers = peers
        self.health_relay = HealthRelay(peers, patience)
        self.stats = CallStats()
        # The shim sets this once the driver has been away for too long. Prepares are then refused without waiting.
        self.why_no_driver: str | None = None

    def unprepare(self, claim: Claim) -> None:
        """It needs only the claim's UID, waits for nothing and never fails, in the shim and in the driver alike.

        It only removes two files. The active driver notices later, frees the devices and undoes changes to their GPUs.
        """
        with self.stats.timing("unprepare"):
            self._checkpoint.unprepare(claim.uid)
        self.stats.count("unprepare", "ok")
        log.info("released claim %s", claim)

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, PrepareResult]:
        with self.stats.timing("prepare"):
            results = self._hold_and_forward(claims, deadline)
        for result in results.values():
            self.stats.count("prepare", "error" if result.error else "ok")
        return results

    def health(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        return self.health_relay.stream(listening)

    def _hold_and_forward(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, PrepareResult]:
        refused: dict[str, PrepareResult] = {}
        held = []
        for claim in claims:
            try:
                claim.check()
                if not deadline.listening():
                    # The claim may have been unprepared since, and then nobody would remove a new hold.
                    raise Problem("the kubelet stopped waiting for this prepare")
                self._checkpoint.hold(claim.uid)
                held.append(claim)
            except Problem as problem:
                refused[claim.uid] = refuse(claim, problem)
        try:
            return refused | (self._forward(held, deadline) if held else {})
        except Problem as problem:
            return refused | {claim.uid: refuse(claim, problem) for claim in held}

    def _forward(self, claims: list[Claim], deadline: Deadline) -> dict[str, PrepareResult]:
        """The call arrives at `Driver.prepare`, in this process or another."""
        while True:
            if reason := self.why_no_driver:
                raise Problem(reason)
            if driver := self._peers.active_driver():
                with suppress(NoAnswer):
                    # A little less than our own time, so that the kubelet gets the reason and not just a timeout.
                    return self._peers.client(driver).prepare(claims, deadline.remaining() * 0.95)
            if not deadline.wait(0.05):
                raise Problem("the draplugin driver on this node did not answer in time: see its pod's log")


def refuse(claim: Claim, problem: Problem) -> PrepareResult:
    log.warning("cannot prepare claim %s: %s", claim, tagged(str(problem), problem.reason or Reason.PREPARE_FAILED))
    return PrepareResult(error=tagged(str(problem), problem.reason))
