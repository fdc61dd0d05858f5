"""Sets up the MIG instances, time slices and compute modes that claims need, and undoes them once no claim does.

An unprepare never touches a GPU, and may be handled by the shim. So the undo follows later, in the background.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from draplugin.claims.holds import OpenHold, Unprepared
from draplugin.claims.model import AllocatedDevice
from draplugin.driver.devices import Catalog, Device, gpu_of
from draplugin.driver.mps.daemons import MpsDaemons
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.prepare.reservations import Reservations
from draplugin.errors import Busy, Problem
from draplugin.gpu.changes import NO_CHANGES, Changes
from draplugin.gpu.configurator import ChangeHooks, GpuConfigurator
from draplugin.gpu.host_files.device_nodes import MONITOR, DeviceNode, access_to, capability_nodes
from draplugin.gpu.model import ComputeMode, Gpu
from draplugin.gpu.scanner import Machine, Scan
from draplugin.loops import Signal

_LONGEST_RETRY_SECONDS = 120


@dataclass(frozen=True)
class FailingUndo:
    """An undo that keeps failing, as when some process has the GPU open."""

    changes: Changes
    instances: frozenset[str]
    since: float
    retry_at: float = field(compare=False)


class Hardware:
    def __init__(
        self,
        *,
        machine: Machine,
        reservations: Reservations,
        orphans: OrphanContainers,
        hooks: ChangeHooks,
        mps: MpsDaemons | None = None,
    ) -> None:
        self.machine = machine
        self._mps = mps
        self._reservations = reservations
        self._orphans = orphans
        self._hooks = hooks
        self.changed = Signal()
        self._configurators: dict[str, tuple[threading.Lock, GpuConfigurator]] = {}
        # By UUID.
        self._resetting: set[str] = set()
        self.stuck: dict[str, FailingUndo] = {}
        # Ends any test of the GPU with this UUID.
        self.make_way: Callable[[str], None] = lambda uuid: None
        for uuid in machine.changes.uuids():
            if not self._configurator(uuid)[1].made:
                with suppress(OSError):
                    machine.changes.write(uuid, NO_CHANGES)  # It is from before a reboot.

    def changes(self) -> dict[str, Changes]:
        return {uuid: each.made for uuid, (_, each) in list(self._configurators.items()) if each.made}

    def set_up(
        self, scan: Scan, catalog: Catalog, allocated: AllocatedDevice, seconds: float, hold: OpenHold | None = None
    ) -> None:
        """The device must be reserved. For a plain claim on an untouched GPU this makes no NVML call."""
        device = catalog.devices[allocated.device]
        gpu = device.usable.gpu
        if gpu.uuid in self._resetting:
            raise Busy(f"{gpu_of(device.name)} is being reset")
        self.make_way(gpu.uuid)
        if allocated.admin_access or device.static:
            return
        with self._gpu_lock(gpu, seconds) as configurator:
            # After an unprepare another claim may have the GPU. It needs this lock too, so we cannot overwrite it.
            if hold and hold.is_gone():
                raise Unprepared
            configurator.check_not_stuck()
            try:
                self._undo(scan, catalog, gpu_of(device.name), gpu, configurator)
            except Problem:
                # What an earlier claim left matters only if it is in the way.
                left = {ours.device for ours in configurator.surplus(self._is_in_use)}
                if device.profile is None or left & {device.name, *catalog.overlapping(device.name)}:
                    raise
            if device.profile:
                configurator.make_instance(scan, gpu, device.name, device.profile, device.start)
                return
            # Each share has an MPS server of its own, so with shares the GPU must accept several processes.
            mode = ComputeMode.EXCLUSIVE_PROCESS if allocated.mps and not allocated.share else ComputeMode.DEFAULT
            configurator.set_compute_mode(scan, gpu, mode)
            if allocated.time_slice or configurator.made.time_slice:
                configurator.set_time_slice(scan, gpu, allocated.time_slice)

    @contextmanager
    def kept_for_reset(self, gpu: Gpu) -> Iterator[None]:
        """Inside this no prepare sets up the GPU. Each reserves first, so the caller sees any that got past it."""
        self._resetting.add(gpu.uuid)
        try:
            self.make_way(gpu.uuid)
            with self._gpu_lock(gpu, 5) as configurator:
                configurator.check_not_stuck()
                yield
        finally:
            self._resetting.discard(gpu.uuid)

    def is_resetting(self, uuid: str) -> bool:
        return uuid in self._resetting

    def nodes(self, device: Device, allocated: AllocatedDevice) -> list[DeviceNode]:
        gpu, capabilities = device.usable.gpu, []
        if device.static:
            capabilities = access_to(gpu.minor, device.static[0].id, device.static[1].id)
        elif device.profile and not allocated.admin_access:
            ours = self._configurator(gpu.uuid)[1].made.instance(device.name)
            if not (ours and ours.ids):
                raise Busy(f"{device.name} has not been created")
            capabilities = access_to(gpu.minor, *ours.ids)
        nodes = [device.usable.node, *(capability_nodes(self.machine.host, capabilities) if capabilities else ())]
        if device.profile is None or device.profile.has_graphics:
            nodes += device.usable.drm_nodes
        if allocated.admin_access and gpu.mig_profiles:
            with suppress(Problem):  # Without it, a monitor still sees the whole GPU.
                nodes += capability_nodes(self.machine.host, [MONITOR])
        self.machine.put_on_host(nodes[1:])
        return nodes

    def undo_unwanted(self, scan: Scan, catalog: Catalog) -> None:
        failures, changed, before = [], self.changes(), self.stuck
        stuck = {uuid: each for uuid, each in before.items() if uuid in changed}
        for name, usable in catalog.gpus.items():
            gpu, earlier, now = usable.gpu, stuck.get(usable.gpu.uuid), time.monotonic()
            if gpu.uuid not in changed or self._configurator(gpu.uuid)[0].locked():
                continue
            if earlier and now < earlier.retry_at and earlier.changes == changed[gpu.uuid]:
                continue
            try:
                with self._gpu_lock(gpu, 1) as configurator:
                    self._undo(scan, catalog, name, gpu, configurator)
                stuck.pop(gpu.uuid, None)
            except Problem as problem:
                configurator, since = self._configurator(gpu.uuid)[1], earlier.since if earlier else now
                left = frozenset(ours.device for ours in configurator.surplus(self._is_in_use))
                stuck[gpu.uuid] = FailingUndo(
                    configurator.made, left, since, now + min(1 + now - since, _LONGEST_RETRY_SECONDS)
                )
                failures += [] if earlier else [problem]
        self.stuck = stuck
        if stuck != before:
            self.changed.notify()
        if failures:
            raise failures[0]

    def _is_in_use(self, device: str) -> bool:
        return (
            self._reservations.is_held(device)
            or bool(self._mps and self._mps.uses(device))
            or self._orphans.uses(device)
        )

    def instance_uuid(self, scan: Scan, device: Device) -> str:
        """Of a dynamic instance that has been made."""
        gpu = device.usable.gpu
        with self._gpu_lock(gpu, 5) as configurator:
            return configurator.instance_uuid(scan, gpu, device.name)

    def has_instance(self, device: Device) -> bool:
        """Whether our dynamic instance still exists. A reset removes it, and the next instance then gets its ID."""
        ours = self._configurator(device.usable.gpu.uuid)[1].made.instance(device.name)
        return bool(ours and ours.ids and all(each.id != ours.ids[0] for each in device.usable.gpu.mig.instances))

    def _undo(self, scan: Scan, catalog: Catalog, name: str, gpu: Gpu, configurator: GpuConfigurator) -> None:
        if configurator.made:
            is_held = self._is_in_use
            mig_mode = configurator.made.mig_mode and any(is_held(d.name) for d in catalog.by_gpu[name] if d.profile)
            configurator.undo(scan, gpu, is_held, mig_mode=mig_mode, time_slice=is_held(name))

    def _configurator(self, uuid: str) -> tuple[threading.Lock, GpuConfigurator]:
        return self._configurators.get(uuid) or self._configurators.setdefault(
            uuid, (threading.Lock(), GpuConfigurator(self.machine, uuid, self._hooks))
        )

    @contextmanager
    def _gpu_lock(self, gpu: Gpu, seconds: float) -> Iterator[GpuConfigurator]:
        lock, configurator = self._configurator(gpu.uuid)
        if not lock.acquire(timeout=seconds):
            raise Busy(f"an earlier change to {gpu.uuid} has not finished: see whether nvidia-smi works on the node")
        before = configurator.made
        try:
            yield configurator
        finally:
            lock.release()
            if configurator.made is not before:
                self.changed.notify()
