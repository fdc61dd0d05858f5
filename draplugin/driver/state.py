"""What an active driver knows of its node. It is all read from disk at the start, and none of it runs by itself."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from draplugin.cluster.claims import ClaimReader
from draplugin.cluster.events import EventRecorder
from draplugin.cluster.informer import NodeCache
from draplugin.driver.conflicts import Conflicts
from draplugin.driver.devices import DeviceNames, Sharing
from draplugin.driver.dirty import DirtyDevices
from draplugin.driver.mps.config import MpsSettings
from draplugin.driver.mps.daemons import MpsDaemons
from draplugin.driver.node_groups import LabelSettings, Membership
from draplugin.driver.prepare.hardware import Hardware
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.prepare.reservations import Reservations
from draplugin.driver.remediation.restraint import Restraint
from draplugin.gpu.configurator import ChangeHooks
from draplugin.gpu.model import ComputeMode
from draplugin.gpu.scanner import GpuScanner, Machine
from draplugin.health.monitor import HealthMonitor, HealthSettings
from draplugin.health.overrides import OverrideStore
from draplugin.health.resets import ResetStore
from draplugin.health.tested import TestedStore
from draplugin.health.timeline import Timeline
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.plugin.runtime import PluginRuntime
from draplugin.plugin.settings import NodeSettings
from draplugin.storage.safe_dir import SafeDir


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
    labels: LabelSettings = field(default_factory=LabelSettings)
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


class NodeState:
    """Make one only while holding the active lock. Each part calls only those that are made before it."""

    def __init__(self, context: DriverContext) -> None:
        self.context = context
        self.paths = paths = context.settings.paths
        self.checkpoint = context.runtime.checkpoint
        folder, machine, cache = SafeDir(paths.state), context.machine, context.cache

        self.reservations = Reservations(self.checkpoint, read_kubelet_checkpoint(paths) or {})
        self.claims = ClaimReader(cache.api, paths.driver_name, context.settings.node_name)
        self.recorder = EventRecorder(cache.api, paths.driver_name, context.settings.node_name)
        self.names = DeviceNames(folder)
        self.resets = ResetStore(SafeDir(paths.resets), context.boot_id)
        self.timeline = Timeline(SafeDir(paths.history))
        self.restraint = Restraint(
            settings=context.settings,
            is_dry_run=context.health.dry_run,
            cache=cache,
            recorder=self.recorder,
            timeline=self.timeline,
        )
        self.orphans = OrphanContainers(paths.kubelet_dir, machine.processes, folder)
        self.conflicts = Conflicts(
            settings=context.settings,
            election=context.runtime.election,
            cache=cache,
            orphans=self.orphans,
            names=self.names,
        )
        self.mps = MpsDaemons(
            paths=paths, reservations=self.reservations, orphans=self.orphans, is_enabled=context.mps.enabled
        )
        self.monitor = HealthMonitor(
            settings=context.health,
            machine=machine,
            folder=folder,
            boot_id=context.boot_id,
            scanner=context.scanner,
            overrides=context.overrides,
        )
        hooks = _DriverChangeHooks(monitor=self.monitor, scanner=context.scanner)
        self.hardware = Hardware(
            machine=machine, reservations=self.reservations, orphans=self.orphans, hooks=hooks, mps=self.mps
        )
        self.tested = TestedStore(folder)
        self.dirty = DirtyDevices(
            machine=machine,
            scanner=context.scanner,
            cache=cache,
            checkpoint=self.checkpoint,
            names=self.names,
            reservations=self.reservations,
            orphans=self.orphans,
            conflicts=self.conflicts,
            mps=self.mps,
            resets=self.resets,
            usage=self.monitor.usage,
            timeline=self.timeline,
            poll_seconds=context.health.poll_seconds,
        )
