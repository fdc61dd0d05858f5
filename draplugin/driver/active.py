"""Puts together all that only the active driver runs: prepares, health, remediation, publishing and reconciling.

Two drivers run side by side during a rollout, but only one is active. So the locks on claims and GPUs can be plain
in-process ones. An active driver starts from what is on disk, and keeps nothing in memory that the next one needs.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from draplugin.claims.cdi import remove_hooks
from draplugin.claims.model import Claim, DeviceHealth, PrepareResult
from draplugin.cluster.events import Event
from draplugin.driver.culprits import Culprits
from draplugin.driver.device_state import for_the_kubelet
from draplugin.driver.devices import gpu_of
from draplugin.driver.gpu_seconds import GpuSeconds
from draplugin.driver.idle_tests import IdleTests
from draplugin.driver.mps.monitor import MpsMonitor
from draplugin.driver.node_groups import Membership
from draplugin.driver.observer import NodeObserver
from draplugin.driver.prepare.checks import HealthCheck
from draplugin.driver.prepare.prepare import Preparer
from draplugin.driver.prepare.reconcile import Reconciler
from draplugin.driver.publish.events import HealthReporter
from draplugin.driver.publish.labels import NodeLabeller
from draplugin.driver.publish.publisher import Publisher
from draplugin.driver.publish.report import ReportWriter
from draplugin.driver.publish.stale_resources import StaleResources
from draplugin.driver.remediation.evict import Evictor
from draplugin.driver.remediation.history import HistoryWriter
from draplugin.driver.remediation.node_taint import AbandonedDrains
from draplugin.driver.remediation.reset import ResetController
from draplugin.driver.state import DriverContext, NodeState
from draplugin.driver.taints import Taints
from draplugin.driver.usage import UsageReporter
from draplugin.errors import NotActive, Problem
from draplugin.gpu.direct import GpuDirect
from draplugin.kubelet.checkpoint import tidy
from draplugin.kubelet.services import health_updates
from draplugin.loops import UNTIL_WOKEN, Loop, in_turn
from draplugin.plugin.service import refuse
from draplugin.timing import Deadline

log = logging.getLogger(__name__)


class ActiveDriver:
    """Make one only while holding the active lock."""

    def __init__(self, context: DriverContext) -> None:
        self._context = context
        self.state = state = NodeState(context)
        self._tidy()
        if hook := context.machine.shipped_hook:
            with suppress(OSError):
                hook.remove_unused(state.checkpoint.specs.hook_paths())

        self._mps_monitor = MpsMonitor(state)
        self.observer = observer = NodeObserver(state, self._mps_monitor)
        self.usage = UsageReporter(state, observer)
        self.gpu_seconds = GpuSeconds(state, observer)
        self.idle_tests = IdleTests(state, observer)
        self.history = HistoryWriter(state, observer)
        self.culprits = Culprits(state, observer)
        self.evictor = Evictor(state, observer)
        self.resets = ResetController(state, observer)
        evicts = context.health.evict and not context.health.dry_run
        taints = Taints(state.paths.driver_name, evicts, self.evictor.only_we_evict)
        self.publisher = Publisher(state, observer, taints)
        health_reporter = HealthReporter(state, observer)
        self._preparer = _preparer(state, HealthCheck(observer=observer, taints=taints), health_reporter.warn)
        self._prepares_in_flight = 0
        self._prepare_ended = threading.Condition()
        self._health_updated = threading.Condition()
        observer.changed.subscribe(self._wake_health_streams)

        # Each of these means that the snapshot may have changed, which wakes the loops.
        parts = (context.scanner, context.cache, context.overrides, state.monitor, state.hardware, state.resets)
        more = (state.restraint, state.dirty, self.evictor, self._mps_monitor)
        self._signals = [*(part.changed for part in (*parts, *more)), context.runtime.election.other_plugin_changed]
        self._undo_loop = Loop(
            "undoing the changes of unprepared claims", self._undo, longest_retry=5, wake_on=[observer.changed]
        )
        self._loops = [
            self._loop_on_the_node(),
            self._loop_in_the_cluster(health_reporter),
            self.publisher.loop,
            state.restraint.loop,
            self.evictor.loop,
            self.resets.loop,
            self.idle_tests.loop,
            self._mps_monitor.loop,
            Reconciler(self._preparer, context.scanner, wake_on=[observer.changed, context.cache.pods_changed]).loop,
            self._undo_loop,
        ]

    def _loop_on_the_node(self) -> Loop:
        """For the short steps that follow the node's state."""
        state, observer = self.state, self.observer
        steps = in_turn(
            self.culprits.step,
            observer.look,
            self.publisher.order.step,
            self.gpu_seconds.step,
            state.dirty.step,
            self.idle_tests.step,
            ReportWriter(state, observer).step,
            self.history.step,
        )
        signals = [observer.changed, observer.prepared, state.context.cache.pods_changed, state.monitor.sighted]
        return Loop("keeping the node's records", steps, longest_retry=1, wake_on=signals)

    def _loop_in_the_cluster(self, health_reporter: HealthReporter) -> Loop:
        """For the writes that may wait for each other, and that neither slices nor evictions may wait for."""
        steps = in_turn(
            health_reporter.step,
            AbandonedDrains(self.state).step,
            StaleResources(self.state, lambda: self.publisher.minds_stale_resources).step,
            NodeLabeller(self.state, self.observer).step,
            self.culprits.send_events,
        )
        signals = [self.observer.changed, health_reporter.warned, self.culprits.has_events]
        return Loop("reporting to the API server", steps, wake_on=signals)

    def start(self) -> None:
        for signal in self._signals:
            signal.subscribe(self.observer.changed.notify)
        for loop in (*self.state.monitor.loops, *self._loops):
            loop.start()

    def finish_changes(self) -> None:
        """Call this before `stop`. A reset or an undo can take minutes, and prepares go on meanwhile."""
        self.resets.stop()
        self.idle_tests.stop()
        self._undo_loop.stop()

    def stop(self) -> None:
        """Return once nothing more will be written, so that the next driver can take the active lock."""
        with self._prepare_ended:
            self._preparer.closing.set()
            self._prepare_ended.wait_for(lambda: self._prepares_in_flight == 0)
        for signal in self._signals:
            signal.unsubscribe(self.observer.changed.notify)
        self.evictor.stop()
        for loop in self._loops:
            loop.stop()
        self.state.monitor.stop()
        self._tidy()

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, PrepareResult]:
        with self._prepare_ended:
            if self._preparer.closing.is_set():
                raise NotActive
            self._prepares_in_flight += 1
        try:
            results = {claim.uid: self._prepare_one(claim, deadline) for claim in claims}
            self.observer.note_prepare(has_failed=any(result.error for result in results.values()))
            if self.publisher.order.follows_claims:
                self.observer.prepared.notify()
            return results
        finally:
            with self._prepare_ended:
                self._prepares_in_flight -= 1
                self._prepare_ended.notify()

    def _prepare_one(self, claim: Claim, deadline: Deadline) -> PrepareResult:
        try:
            result = PrepareResult(self._preparer.prepare(claim, deadline))
            self.gpu_seconds.note_prepared(claim)
            return result
        except NotActive:
            raise
        except Problem as problem:
            return refuse(claim, problem)
        except Exception as error:
            log.exception("preparing claim %s failed", claim)
            return PrepareResult(error=f"unexpected {error!r}: the driver's log has the details")

    def needs_leaving_gpus(self, group: Membership) -> bool:
        """Whether a GPU that the group does not have is still in use, or has something of ours to be undone."""
        if group.gpus == group.wanted:
            return False
        in_use = set(map(gpu_of, self.state.reservations.devices()))
        if not ((scan := self._context.scanner.latest) and scan.gpus):
            return bool(in_use)
        catalog, changed = self.state.names.catalog(scan), self.state.hardware.changes()
        return any(
            name in in_use
            or catalog.gpus[name].gpu.uuid in changed
            or self.state.mps.uses(name)
            or self.state.orphans.uses(name)
            for name in group.leaving(catalog)
        )

    def health(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        return health_updates(
            self._current_health, self._health_updated, lambda: listening() and not self._preparer.closing.is_set()
        )

    def _current_health(self) -> list[DeviceHealth] | None:
        if (snapshot := self.observer.snapshot()) is None:
            return None
        # Of the many possible MIG instances, the kubelet needs only those that a claim has.
        held = (snapshot.find(name) for name in self.state.reservations.devices() if gpu_of(name) != name)
        return [
            for_the_kubelet(each, self._context.settings.node_name) for each in (*snapshot.gpus, *filter(None, held))
        ]

    def _wake_health_streams(self) -> None:
        with self._health_updated:
            self._health_updated.notify_all()

    def _undo(self) -> float:
        if self._context.sharing.dynamic_mig:
            self._context.machine.fork_server.keep_running()
        scan = self._context.scanner.latest
        if scan and not self._context.overrides.latest.paused:
            self.state.hardware.undo_unwanted(scan, self.state.names.catalog(scan))
        return 0.5 if self.state.hardware.changes() else UNTIL_WOKEN

    def _tidy(self) -> None:
        with suppress(OSError):
            tidy(self.state.checkpoint)
            if (settings := self._context.settings).hook_dir not in (None, settings.paths.hooks):
                remove_hooks(settings.paths.hooks, but=self.state.checkpoint.specs.hook_paths())


def _preparer(state: NodeState, health: HealthCheck, warn: Callable[[Claim, Event], None]) -> Preparer:
    context = state.context
    return Preparer(
        checkpoint=state.checkpoint,
        reservations=state.reservations,
        orphans=state.orphans,
        hardware=state.hardware,
        claims=state.claims,
        scanner=context.scanner,
        names=state.names,
        conflicts=state.conflicts,
        health=health,
        node_name=context.settings.node_name,
        boot_id=context.boot_id,
        shares=context.sharing.shares if isinstance(context.sharing.shares, int) else None,
        mps=state.mps,
        mps_settings=context.mps,
        device_metadata=context.device_metadata,
        gpu_direct=GpuDirect(context.machine.host, context.machine.driver_root, context.machine.gpu_direct),
        cache=context.cache,
        warn=warn,
        check_clean=state.dirty.check,
    )
