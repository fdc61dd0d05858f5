"""The shim process: an endpoint, and a watch on whether there is still a driver behind it."""

import dataclasses
import logging
import os
import threading
import time
from contextlib import suppress

from draplugin.errors import Problem
from draplugin.kubelet.locks import lock_folder
from draplugin.kubelet.probes import serve_probes
from draplugin.kubelet.siblings import Flag, Role
from draplugin.logs import Notice
from draplugin.shim.endpoint import Endpoint, NodeSettings
from draplugin.timing import Loop

log = logging.getLogger(__name__)


class Shim:
    def __init__(self, settings: NodeSettings, *, withdraws: bool = True, in_hook: bool = False) -> None:
        self._settings = settings
        self._withdraws = withdraws
        self._endpoint = Endpoint(settings, Role.SHIM, why_no_driver=self._why_no_driver)
        self._endpoint.siblings.set(Flag.IN_HOOK, in_hook)
        self._in_hook = in_hook
        self._last_fit_driver = time.monotonic()
        self._driver_is_fit = self._driver_is_gone = self._driver_is_refused = False
        self._slices_withdrawn = False
        self._notice = Notice(log)
        self._watch = Loop("watching the driver", self._look_for_driver)
        self._cleaner = Loop("withdrawing the node's slices", self._stand_in_for_driver, longest_retry=30)

    def run(self, stop: threading.Event) -> None:
        """Serve until `stop` is set, then drain."""
        endpoint = self._endpoint
        if port := self._settings.probe_port:
            checks = {"/healthz": endpoint.why_not_alive, "/readyz": self._why_not_ready}
            serve_probes(port, checks | {"/retirable": self._why_needed})
        if port := self._settings.metrics_port:
            from draplugin.shim.metrics import serve_metrics

            serve_metrics(port, endpoint)
        endpoint.start()
        self._cleaner.start()
        self._watch.start()
        stop.wait()
        endpoint.drain(self)
        endpoint.close()
        if self._in_hook:  # Its process goes on.
            self._watch.stop()
            self._cleaner.stop()

    def left_alone(self) -> None:
        """Nothing to do: slices go once the driver has been away for long enough, drain or no drain."""

    def turn_off_the_lights(self) -> None:
        self._endpoint.release_the_rest()
        self._tidy()
        try:
            self._withdraw()
        except Problem as problem:
            log.info("leaving the node's slices for the kubelet to remove: %s", problem)

    def _why_no_driver(self) -> str | None:
        if not self._driver_is_gone:
            return None
        return (
            f"no {self._settings.paths.driver_name} driver is running on node {self._settings.node_name}, so "
            "claims can only be released: check the driver's pod, or install it again"
        )

    def _why_not_ready(self) -> str | None:
        endpoint = self._endpoint
        return (None if endpoint.front.foreign else endpoint.why_not_registered()) or endpoint.why_not_working()

    def _why_needed(self) -> str | None:
        siblings = self._endpoint.siblings
        newer = (other for other in siblings.staying() if other.role == Role.SHIM and other > siblings.me)
        if any(map(siblings.answers, newer)):
            return None  # Another release has taken over.
        if not self._driver_is_gone:
            return "a driver is, or was just, running"
        if not self._endpoint.front.has_made_way() and (claims := self._endpoint.owed()):
            return f"these claims are not released yet: {', '.join(map(str, claims))}"
        return None

    def _look_for_driver(self) -> float:
        siblings = self._endpoint.siblings
        drivers = [member for member in siblings.others() if member.role == Role.DRIVER]
        answering = [driver for driver in drivers if siblings.answers(driver)]
        # A driver that keeps crashing before it is fit must not restart the clock each time.
        was_fit, self._driver_is_fit = self._driver_is_fit, any(driver.has(Flag.FIT) for driver in answering)
        if self._driver_is_fit or (was_fit and not drivers):
            self._last_fit_driver = time.monotonic()
        gone = not answering and time.monotonic() - self._last_fit_driver >= self._settings.patience
        was_gone, self._driver_is_gone = self._driver_is_gone, gone
        self._notice.say(self._why_no_driver())
        was_refused = self._driver_is_refused
        self._driver_is_refused = bool(answering) and all(driver.has(Flag.UNAUTHORIZED) for driver in answering)
        if self._driver_is_refused:
            if not was_refused:
                self._cleaner.wake()
        elif answering:
            self._slices_withdrawn = False
        elif gone and not was_gone:
            for frozen in drivers:
                siblings.hang_up(frozen)  # This lets go of the prepares that it is sitting on.
            self._cleaner.wake()
        if not drivers:
            self._tidy()
        return min(max(self._settings.patience / 4, 1), 5) if self._driver_is_fit else 0.5

    def _stand_in_for_driver(self) -> float:
        if self._driver_is_gone or self._driver_is_refused:
            self._withdraw()
        return 60

    def _withdraw(self) -> None:
        settings = self._settings
        if self._withdraws and not self._slices_withdrawn:
            from draplugin.shim.withdraw import withdraw_slices  # It loads TLS, which a shim at rest has no need of.

            withdraw_slices(settings.node_name, settings.paths.driver_name, settings.kubeconfig)
            self._slices_withdrawn = True
            log.info("withdrew this node's ResourceSlices")

    def _tidy(self) -> None:
        """With no driver about, nobody else would remove the records of released claims."""
        checkpoint = self._endpoint.checkpoint
        with suppress(OSError):
            if checkpoint.unheld() and (active_lock := lock_folder(checkpoint.folder)) is not None:
                try:
                    self._endpoint.restore_holds()
                    checkpoint.tidy()
                finally:
                    os.close(active_lock)


def serve_until_drained(
    settings: NodeSettings, *, withdraws: bool = True, at_least: float = 0, in_hook: bool = False
) -> None:
    """Be a shim that expects no driver, and stays only for as long as it has to."""
    leave = threading.Event()
    timer = threading.Timer(at_least, leave.set)
    timer.daemon = True
    timer.start()
    settings = dataclasses.replace(settings, probe_port=None, metrics_port=None, patience=0)
    Shim(settings, withdraws=withdraws, in_hook=in_hook).run(leave)
