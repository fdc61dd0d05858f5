"""The shim process: it is the kubelet's plugin, and it watches whether the node still has a driver."""

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from draplugin.claims.model import Claim, DeviceHealth, PrepareResult
from draplugin.errors import NotActive, Problem
from draplugin.kubelet.checkpoint import pending_unprepares, tidy
from draplugin.logs import ChangeLogger
from draplugin.loops import UNTIL_WOKEN, Loop
from draplugin.names import NODE_TAINT_FILE, evicting_taint_key
from draplugin.plugin.peers import Flag, Role
from draplugin.plugin.probes import page_of, serve_probes
from draplugin.plugin.runtime import PluginRuntime
from draplugin.plugin.settings import NodeSettings
from draplugin.storage.flock import try_lock_dir
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import Deadline

log = logging.getLogger(__name__)


class Shim:
    def __init__(self, settings: NodeSettings, *, withdraws: bool = True) -> None:
        self._settings = settings
        self._withdraws = withdraws
        self._runtime = PluginRuntime(settings=settings, role=Role.SHIM)
        self._last_fit_driver = time.monotonic()
        self._driver_is_fit = self._driver_is_gone = self._driver_is_refused = False
        self._slices_withdrawn = self._node_is_clean = self._is_uninstalled = False
        self._state_log = ChangeLogger(log)
        self._slices_loop = Loop("withdrawing the node's slices", self._withdraw_if_no_driver, longest_retry=30)
        self.loops = [*self._runtime.loops, self._slices_loop, Loop("watching the driver", self._look_for_driver)]

    def run(self, wait_for_stop: Callable[[], object]) -> None:
        """Serve until told to stop, then drain."""
        runtime = self._runtime
        if port := self._settings.probe_port:
            checks = {"/healthz": runtime.why_not_alive, "/readyz": self._why_not_ready, "/retirable": self._why_needed}
            serve_probes(port, checks, {"/retirable": page_of(self._answer_retirer)}, self._settings.pod_uid)
        if port := self._settings.metrics_port:
            self.serve_metrics(port)
        runtime.listen(self)
        for loop in self.loops:
            loop.start()
        wait_for_stop()
        runtime.drain(self)
        runtime.close()

    def serve_metrics(self, port: int) -> None:
        from draplugin.plugin.metrics import serve_metrics

        serve_metrics(port, self._runtime)

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, PrepareResult]:
        raise NotActive

    def health(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        return iter(())

    def no_peer_stays(self) -> None:
        """Nothing to do: slices go once the driver has been away for long enough, drain or no drain."""

    def final_cleanup(self) -> None:
        self._runtime.unprepare_leftovers()
        self._tidy()
        self._runtime.remove_hooks()
        try:
            self._withdraw()
            self._clean_node()
        except Problem as problem:
            log.info("cannot clean up in the API, and the kubelet will remove any slices: %s", problem)

    def _why_no_driver(self) -> str | None:
        if not self._driver_is_gone:
            return None
        return (
            f"no {self._settings.paths.driver_name} driver is running on node {self._settings.node_name}, so "
            "claims can only be released: check the driver's pod, or install it again"
        )

    def _why_not_ready(self) -> str | None:
        runtime = self._runtime
        return (None if runtime.election.other_plugin else runtime.why_not_registered()) or runtime.why_not_working()

    def _answer_retirer(self) -> str | None:
        """It asks only after an uninstall."""
        if self._driver_is_gone and not self._is_uninstalled:
            self._is_uninstalled = True
            self._slices_loop.wake()
        return self._why_needed()

    def _why_needed(self) -> str | None:
        peers = self._runtime.peers
        newer = (other for other in peers.staying() if other.role == Role.SHIM and other > peers.me)
        if any(map(peers.answers, newer)):
            return None  # The shim of a newer install has taken over.
        if not self._driver_is_gone:
            return "a driver is, or was just, running"
        if not self._runtime.election.has_yielded() and (claims := pending_unprepares(self._runtime.checkpoint)):
            return f"these claims are not released yet: {', '.join(map(str, claims))}"
        return None

    def _look_for_driver(self) -> float:
        peers = self._runtime.peers
        drivers = [peer for peer in peers.others() if peer.role == Role.DRIVER]
        answering = [driver for driver in drivers if peers.answers(driver)]
        # A driver that keeps crashing before it is fit must not restart the clock each time.
        was_fit, self._driver_is_fit = self._driver_is_fit, any(driver.has(Flag.FIT) for driver in answering)
        if self._driver_is_fit or (was_fit and not drivers):
            self._last_fit_driver = time.monotonic()
        gone = not answering and time.monotonic() - self._last_fit_driver >= self._settings.patience
        was_gone, self._driver_is_gone = self._driver_is_gone, gone
        self._runtime.service.why_no_driver = reason = self._why_no_driver()
        self._state_log.say(reason)
        was_refused = self._driver_is_refused
        self._driver_is_refused = bool(answering) and all(driver.has(Flag.UNAUTHORIZED) for driver in answering)
        if self._driver_is_refused:
            if not was_refused:
                self._slices_loop.wake()
        elif answering:
            self._slices_withdrawn = self._node_is_clean = self._is_uninstalled = False
        elif gone and not was_gone:
            for frozen in drivers:
                peers.disconnect(frozen)  # This ends the prepares that are waiting for it.
            self._slices_loop.wake()
        if not drivers:
            self._tidy()
        return min(max(self._settings.patience / 4, 1), 5) if self._driver_is_fit else 0.5

    def _withdraw_if_no_driver(self) -> float:
        if self._driver_is_gone or self._driver_is_refused:
            self._withdraw()
        if self._is_uninstalled:
            self._clean_node()
        return 60 if self._driver_is_gone or self._driver_is_refused else UNTIL_WOKEN

    def _clean_node(self) -> None:
        """Nobody keeps the condition and the labels up to date any more, and others would go on acting on them."""
        if self._withdraws and not self._node_is_clean:
            from draplugin.shim.withdraw import remove_node_condition, remove_node_labels

            settings = self._settings
            remove_node_condition(settings.node_name, settings.kubeconfig)
            remove_node_labels(settings.node_name, settings.paths.driver_name, settings.kubeconfig)
            self._node_is_clean = True

    def _withdraw(self) -> None:
        settings = self._settings
        if self._withdraws and not self._slices_withdrawn:
            from draplugin.shim.withdraw import withdraw_slices  # It loads TLS, which a shim at rest has no need of.

            withdraw_slices(settings.node_name, settings.paths.driver_name, settings.kubeconfig)
            self._slices_withdrawn = True
            log.info("withdrew this node's ResourceSlices")
        if self._withdraws and (state := SafeDir(settings.paths.state)).stat(NODE_TAINT_FILE):
            from draplugin.shim.withdraw import remove_node_taint

            remove_node_taint(settings.node_name, evicting_taint_key(settings.paths.driver_name), settings.kubeconfig)
            state.remove(NODE_TAINT_FILE)
            log.info("removed the taint that the driver had left on this node")

    def _tidy(self) -> None:
        """With no driver about, nobody else would remove the records of unprepared claims."""
        checkpoint = self._runtime.checkpoint
        with suppress(OSError):
            if checkpoint.unheld() and (active_lock := try_lock_dir(checkpoint.folder)) is not None:
                try:
                    tidy(checkpoint)
                finally:
                    os.close(active_lock)


def serve_until_drained(
    settings: NodeSettings,
    *,
    withdraws: bool = True,
    at_least: float = 0,
    metrics_port: int | None = None,
) -> None:
    """Run a shim that expects no driver, and return after the last unprepare, or once a peer takes over."""
    settings = dataclasses.replace(settings, probe_port=None, metrics_port=None, patience=0)
    shim = Shim(settings, withdraws=withdraws)
    if metrics_port:
        with suppress(Problem):  # The drain matters more than its metrics.
            shim.serve_metrics(metrics_port)
    shim.run(lambda: time.sleep(at_least))
