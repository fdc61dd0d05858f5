"""Keeps each GPU set up as its claims need, and no more: a release, wherever it was served, is followed by an undo."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from draplugin.claims.holds import OpenHold, Released
from draplugin.claims.model import Grant
from draplugin.driver.catalog import Catalog, Device, gpu_of
from draplugin.driver.holders import Holders
from draplugin.errors import Busy, Problem
from draplugin.gpu.capabilities import MONITOR, access_to, capability_nodes
from draplugin.gpu.changer import Bystanders, Changer
from draplugin.gpu.changes import NO_CHANGES, Changes
from draplugin.gpu.device_nodes import DeviceNode
from draplugin.gpu.inventory import Gpu
from draplugin.gpu.scanner import Machine, Scan

_LONGEST_RETRY_SECONDS = 120


@dataclass(frozen=True)
class Stuck:
    """An undo that keeps failing, as when some process has the GPU open."""

    changes: Changes
    instances: frozenset[str]
    since: float
    retry_at: float = field(compare=False)


class Hardware:
    def __init__(
        self,
        machine: Machine,
        holders: Holders,
        bystanders: Bystanders,
        on_change: Callable[[], None],
        has_container: Callable[[str], bool] = lambda device: False,
    ) -> None:
        self._has_container = has_container
        self._machine = machine
        self._holders = holders
        self._bystanders = bystanders
        self._on_change = on_change
        self._changers: dict[str, tuple[threading.Lock, Changer]] = {}
        # By UUID.
        self.stuck: dict[str, Stuck] = {}
        for uuid in machine.changes.uuids():
            if not self._changer(uuid)[1].made:
                with suppress(OSError):
                    machine.changes.write(uuid, NO_CHANGES)  # It is from before a reboot.

    def changes(self) -> dict[str, Changes]:
        return {uuid: each.made for uuid, (_, each) in list(self._changers.items()) if each.made}

    def set_up(self, scan: Scan, catalog: Catalog, grant: Grant, seconds: float, hold: OpenHold | None = None) -> None:
        """The device must be reserved. For a plain claim on an untouched GPU this makes no NVML call."""
        device = catalog.devices[grant.device]
        gpu = device.usable.gpu
        if grant.admin_access or device.static:
            return
        with self._alone_on(gpu, seconds) as changer:
            # Once the claim is released, the GPU may be another's. That one's set-up needs this lock, so it comes last.
            if hold and hold.is_gone():
                raise Released
            changer.check_not_stuck()
            try:
                self._undo(scan, catalog, gpu_of(device.name), gpu, changer)
            except Problem:
                # What an earlier claim left matters only if it is in the way.
                left = {ours.device for ours in changer.surplus(self._is_in_use)}
                if device.profile is None or left & {device.name, *catalog.overlapping(device.name)}:
                    raise
            if device.profile:
                changer.make_instance(scan, gpu, device.name, device.profile, device.start)
            elif grant.time_slice or changer.made.time_slice:
                changer.set_time_slice(scan, gpu, grant.time_slice)

    def nodes(self, device: Device, grant: Grant) -> list[DeviceNode]:
        gpu, capabilities = device.usable.gpu, []
        if device.static:
            capabilities = access_to(gpu.minor, device.static[0].id, device.static[1].id)
        elif device.profile and not grant.admin_access:
            ours = self._changer(gpu.uuid)[1].made.instance(device.name)
            if not (ours and ours.ids):
                raise Busy(f"{device.name} has not been created")
            capabilities = access_to(gpu.minor, *ours.ids)
        nodes = [device.usable.node, *(capability_nodes(self._machine.host, capabilities) if capabilities else ())]
        if device.profile is None or device.profile.has_graphics:
            nodes += device.usable.drm_nodes
        if grant.admin_access and gpu.mig_profiles:
            with suppress(Problem):  # Without it, a monitor still sees the whole GPU.
                nodes += capability_nodes(self._machine.host, [MONITOR])
        return nodes

    def undo_unwanted(self, scan: Scan, catalog: Catalog) -> None:
        failures, changed, before = [], self.changes(), self.stuck
        stuck = {uuid: each for uuid, each in before.items() if uuid in changed}
        for name, usable in catalog.gpus.items():
            gpu, earlier, now = usable.gpu, stuck.get(usable.gpu.uuid), time.monotonic()
            if gpu.uuid not in changed or self._changer(gpu.uuid)[0].locked():
                continue
            if earlier and now < earlier.retry_at and earlier.changes == changed[gpu.uuid]:
                continue
            try:
                with self._alone_on(gpu, 1) as changer:
                    self._undo(scan, catalog, name, gpu, changer)
                stuck.pop(gpu.uuid, None)
            except Problem as problem:
                changer, since = self._changer(gpu.uuid)[1], earlier.since if earlier else now
                left = frozenset(ours.device for ours in changer.surplus(self._is_in_use))
                stuck[gpu.uuid] = Stuck(changer.made, left, since, now + min(1 + now - since, _LONGEST_RETRY_SECONDS))
                failures += [] if earlier else [problem]
        self.stuck = stuck
        if stuck != before:
            self._on_change()
        if failures:
            raise failures[0]

    def _is_in_use(self, device: str) -> bool:
        return self._holders.is_held(device) or self._has_container(device)

    def has_instance(self, device: Device) -> bool:
        """For a dynamic one. A reset takes it away, and its ID then goes to the next instance that anyone makes."""
        ours = self._changer(device.usable.gpu.uuid)[1].made.instance(device.name)
        return bool(ours and ours.ids and all(each.id != ours.ids[0] for each in device.usable.gpu.mig.instances))

    def _undo(self, scan: Scan, catalog: Catalog, name: str, gpu: Gpu, changer: Changer) -> None:
        if changer.made:
            is_held = self._is_in_use
            mig_mode = changer.made.mig_mode and any(is_held(d.name) for d in catalog.by_gpu[name] if d.profile)
            changer.undo(scan, gpu, is_held, mig_mode=mig_mode, time_slice=is_held(name))

    def _changer(self, uuid: str) -> tuple[threading.Lock, Changer]:
        return self._changers.get(uuid) or self._changers.setdefault(
            uuid, (threading.Lock(), Changer(self._machine, uuid, self._bystanders))
        )

    @contextmanager
    def _alone_on(self, gpu: Gpu, seconds: float) -> Iterator[Changer]:
        lock, changer = self._changer(gpu.uuid)
        if not lock.acquire(timeout=seconds):
            raise Busy(f"an earlier change to {gpu.uuid} has not finished: see whether nvidia-smi works on the node")
        before = changer.made
        try:
            yield changer
        finally:
            lock.release()
            if changer.made is not before:
                self._on_change()
