"""How a prepare waits. It gives up at the kubelet's deadline, at an unprepare, and when another driver takes over."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from draplugin.claims.holds import OpenHold, Unprepared
from draplugin.claims.model import Claim
from draplugin.errors import Busy, NotActive, Problem
from draplugin.timing import Deadline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrepareCall:
    claim: Claim
    hold: OpenHold
    deadline: Deadline
    closing: threading.Event

    def retry_while_busy(self, action: Callable[..., None], *arguments: object, interval: float = 0.5) -> None:
        said = ""
        while True:
            try:
                return action(*arguments)
            except Busy as busy:
                if said != (said := str(busy)):
                    log.info("claim %s is waiting: %s", self.claim, said)
                self.wait(interval, otherwise=busy)

    def wait(self, seconds: float, *, otherwise: Problem) -> None:
        if not self.deadline.wait(seconds):
            raise otherwise
        if self.closing.is_set():
            raise NotActive
        if self.hold.is_gone():
            raise Unprepared
