"""The driver process. It registers first, and then finds its GPUs and the API server in the background."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus

import msgspec

from draplugin.claims.model import Claim, DeviceHealth, PrepareResult
from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.informer import NodeCache
from draplugin.cluster.slices import is_labelled_ours
from draplugin.driver.active import ActiveDriver
from draplugin.driver.node_groups import GpuChoice, Membership, NodeGroup, NodeGroups
from draplugin.driver.reports import USAGE_PATH, NodeUsage
from draplugin.driver.state import DriverContext
from draplugin.errors import NotActive, Problem
from draplugin.gpu.scanner import GpuScanner, Machine
from draplugin.health.overrides import OverrideStore
from draplugin.logs import ChangeLogger
from draplugin.loops import DirtyCheck, Loop
from draplugin.plugin.peers import Flag, Role
from draplugin.plugin.probes import serve_probes
from draplugin.plugin.runtime import PluginRuntime
from draplugin.plugin.settings import NodeSettings
from draplugin.storage.flock import try_lock_dir
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import Deadline, wait_until

log = logging.getLogger(__name__)

_WITHDRAW_SECONDS = 3
_UNDO_SECONDS = 15


class Driver:
    def __init__(
        self,
        *,
        settings: NodeSettings,
        groups: Sequence[NodeGroup],
        machine_for: Callable[[GpuChoice], Machine],
        boot_id: str,
    ) -> None:
        self._settings = settings
        self._machine_for = machine_for
        self._boot_id = boot_id
        self._runtime = PluginRuntime(settings=settings, role=Role.DRIVER)
        self._groups = NodeGroups(groups, settings.paths)
        self._has_real_gpus = any(not group.gpus.fake_count for group in groups)
        self._overrides = OverrideStore(SafeDir(settings.paths.state))
        self._overrides.refresh()
        self._overrides.set_spare_aside()
        api = Api(settings.kubeconfig, waits_out_throttling=False, lazy=True)
        self._cache = NodeCache(api=api, node_name=settings.node_name)
        # None until the node's group is known.
        self._context: DriverContext | None = None
        self._active: ActiveDriver | None = None
        self._active_lock: int | None = None
        # Whether another driver should be the active one.
        self._is_superseded = False
        self._state_log = ChangeLogger(log)
        self._dirty = DirtyCheck(30, settings.paths.state, settings.paths.run)
        self._activation_loop = Loop("becoming the active driver", self._step)
        self._cache.changed.subscribe(self._decide_again)
        # These run for the life of the process, and the scanner's for as long as the choice of GPUs stays the same.
        # ActiveDriver lists those that run only while it is active.
        self.loops = [*self._runtime.loops, *self._cache.loops, self._activation_loop]

    def run(self, wait_for_stop: Callable[[], object]) -> None:
        """Serve until told to stop, then drain."""
        runtime = self._runtime
        if port := self._settings.probe_port:
            checks = {"/healthz": runtime.why_not_alive, "/readyz": self._why_not_ready}
            serve_probes(port, checks, {USAGE_PATH: self._usage_page}, self._settings.pod_uid)
        if port := self._settings.metrics_port:
            from draplugin.driver.metrics import DriverMetrics
            from draplugin.plugin.metrics import serve_metrics

            serve_metrics(port, runtime, DriverMetrics(self._settings.paths, lambda: self._active).collect)
        self._follow_group()
        runtime.listen(self)
        for loop in self.loops:
            loop.start()
        wait_for_stop()
        runtime.drain(self)
        self._activation_loop.stop()
        self._deactivate()
        if self._context:
            self._context.scanner.stop()
        runtime.close()

    def is_uninstalled(self) -> bool:
        """An uninstall takes away our account and its rights."""
        query = {"fieldSelector": f"metadata.name={self._settings.node_name}"}
        try:
            self._cache.api.request("GET", "/api/v1/nodes", query=query)
        except Problem as problem:
            return isinstance(problem, ApiError) and problem.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        return False

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, PrepareResult]:
        if active := self._active:
            return active.prepare(claims, deadline)
        raise NotActive

    def health(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        return active.health(listening) if (active := self._active) else iter(())

    def no_peer_stays(self) -> None:
        if active := self._active:
            active.publisher.withdraw()

    def final_cleanup(self) -> None:
        self._runtime.unprepare_leftovers()
        if active := self._active:
            active.publisher.withdraw()
            wait_until(lambda: not active.publisher.has_slices(), _WITHDRAW_SECONDS)
            wait_until(lambda: not active.state.hardware.changes(), _UNDO_SECONDS)
        self._runtime.remove_hooks()

    def _usage_page(self) -> tuple[str, str]:
        usage = active.usage.report() if (active := self._active) else NodeUsage(why_none="its driver is not active")
        return "200 OK", msgspec.json.encode(usage).decode()

    def _why_not_ready(self) -> str | None:
        if refusal := self._cache.api.why_unauthorized:
            return refusal
        if active := self._active:
            return active.publisher.why_none or self._runtime.why_not_working()
        # A superseded driver is Ready as long as the other one publishes. It may well be in the newer pod, if the old
        # pod's process has restarted since, and the rollout would otherwise wait for it for ever.
        if self._is_superseded and any(map(is_labelled_ours, self._cache.slices)):
            return self._why_unfit()
        return self._why_unfit() or "waiting for the active driver to make way"

    def _why_unfit(self) -> str | None:
        if self._context is None:
            return self._cache.why_incomplete() or "finding the node's group"
        scan = self._context.scanner.latest
        if scan is None or not scan.gpus:
            return "; ".join(scan.troubles) if scan else "waiting for NVML"
        return self._cache.api.why_unauthorized or self._cache.why_incomplete()

    def _decide_again(self) -> None:
        self._dirty.mark()
        self._activation_loop.wake()

    def _step(self) -> float:
        if not self._dirty.is_dirty():
            return 1
        self._overrides.refresh()
        self._follow_group()
        if self._context is None:
            return 1
        self._context.scanner.pause(self._overrides.latest.paused)
        delay = self._activate_or_stand_by()
        # Another driver's flags can change with no sign in a directory, and so can the use of a GPU that is to go.
        is_alone = not any(other.role == Role.DRIVER for other in self._runtime.peers.others())
        if self._active and is_alone and self._context.group.gpus == self._context.group.wanted:
            self._dirty.done()
        return delay

    def _follow_group(self) -> None:
        """An active driver keeps nothing in memory that the next one needs, so new settings take a new one."""
        if (group := self._groups.group_of(self._cache.node)) is None:
            return
        before, active = self._context, self._active

        def membership() -> Membership:
            if not (before and active):
                return Membership(group.name, self._groups.gpus_to_start_with(group), group.gpus)
            kept = Membership(group.name, before.group.gpus, group.gpus)
            return kept if active.needs_leaving_gpus(kept) else Membership(group.name, group.gpus, group.gpus)

        if before and before.group == membership():
            return
        self._deactivate()
        # It is worked out again, since a prepare may have come in between.
        now = membership()
        if now.name != (before.group.name if before else ""):
            log.info("this node is in %s", f"node group {now.name}" if now.name else "no node group")
        machine, scanner = (
            (before.machine, before.scanner) if before and before.group.gpus == now.gpus else self._scan(now.gpus)
        )
        self._context = DriverContext(
            settings=self._settings,
            health=group.health,
            sharing=group.sharing,
            mps=group.mps,
            device_metadata=group.device_metadata,
            labels=group.labels,
            group=now,
            is_fake_beside_real=bool(now.gpus.fake_count) and self._has_real_gpus,
            machine=machine,
            boot_id=self._boot_id,
            runtime=self._runtime,
            scanner=scanner,
            cache=self._cache,
            overrides=self._overrides,
        )

    def _scan(self, gpus: GpuChoice) -> tuple[Machine, GpuScanner]:
        machine = self._machine_for(gpus)
        if self._context:
            self._context.scanner.stop()
        scanner = GpuScanner(machine=machine, paused=self._overrides.latest.paused)
        scanner.changed.subscribe(self._decide_again)
        scanner.loop.start()
        return machine, scanner

    def _activate_or_stand_by(self) -> float:
        peers = self._runtime.peers
        unfit = self._why_unfit()
        peers.set(Flag.FIT, not unfit)
        peers.set(Flag.UNAUTHORIZED, bool(self._cache.api.why_unauthorized))
        # The newest driver takes over, but only once it is fit. So a broken rollout leaves the old one at work.
        self._is_superseded = any(other.has(Flag.FIT) and (unfit or other > peers.me) for other in peers.staying())
        if self._is_superseded:
            self._deactivate()
        elif self._active is None:
            self._activate()
        if self._active is None:
            self._state_log.say(unfit and f"standing by: {unfit}", logging.INFO)
            return 1 if self._is_superseded or unfit else 0.05
        return 1

    def _activate(self) -> None:
        # This raises if the kubeconfig is unusable. A driver that can never reach the API server must not be active.
        self._cache.api.connect()
        if self._active_lock is None:
            self._active_lock = try_lock_dir(self._runtime.checkpoint.folder)
        if self._active_lock is not None and self._context:
            with suppress(OSError):  # A full disk must not keep us from repeating prepares.
                self._groups.save(self._context.group)
            active = ActiveDriver(self._context)
            active.start()
            self._active = active
            self._runtime.peers.set(Flag.ACTIVE, True)
            log.info("this is now the active driver")

    def _deactivate(self) -> None:
        if active := self._active:
            log.info("making way for another driver")
            active.finish_changes()
            self._active = None
            active.stop()
            log.info("this is no longer the active driver")
        self._runtime.peers.set(Flag.ACTIVE, False)
        if self._active_lock is not None:
            os.close(self._active_lock)
            self._active_lock = None
