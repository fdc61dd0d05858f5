"""Leaving without stranding a pod. It needs no API server, whose permissions may be gone by now.

A process leaves at once if a sibling stays. Otherwise it serves releases until the kubelet owes none.
"""

import logging
import random
import time
from collections.abc import Callable
from typing import Protocol

from draplugin.claims.model import Claim
from draplugin.kubelet.front import KUBELET_NOTICES_SECONDS, Front
from draplugin.kubelet.intercom import PING_SECONDS
from draplugin.kubelet.siblings import Flag, Siblings
from draplugin.logs import Notice
from draplugin.timing import wait_until

log = logging.getLogger(__name__)

# The heir may first have to wait out the pings of frozen siblings.
_HANDOVER_SECONDS = 3 * PING_SECONDS


class Leaver(Protocol):
    def left_alone(self) -> None:
        """No sibling stays, so this node should attract no more pods. May come many times."""

    def turn_off_the_lights(self) -> None:
        """Nothing is owed and nobody follows. Best effort, in bounded time; may come twice."""


def drain(siblings: Siblings, front: Front, owed: Callable[[], list[Claim]], leaver: Leaver) -> None:
    """Return when this process may exit."""
    waiting = Notice(log)
    while True:
        try:
            if reason := _may_leave(siblings, front, owed, leaver, waiting):
                log.info("leaving: %s", reason)
                return
        except OSError as error:
            waiting.say(f"staying, since it is in doubt whether this node still needs us: {error}")
            siblings.set(Flag.STAYING, True)
            front.resume()
        # The jitter parts two siblings that keep deferring to each other.
        time.sleep(random.uniform(0.2, 0.5))


def _may_leave(
    siblings: Siblings, front: Front, owed: Callable[[], list[Claim]], leaver: Leaver, waiting: Notice
) -> str | None:
    if _pass_the_duty(siblings, front):
        return "a sibling stays to answer the kubelet"
    if front.has_made_way():
        leaver.turn_off_the_lights()
        return "another plugin answers the kubelet"
    leaver.left_alone()
    if claims := owed():
        waiting.say(f"staying until these claims are released: {', '.join(map(str, claims))}", logging.INFO)
        return None
    return "the kubelet has no claim left to release" if _close_down(front, owed, leaver) else None


def _pass_the_duty(siblings: Siblings, front: Front) -> bool:
    heirs = [sibling for sibling in siblings.staying() if not sibling.has(Flag.IN_HOOK) and siblings.answers(sibling)]
    if not heirs:
        return False

    def an_heir_stays() -> bool:
        return any(heir.has(Flag.STAYING) for heir in heirs)

    # Lower our flag before the look that counts. Of two that leave together, at least one sees the other's down.
    siblings.set(Flag.STAYING, False)
    wait_until(lambda: not front.is_mine() or not an_heir_stays(), _HANDOVER_SECONDS)
    if an_heir_stays() and not front.is_mine():
        return True
    siblings.set(Flag.STAYING, True)
    return False


def _close_down(front: Front, owed: Callable[[], list[Claim]], leaver: Leaver) -> bool:
    leaver.turn_off_the_lights()
    front.deregister()
    # A pod that was already on its way can still start before the kubelet notices.
    if wait_until(owed, KUBELET_NOTICES_SECONDS, interval=0.1):
        front.resume()
        return False
    return True
