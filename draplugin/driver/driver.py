"""The driver process. It registers first, and then finds its GPUs and the API server in the background."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from draplugin.claims.folder import Folder
from draplugin.claims.model import Claim, DeviceHealth, Outcome
from draplugin.cluster.api import Api
from draplugin.cluster.slices import is_labelled_ours
from draplugin.cluster.view import NodeView
from draplugin.driver.offer import Sharing
from draplugin.driver.term import Term, Workplace
from draplugin.errors import NotActive
from draplugin.gpu.scanner import Machine, Scanner
from draplugin.health.monitor import HealthSettings
from draplugin.health.orders import OrderBook
from draplugin.kubelet.locks import lock_folder
from draplugin.kubelet.probes import serve_probes
from draplugin.kubelet.siblings import Flag, Role
from draplugin.logs import Notice
from draplugin.shim.endpoint import Endpoint, NodeSettings
from draplugin.timing import Deadline, Due, Loop, wait_until

log = logging.getLogger(__name__)

_WITHDRAW_SECONDS = 3
_UNDO_SECONDS = 15


class Driver:
    def __init__(
        self, settings: NodeSettings, health: HealthSettings, sharing: Sharing, machine: Machine, boot_id: str
    ) -> None:
        self._settings = settings
        self._health = health
        self._sharing = sharing
        self._machine = machine
        self._boot_id = boot_id
        self._endpoint = Endpoint(settings, Role.DRIVER, self._prepare, self._stream_health)
        self._order_book = OrderBook(Folder(settings.paths.state))
        self._orders = self._order_book.read()
        self._scanner = Scanner(machine, self._orders.paused, self._wake)
        self._view: NodeView | None = None
        self._term: Term | None = None
        self._active_lock: int | None = None
        self._succeeded = False
        self._foreign = self._endpoint.front.foreign
        self._notice = Notice(log)
        self._due = Due(30, settings.paths.state, settings.paths.run)
        self._duty = Loop("becoming the active driver", self._round)

    def run(self, stop: threading.Event) -> None:
        """Serve until `stop` is set, then drain."""
        endpoint = self._endpoint
        if port := self._settings.probe_port:
            serve_probes(port, {"/healthz": endpoint.why_not_alive, "/readyz": self._why_not_ready})
        if port := self._settings.metrics_port:
            from draplugin.driver.metrics import DriverMetrics
            from draplugin.shim.metrics import serve_metrics

            serve_metrics(port, endpoint, DriverMetrics(self._settings.paths, lambda: self._term).collect)
        endpoint.start()
        self._scanner.start()
        self._duty.start()
        stop.wait()
        endpoint.drain(self)
        self._duty.stop()
        self._end_term()
        self._scanner.stop()
        endpoint.close()

    def left_alone(self) -> None:
        if term := self._term:
            term.publisher.withdraw()

    def turn_off_the_lights(self) -> None:
        self._endpoint.release_the_rest()
        if term := self._term:
            term.publisher.withdraw()
            wait_until(lambda: not term.publisher.has_slices(), _WITHDRAW_SECONDS)
            wait_until(lambda: not term.hardware.changes(), _UNDO_SECONDS)

    def _prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, Outcome]:
        if term := self._term:
            return term.prepare(claims, deadline)
        raise NotActive

    def _stream_health(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        return term.health(listening) if (term := self._term) else iter(())

    def _take_orders(self) -> None:
        if (orders := self._order_book.read()) != self._orders:
            self._orders = orders
            self._scanner.pause(orders.paused)
            self._wake()

    def _wake(self) -> None:
        self._due.hurry()
        self._duty.wake()
        if term := self._term:
            term.wake()

    def _why_not_ready(self) -> str | None:
        if self._view and self._view.api.why_unauthorized:
            return self._view.api.why_unauthorized
        if term := self._term:
            return term.publisher.why_none or self._endpoint.why_not_working()
        # One that has made way is ready on its sibling's account. Which pod is the newer is not ours to know:
        # the old one's process may have restarted since, and a rollout must not wait for that.
        if self._succeeded and self._view and any(map(is_labelled_ours, self._view.slices)):
            return self._why_unfit()
        return self._why_unfit() or "waiting for the active driver to make way"

    def _why_unfit(self) -> str | None:
        scan = self._scanner.latest
        if scan is None or not scan.gpus:
            return "; ".join(scan.troubles) if scan else "waiting for NVML"
        if self._view is None:
            return "waiting for the API server"
        return self._view.api.why_unauthorized or self._view.why_incomplete()

    def _round(self) -> float:
        if not self._due.is_due() and self._foreign == self._endpoint.front.foreign:
            return 1
        delay = self._take_or_leave_the_duty()
        # Another driver's flags can change at any time.
        if self._term and not any(other.role == Role.DRIVER for other in self._endpoint.siblings.others()):
            self._due.done()
        return delay

    def _take_or_leave_the_duty(self) -> float:
        self._take_orders()
        if self._view is None:
            view = NodeView(
                Api(self._settings.kubeconfig, waits_out_throttling=False), self._settings.node_name, self._wake
            )
            view.start()
            self._view = view
        siblings = self._endpoint.siblings
        unfit = self._why_unfit()
        siblings.set(Flag.FIT, not unfit)
        siblings.set(Flag.UNAUTHORIZED, bool(self._view.api.why_unauthorized))
        # The newest driver takes over, but only once it is fit: a broken rollout leaves the old one at work.
        self._succeeded = any(other.has(Flag.FIT) and (unfit or other > siblings.me) for other in siblings.staying())
        if self._succeeded:
            self._end_term()
        elif self._term is None:
            self._begin_term(self._view)
        if self._term is None:
            self._notice.say(unfit and f"standing by: {unfit}", logging.INFO)
            return 1 if self._succeeded or unfit else 0.05
        if self._foreign != (foreign := self._endpoint.front.foreign):
            self._foreign = foreign
            self._term.wake()
        return 1

    def _begin_term(self, view: NodeView) -> None:
        if self._active_lock is None:
            self._active_lock = lock_folder(self._endpoint.checkpoint.folder)
        if self._active_lock is not None:
            self._term = Term(
                Workplace(
                    self._settings,
                    self._health,
                    self._sharing,
                    self._machine,
                    self._boot_id,
                    self._endpoint,
                    self._scanner,
                    view,
                    lambda: self._orders,
                )
            )
            self._term.wake()  # For what changed while it was starting.
            self._endpoint.siblings.set(Flag.ACTIVE, True)
            log.info("this is now the active driver")

    def _end_term(self) -> None:
        if term := self._term:
            self._term = None
            term.end()
            log.info("this is no longer the active driver")
        self._endpoint.siblings.set(Flag.ACTIVE, False)
        if self._active_lock is not None:
            os.close(self._active_lock)
            self._active_lock = None
