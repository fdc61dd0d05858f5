"""Joins what the driver's parts know into the current NodeSnapshot, and signals when that may have changed."""

import time
from dataclasses import replace

from draplugin.claims.model import Claim
from draplugin.cluster.features import Feature
from draplugin.driver.mps.monitor import MpsMonitor
from draplugin.driver.rivals import Rival, Taken, conflict_over_all
from draplugin.driver.snapshot import Facts, NodeSnapshot, build_snapshot
from draplugin.driver.state import NodeState
from draplugin.gpu.configurator import PROHIBITED
from draplugin.health.model import REMAP_PENDING
from draplugin.health.monitor import HealthSnapshot
from draplugin.loops import Signal

# `changed` is notified this often in any case, so that a loop which has missed something still converges.
_RESYNC_SECONDS = 50


class NodeObserver:
    def __init__(self, state: NodeState, mps: MpsMonitor) -> None:
        self._mps = mps
        self._group = state.context.group
        self._sharing = state.context.sharing
        self._auto_reset = state.context.health.auto_reset and not state.context.health.dry_run
        self._restraint = state.restraint
        self._cache = state.context.cache
        self._resets = state.resets
        self._monitor = state.monitor
        self._hardware = state.hardware
        self._reservations = state.reservations
        self._conflicts = state.conflicts
        self._names = state.names
        self._dirty = state.dirty
        self._tested = state.tested
        # The optional features that the API server lacks. The publisher finds these out, and sets them here.
        self.missing_features: set[Feature] = set()
        self._paths = state.paths
        self._rivals = state.conflicts.rivals()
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
        has_counters = self.missing_features.isdisjoint((Feature.COUNTERS, Feature.SAFE_COUNTERS))
        facts = Facts(
            health=health,
            tested=self._tested.latest,
            changes=self._hardware.changes(),
            stuck=self._hardware.stuck,
            resets=self._resets.latest,
            remarks=self._restraint.remarks,
            dirty={dirt.gpu_uuid for dirt in self._dirty.latest.values()},
            mps_troubles=self._mps_troubles(),
            conflict=self._conflicts.under_our_name(),
            unwritable=self._unwritable,
            api_failure=self._cache.failure,
            dynamic_mig=self._sharing.dynamic_mig and has_counters,
            auto_reset=self._auto_reset,
        )
        inputs = (facts, (*self._rivals, *self._dirty.rivals), self._uncounted_shares)
        if (cached := self._cached) is None or cached[0] != inputs:
            self._cached = cached = (inputs, self._build(*inputs))
        return cached[1]

    def _build(self, facts: Facts, rivals: tuple[Rival, ...], shares: frozenset[str]) -> NodeSnapshot:
        catalog, taken = self._names.catalog(facts.health.scan), self._conflicts.taken(facts.health.scan, rivals)
        facts = facts._replace(conflict=facts.conflict or conflict_over_all(taken, catalog))
        withheld = self._withheld(facts.health, taken, shares) | self._group.leaving(catalog)
        snapshot = build_snapshot(facts, self._names, withheld)
        shared = shares if self._sharing.shares else frozenset()
        return replace(snapshot, node_group=self._group.name, shared=shared, taken=taken)

    def _mps_troubles(self) -> dict[Claim, str]:
        records = filter(None, map(self._reservations.record, troubles := self._mps.troubles))
        return {record.claim: troubles[record.claim.uid] for record in records}

    def note_prepare(self, *, has_failed: bool) -> None:
        if has_failed or (self._sharing.shares and self._sharing.dynamic_mig):
            self.prepared.notify()

    def _withheld(self, health: HealthSnapshot, taken: dict[str, Taken], shares: frozenset[str]) -> dict[str, str]:
        withheld = {name: device.why for name, device in taken.items()}
        for name, usable in self._names.catalog(health.scan).gpus.items():
            if not usable.gpu.is_described:
                withheld[name] = "NVML does not describe it"
            elif usable.gpu.uuid in health.prohibited:
                withheld[name] = PROHIBITED
            elif self._is_kept_for_reset(usable.gpu.uuid, health):
                withheld.setdefault(name, "it will be reset once it is free")
        why = "is still shared by claims from before consumableShares was turned off"
        return withheld | {name: f"{name} {why}" for name in shares if not self._sharing.shares}

    def _is_kept_for_reset(self, uuid: str, health: HealthSnapshot) -> bool:
        """On a busy node a GPU with a pending remap would otherwise never be free."""
        is_pending = (verdict := health.verdicts.get(uuid)) and verdict.code == REMAP_PENDING
        may_be_reset = not self._resets.get(uuid).retry_at and uuid not in self._restraint.braked
        return bool(self._auto_reset and is_pending and may_be_reset)

    def _find_uncounted_shares(self) -> frozenset[str]:
        """The scheduler overlooks the shares of a device that is no longer offered as shared, and before 1.36.2 the
        counters of any device that is shared (kubernetes#139034).
        """
        if self._sharing.shares and not self._sharing.dynamic_mig:
            return frozenset()
        records = self._reservations.records()
        return frozenset(held.device for record in records for held in record.held_devices if held.share)

    def look(self) -> float:
        """For what no signal announces: rivals, shares that are not counted, and a full disk."""
        found = self._conflicts.rivals(), self._find_uncounted_shares(), self._paths.why_unwritable()
        now = time.monotonic()
        if found != (self._rivals, self._uncounted_shares, self._unwritable) or now > self._resync_at:
            self._resync_at = now + _RESYNC_SECONDS
            self._rivals, self._uncounted_shares, self._unwritable = found
            self.changed.notify()
        has_taken = (snapshot := self.snapshot()) and snapshot.taken
        return 1 if has_taken or self._uncounted_shares or self._unwritable else 10
