"""Joins what the driver's parts know into the current NodeSnapshot, and signals when that may have changed."""

import time
from dataclasses import replace

from draplugin.claims.model import Claim
from draplugin.cluster.features import Feature
from draplugin.driver.mps.monitor import MpsMonitor
from draplugin.driver.snapshot import NodeSnapshot, build_snapshot
from draplugin.driver.state import NodeState
from draplugin.gpu.configurator import PROHIBITED
from draplugin.health.monitor import HealthSnapshot
from draplugin.timing import Signal

# `changed` is notified this often in any case, so that a loop which has missed something still converges.
_RESYNC_SECONDS = 50


class NodeObserver:
    def __init__(self, state: NodeState, mps: MpsMonitor) -> None:
        self._mps = mps
        self._group = state.context.group
        self._sharing = state.context.sharing
        self._auto_reset = state.context.health.auto_reset
        self._cache = state.context.cache
        self._resets = state.resets
        self._monitor = state.monitor
        self._hardware = state.hardware
        self._reservations = state.reservations
        self._conflicts = state.conflicts
        self._names = state.names
        # The optional features that the API server lacks. The publisher finds these out, and sets them here.
        self.missing_features: set[Feature] = set()
        self._held_elsewhere = state.conflicts.held_by_other_installs()
        self._uncounted_shares = self._find_uncounted_shares()
        self._unwritable = state.paths.why_unwritable()
        # The latest snapshot, and the inputs that it was built from.
        self._cached: tuple[object, NodeSnapshot] | None = None
        self.changed = Signal()
        self._resync_at = time.monotonic() + _RESYNC_SECONDS
        # Notified when a prepare has given reason to `look` again.
        self.prepared = Signal()

    def snapshot(self) -> NodeSnapshot | None:
        """None until every GPU has had its first reading."""
        if (health := self._monitor.latest) is None:
            return None
        scan, cached = health.scan, self._cached
        inputs = (
            self._hardware.changes(),
            self._hardware.stuck,
            self._conflicts.find(scan),
            self._cache.failure,
            self._sharing.dynamic_mig and self.missing_features.isdisjoint((Feature.COUNTERS, Feature.SAFE_COUNTERS)),
            self._withheld(health) | self._group.leaving(self._names.catalog(scan)),
            self._resets.latest,
            self._auto_reset,
            self._mps_troubles(),
            self._group.name,
            self._unwritable,
        )
        shared = self._uncounted_shares if self._sharing.shares else frozenset()
        if cached is None or cached[0] != (health, inputs, shared):
            snapshot = build_snapshot(health, self._names.uuids(scan), self._names.catalog(scan), *inputs)
            self._cached = cached = ((health, inputs, shared), replace(snapshot, shared=shared))
        return cached[1]

    def _mps_troubles(self) -> dict[Claim, str]:
        records = filter(None, map(self._reservations.record, troubles := self._mps.troubles))
        return {record.claim: troubles[record.claim.uid] for record in records}

    def note_prepare(self, *, has_failed: bool) -> None:
        if has_failed or (self._sharing.shares and self._sharing.dynamic_mig):
            self.prepared.notify()

    def _withheld(self, health: HealthSnapshot) -> dict[str, str]:
        scan = health.scan
        others, uuids = self._held_elsewhere, self._names.uuids(scan)
        withheld = {name: f"it is held by {others[uuid]}" for name, uuid in uuids.items() if uuid in others}
        for name, usable in self._names.catalog(scan).gpus.items():
            if not usable.gpu.is_described:
                withheld[name] = "NVML does not describe it"
            elif usable.gpu.uuid in health.prohibited:
                withheld[name] = PROHIBITED
        why = "is still shared by claims from before consumableShares was turned off"
        return withheld | {name: f"{name} {why}" for name in self._uncounted_shares if not self._sharing.shares}

    def _find_uncounted_shares(self) -> frozenset[str]:
        """The scheduler overlooks the shares of a device that is no longer offered as shared, and before 1.36.2 the
        counters of any device that is shared (kubernetes#139034).
        """
        if self._sharing.shares and not self._sharing.dynamic_mig:
            return frozenset()
        return frozenset(
            allocated.device
            for record in self._reservations.records()
            for allocated in record.allocated_devices
            if allocated.share and not allocated.admin_access
        )

    def look(self) -> float:
        """For what no signal announces: another install's claims, shares that are not counted, and a full disk."""
        conflicts = self._conflicts
        found = conflicts.held_by_other_installs(), self._find_uncounted_shares(), conflicts.paths.why_unwritable()
        now = time.monotonic()
        if found != (self._held_elsewhere, self._uncounted_shares, self._unwritable) or now > self._resync_at:
            self._resync_at = now + _RESYNC_SECONDS
            self._held_elsewhere, self._uncounted_shares, self._unwritable = found
            self.changed.notify()
        return 1 if any(found) else 10
