"""Ends the MPS control daemons of unprepared claims, and reports those of running claims that do not work."""

import logging
import time
from contextlib import suppress

from draplugin.cluster.events import Event
from draplugin.driver.state import NodeState
from draplugin.errors import Busy, Problem
from draplugin.loops import UNTIL_WOKEN, Loop, Signal
from draplugin.mps import closed_door
from draplugin.mps.daemon_dir import DaemonDir, Request

log = logging.getLogger(__name__)

_CONSEQUENCE = "CUDA processes that were using it have failed, and so have any that started while it was down"
_SECONDS_PER_EVENT = 10


class MpsMonitor:
    def __init__(self, state: NodeState) -> None:
        self._daemons = daemons = state.mps
        self._reservations = state.reservations
        self._recorder = state.recorder
        # What is wrong, by claim UID.
        self.troubles: dict[str, str] = {}
        self.changed = Signal()
        # By daemon: its trouble and its number of deaths as last reported, and when the next Event may be sent.
        self._reported: dict[DaemonDir, tuple[str | None, int]] = {
            home: (None, home.status().deaths) for home in daemons.requests()
        }
        self._quiet_until: dict[DaemonDir, float] = {}
        self.loop = Loop("watching the MPS control daemons", self._step, wake_on=[daemons.changed])

    def _step(self) -> float:
        self._daemons.end_unprepared()
        requests, troubles = self._daemons.requests(), {}
        for home, request in requests.items():
            if request.has_ended or not self._reservations.is_prepared(home.uid):
                continue
            try:
                with self._reservations.claim_lock(home.uid, 0):
                    trouble = self._daemons.why_not_working(home, request)
            except Busy:
                # A prepare has the lock, and may be waiting for the daemon's first start.
                trouble = self.troubles.get(home.uid)
            else:
                self._report(home, request, trouble)
            if trouble:
                troubles[home.uid] = trouble
                # The MPS pod does this too, but it may be what has died.
                with suppress(OSError), home.locked() as is_locked:
                    if is_locked and not home.is_running():
                        closed_door.close(home)
        self._reported = {home: each for home, each in self._reported.items() if home in requests}
        self._quiet_until = {home: each for home, each in self._quiet_until.items() if home in requests}
        if troubles != self.troubles:
            self.troubles = troubles
            self.changed.notify()
        return 0.5 if requests else UNTIL_WOKEN

    def _report(self, home: DaemonDir, request: Request, trouble: str | None) -> None:
        """The MPS pod restarts a dead daemon at once, so often only its count of deaths shows that one has died."""
        before = self._reported.get(home, (None, 0))
        # A death counts as reported only by the Event that follows the restart.
        now = (trouble, before[1] if trouble else home.status().deaths)
        if now == before or time.monotonic() < self._quiet_until.get(home, 0):
            return
        if trouble:
            event = Event("MPSDaemonDown", trouble, True, time.time())
        else:
            message = "the MPS control daemon works again"
            if has_died := now[1] > before[1]:
                message = f"the MPS control daemon died, and has been started again: {_CONSEQUENCE}"
            event = Event("MPSDaemonRestarted" if has_died else "MPSDaemonUp", message, has_died, time.time())
        self._quiet_until[home] = time.monotonic() + _SECONDS_PER_EVENT
        log.warning("claim %s: %s", request.claim, event.message)
        with suppress(Problem):  # It is tried again after the pause.
            self._recorder.pod_events(request.claim, event)
            self._reported[home] = now
