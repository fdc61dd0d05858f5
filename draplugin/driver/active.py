"""Puts together all that only the active driver runs: prepares, health, remediation, publishing and reconciling.

Two drivers run side by side during a rollout, but only one is active. So the locks on claims and GPUs can be plain
in-process ones. An active driver starts from what is on disk, and keeps nothing in memory that the next one needs.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from draplugin.claims.cdi import remove_hooks
from draplugin.claims.model import Claim, DeviceHealth, PrepareResult
from draplugin.cluster.claims import ClaimReader
from draplugin.cluster.events import EventRecorder
from draplugin.cluster.informer import NodeCache
from draplugin.driver.conflicts import Conflicts
from draplugin.driver.device_state import for_the_kubelet
from draplugin.driver.devices import DeviceNames, Sharing, gpu_of
from draplugin.driver.mps.config import MpsSettings
from draplugin.driver.mps.daemons import MpsDaemons
from draplugin.driver.mps.monitor import MpsMonitor
from draplugin.driver.node_groups import Membership
from draplugin.driver.observer import NodeObserver
from draplugin.driver.prepare.hardware import Hardware
from draplugin.driver.prepare.health_check import HealthCheck
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.prepare.prepare import Preparer
from draplugin.driver.prepare.reconcile import Reconciler
from draplugin.driver.prepare.reservations import Reservations
from draplugin.driver.publish.events import HealthReporter
from draplugin.driver.publish.kubelet_gate import KubeletGate
from draplugin.driver.publish.publisher import Publisher
from draplugin.driver.publish.report import ReportWriter
from draplugin.driver.remediation.evict import Evictor
from draplugin.driver.remediation.history import HistoryWriter
from draplugin.driver.remediation.node_taint import AbandonedDrains, EvictingTaint
from draplugin.driver.remediation.reset import ResetController
from draplugin.driver.taints import Taints
from draplugin.driver.usage import UsageReporter
from draplugin.errors import NotActive, Problem
from draplugin.gpu.configurator import ChangeHooks
from draplugin.gpu.model import ComputeMode
from draplugin.gpu.scanner import GpuScanner, Machine
from draplugin.health.monitor import HealthMonitor, HealthSettings
from draplugin.health.overrides import OverrideStore
from draplugin.health.resets import ResetStore
from draplugin.health.timeline import Timeline
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.kubelet.services import health_updates
from draplugin.plugin.runtime import PluginRuntime
from draplugin.plugin.service import refuse
from draplugin.plugin.settings import NodeSettings
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import Deadline, Loop

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DriverContext:
    """What a driver has whether or not it is the active one."""

    settings: NodeSettings
    health: HealthSettings
    sharing: Sharing
    machine: Machine
    boot_id: str
    runtime: PluginRuntime
    scanner: GpuScanner
    cache: NodeCache
    overrides: OverrideStore
    mps: MpsSettings = field(default_factory=MpsSettings)
    device_metadata: bool = True
    group: Membership = field(default_factory=Membership)
    # Whether its GPUs are fake, and those of another group are real.
    is_fake_beside_real: bool = False


@dataclass(frozen=True, kw_only=True)
class _DriverChangeHooks(ChangeHooks):
    monitor: HealthMonitor
    scanner: GpuScanner

    def keep_closed(self, uuid: str) -> AbstractContextManager[object]:
        return self.monitor.watchers.keep_closed(uuid)

    def compute_mode(self, uuid: str) -> int:
        return self.monitor.compute_modes.get(uuid, ComputeMode.DEFAULT)

    def minor_changed(self) -> None:
        self.scanner.look_again(urgently=True)

    def instance_destroyed(self, uuid: str, instance: int) -> None:
        self.monitor.forget_instance(uuid, instance)


class ActiveDriver:
    """Make one only while holding the active lock. Each part below calls only those that are made before it."""

    def __init__(self, context: DriverContext) -> None:
        self._context = context
        settings, runtime, scanner, cache = context.settings, context.runtime, context.scanner, context.cache
        paths, machine, state = settings.paths, context.machine, SafeDir(settings.paths.state)

        self.reservations = Reservations(runtime.checkpoint, read_kubelet_checkpoint(paths) or {})
        self._tidy()
        if machine.shipped_hook:
            with suppress(OSError):
                machine.shipped_hook.remove_unused(runtime.checkpoint.specs.hook_paths())

        self.claims = ClaimReader(cache.api, paths.driver_name, settings.node_name)
        self._names = DeviceNames(state)
        resets, timeline = ResetStore(SafeDir(paths.resets), context.boot_id), Timeline(SafeDir(paths.history))
        recorder = EventRecorder(cache.api, paths.driver_name, settings.node_name)
        conflicts = Conflicts(paths=paths, election=runtime.election, cache=cache)
        self._orphans = orphans = OrphanContainers(paths.kubelet_dir, machine.processes, state)
        self._mps = mps = MpsDaemons(
            paths=paths, reservations=self.reservations, orphans=orphans, is_enabled=context.mps.enabled
        )
        mps_monitor = MpsMonitor(daemons=mps, reservations=self.reservations, recorder=recorder)
        self._monitor = HealthMonitor(
            settings=context.health,
            machine=machine,
            folder=state,
            boot_id=context.boot_id,
            scanner=scanner,
            overrides=context.overrides,
        )
        self.hardware = Hardware(
            machine=machine,
            reservations=self.reservations,
            orphans=orphans,
            hooks=_DriverChangeHooks(monitor=self._monitor, scanner=scanner),
            mps=mps,
        )
        self.observer = observer = NodeObserver(
            monitor=self._monitor,
            hardware=self.hardware,
            reservations=self.reservations,
            conflicts=conflicts,
            cache=cache,
            names=self._names,
            sharing=context.sharing,
            resets=resets,
            auto_reset=context.health.auto_reset,
            mps=mps_monitor,
            group=context.group,
        )
        self.usage = UsageReporter(
            observer=observer,
            tracker=self._monitor.usage,
            reservations=self.reservations,
            holds=runtime.checkpoint.holds,
        )
        self.history = HistoryWriter(
            observer=observer, reservations=self.reservations, claims=self.claims, timeline=timeline
        )
        self.evictor = Evictor(
            settings=context.health,
            paths=paths,
            observer=observer,
            reservations=self.reservations,
            claims=self.claims,
            recorder=recorder,
            node_taint=EvictingTaint(settings=settings, cache=cache),
            timeline=timeline,
        )
        self.resets = ResetController(
            settings=context.health,
            machine=machine,
            store=resets,
            observer=observer,
            monitor=self._monitor,
            scanner=scanner,
            hardware=self.hardware,
            checkpoint=runtime.checkpoint,
            reservations=self.reservations,
            orphans=orphans,
            conflicts=conflicts,
            timeline=timeline,
        )
        taints = Taints(paths.driver_name, context.health.evict, self.evictor.only_we_evict)
        health_reporter = HealthReporter(
            recorder=recorder,
            cache=cache,
            reservations=self.reservations,
            observer=observer,
            node_condition=context.health.node_condition,
        )
        self._preparer = Preparer(
            cache=cache,
            warn=health_reporter.warn,
            checkpoint=runtime.checkpoint,
            reservations=self.reservations,
            orphans=orphans,
            hardware=self.hardware,
            claims=self.claims,
            scanner=scanner,
            names=self._names,
            conflicts=conflicts,
            health=HealthCheck(observer=observer, taints=taints),
            node_name=settings.node_name,
            boot_id=context.boot_id,
            shares=context.sharing.shares if isinstance(context.sharing.shares, int) else None,
            mps=mps,
            mps_settings=context.mps,
            device_metadata=context.device_metadata,
        )
        self.publisher = Publisher(
            settings=settings,
            cache=cache,
            observer=observer,
            sharing=context.sharing,
            taints=taints,
            names=self._names,
            runtime=runtime,
            kubelet_gate=KubeletGate(machine.processes),
            is_fake_beside_real=context.is_fake_beside_real,
        )

        # Each of these means that the snapshot may have changed, which wakes every loop in the second list.
        self._signals = [
            scanner.changed,
            cache.changed,
            context.overrides.changed,
            runtime.election.other_plugin_changed,
            self._monitor.changed,
            self.hardware.changed,
            self.evictor.changed,
            resets.changed,
            mps_monitor.changed,
        ]
        self._undo_loop = Loop(
            "undoing the changes of unprepared claims", self._undo, longest_retry=5, wake_on=[observer.changed]
        )
        self._loops = [
            observer.loop,
            self.publisher.loop,
            health_reporter.loop,
            self.history.loop,
            self.evictor.loop,
            self.resets.loop,
            mps_monitor.loop,
            ReportWriter(folder=state, observer=observer, machine=machine).loop,
            Reconciler(preparer=self._preparer, scanner=scanner, wake_on=[observer.changed, cache.pods_changed]).loop,
            AbandonedDrains(settings=settings, cache=cache).loop,
            self._undo_loop,
        ]
        self._prepares_in_flight = 0
        self._prepare_ended = threading.Condition()
        self._health_updated = threading.Condition()
        observer.changed.subscribe(self._wake_health_streams)

    def start(self) -> None:
        for signal in self._signals:
            signal.subscribe(self.observer.changed.notify)
        for loop in (*self._monitor.loops, *self._loops):
            loop.start()

    def finish_changes(self) -> None:
        """Call this before `stop`. A reset or an undo can take minutes, and prepares go on meanwhile."""
        self.resets.stop()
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
        self._monitor.stop()
        self._tidy()

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, PrepareResult]:
        with self._prepare_ended:
            if self._preparer.closing.is_set():
                raise NotActive
            self._prepares_in_flight += 1
        try:
            results = {claim.uid: self._prepare_one(claim, deadline) for claim in claims}
            self.observer.note_prepare(has_failed=any(result.error for result in results.values()))
            return results
        finally:
            with self._prepare_ended:
                self._prepares_in_flight -= 1
                self._prepare_ended.notify()

    def _prepare_one(self, claim: Claim, deadline: Deadline) -> PrepareResult:
        try:
            return PrepareResult(self._preparer.prepare(claim, deadline))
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
        in_use = set(map(gpu_of, self.reservations.devices()))
        if not ((scan := self._context.scanner.latest) and scan.gpus):
            return bool(in_use)
        catalog, changed = self._names.catalog(scan), self.hardware.changes()
        return any(
            name in in_use or catalog.gpus[name].gpu.uuid in changed or self._mps.uses(name) or self._orphans.uses(name)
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
        held = (snapshot.find(name) for name in self.reservations.devices() if gpu_of(name) != name)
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
            self.hardware.undo_unwanted(scan, self._names.catalog(scan))
        return 0.5 if self.hardware.changes() else 60

    def _tidy(self) -> None:
        with suppress(OSError):
            self._context.runtime.restore_holds()
            self._context.runtime.checkpoint.tidy()
            if (settings := self._context.settings).hook_dir not in (None, settings.paths.hooks):
                remove_hooks(settings.paths.hooks, but=self._context.runtime.checkpoint.specs.hook_paths())
