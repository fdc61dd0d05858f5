"""Decides when a process that was told to stop may exit, so that no pod is left with nobody to unprepare its claims.

It may exit at once if a peer stays. Otherwise it keeps answering until the kubelet has unprepared every claim. None of
this uses the API server, since an uninstall may have removed our permissions by now.
"""

import logging
import random
import time
from typing import Protocol

from draplugin.claims.checkpoint import Checkpoint
from draplugin.kubelet.checkpoint import pending_unprepares
from draplugin.kubelet.protocol import PING_SECONDS
from draplugin.logs import ChangeLogger
from draplugin.plugin.election import KUBELET_NOTICES_SECONDS, Election
from draplugin.plugin.peers import Flag, Peers
from draplugin.timing import wait_until

log = logging.getLogger(__name__)

# The next leader may first have to wait for its pings of frozen peers to time out.
_HANDOVER_SECONDS = 3 * PING_SECONDS


class DrainHooks(Protocol):
    def no_peer_stays(self) -> None:
        """This is the node's last process, so the node should get no new pods. It may be called many times."""

    def final_cleanup(self) -> None:
        """No unprepare is pending, and no peer stays. It must return in bounded time, and may be called twice."""


def drain(*, peers: Peers, election: Election, checkpoint: Checkpoint, hooks: DrainHooks) -> None:
    """Return when this process may exit."""
    waiting = ChangeLogger(log)
    while True:
        try:
            if reason := _why_free_to_exit(peers, election, checkpoint, hooks, waiting):
                log.info("leaving: %s", reason)
                return
        except OSError as error:
            waiting.say(f"staying, since it is in doubt whether this node still needs us: {error}")
            peers.set(Flag.STAYING, True)
            election.resume()
        # Without the jitter, two draining peers could keep handing over to each other in step.
        time.sleep(random.uniform(0.2, 0.5))


def _why_free_to_exit(
    peers: Peers, election: Election, checkpoint: Checkpoint, hooks: DrainHooks, waiting: ChangeLogger
) -> str | None:
    if _hand_over(peers, election):
        return "another process stays to answer the kubelet"
    if election.has_yielded():
        hooks.final_cleanup()
        return "another plugin answers the kubelet"
    hooks.no_peer_stays()
    if claims := pending_unprepares(checkpoint):
        waiting.say(f"staying until these claims are released: {', '.join(map(str, claims))}", logging.INFO)
        return None
    return "the kubelet has no claim left to unprepare" if _deregister(election, checkpoint, hooks) else None


def _hand_over(peers: Peers, election: Election) -> bool:
    """True once a peer that stays has become the leader, or already was."""
    successors = [peer for peer in peers.staying() if not peer.has(Flag.IN_HOOK) and peers.answers(peer)]
    if not successors:
        return False

    def a_successor_stays() -> bool:
        return any(successor.has(Flag.STAYING) for successor in successors)

    # We clear our flag before we read theirs. So if two peers drain at once, at least one sees that the other is going.
    peers.set(Flag.STAYING, False)
    election.wait_for_decision()
    wait_until(lambda: not election.is_leader() or not a_successor_stays(), _HANDOVER_SECONDS)
    if a_successor_stays() and not election.is_leader():
        return True
    peers.set(Flag.STAYING, True)
    return False


def _deregister(election: Election, checkpoint: Checkpoint, hooks: DrainHooks) -> bool:
    """False if a new claim arrived meanwhile, in which case we are registering again."""
    hooks.final_cleanup()
    election.deregister()
    # A pod that was already scheduled can still start before the kubelet notices that we have gone.
    if wait_until(lambda: pending_unprepares(checkpoint), KUBELET_NOTICES_SECONDS, interval=0.1):
        election.resume()
        return False
    return True
