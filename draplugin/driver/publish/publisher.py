"""Keeps the node's ResourceSlices up to date, and deletes them while the node can offer no GPUs."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from draplugin.cluster.features import Features, Version, version
from draplugin.cluster.slices import DesiredPool, SliceWriter, is_labelled_ours
from draplugin.cluster.types import Node, ResourceSlice, SliceDevice
from draplugin.driver.observer import NodeObserver
from draplugin.driver.publish.kubelet_gate import KubeletGate
from draplugin.driver.publish.notes import NoteTimes
from draplugin.driver.publish.offer_cache import OfferCache
from draplugin.driver.publish.order import GpuOrder
from draplugin.driver.publish.padding import needs_padding, padded
from draplugin.driver.snapshot import Mode, NodeSnapshot
from draplugin.driver.state import NodeState
from draplugin.driver.taints import Taints
from draplugin.errors import Problem
from draplugin.logs import ChangeLogger
from draplugin.loops import UNTIL_WOKEN, Loop
from draplugin.names import NoExtendedResources
from draplugin.reasons import Reason, tagged

log = logging.getLogger(__name__)

_OFFERS_NONE = (Mode.PAUSED, Mode.NO_GPUS, Mode.YIELDING, Mode.NO_DISK)
_MOST_UNSETTLED_ROUNDS = 20


class Publisher:
    def __init__(self, state: NodeState, observer: NodeObserver, taints: Taints) -> None:
        self._observer = observer
        self._taints = taints
        self._is_fake_beside_real = state.context.is_fake_beside_real
        self._driver_name = state.paths.driver_name
        self._cache = state.context.cache
        self._sharing = state.context.sharing
        self._runtime = state.context.runtime
        self._names = state.names
        self._kubelet_gate = KubeletGate(state.context.machine.processes)
        self._offers = OfferCache(taints)
        self.order = GpuOrder(state, observer)
        self._times = NoteTimes()
        self._writer = SliceWriter(self._cache.api, self._driver_name, state.context.settings.node_name)
        self._leaving = False
        self._unsettled_rounds = 0
        # None while GPUs are published.
        self.why_none: str | None = "starting"
        self.lacks: list[str] = []
        self.last_published = 0.0
        # Whether this node can serve extended resources, under a scheduler that may mind a stale one on the Node.
        self.minds_stale_resources = False
        self._state_log = ChangeLogger(log)
        self.loop = Loop("publishing the node's GPUs", self._step, wake_on=[observer.changed, self.order.changed])

    def withdraw(self) -> None:
        """Offer nothing from now on."""
        self._leaving = True
        self.loop.wake()

    def has_slices(self) -> bool:
        return any(map(is_labelled_ours, self._slices_under_our_name()))

    def _slices_under_our_name(self) -> list[ResourceSlice]:
        return [found for found in self._cache.slices if found["spec"]["driver"] == self._driver_name]

    def _step(self) -> float:
        snapshot, node, observed = self._observer.snapshot(), self._cache.node, self._slices_under_our_name()
        # Slices without our label were left by another vendor's plugin. We delete them, unless it is still running.
        if not all(map(is_labelled_ours, observed)) and self._runtime.election.find_other_plugin():
            observed = list(filter(is_labelled_ours, observed))
        waiting, reason = self._why_waiting()
        if waiting or node is None or (snapshot is None and not self._leaving):
            # What an earlier driver published stays up meanwhile, so that the scheduler does not notice a restart.
            self._offering_none(waiting or "waiting for NVML", logging.INFO, reason)
            return 0.2
        if snapshot is None or self._leaving or snapshot.mode in _OFFERS_NONE:
            if snapshot and not self._leaving:
                self._offering_none(snapshot.why, logging.WARNING, snapshot.scan.reason)
            else:
                self._offering_none("the driver is leaving this node", logging.WARNING)
            return self._converge(node, observed, lambda _: DesiredPool([], ""))
        try:
            self._names.save()
            delay = self._converge(node, observed, partial(self._offer, snapshot, node))
        except (Problem, OSError):
            is_lasting = self._unsettled_rounds > _MOST_UNSETTLED_ROUNDS
            self._writer.take_out(observed, partial(self._is_wrongly_offered, snapshot), despite_conflict=is_lasting)
            raise
        if delay == UNTIL_WOKEN:
            self._offering_none(None, logging.INFO)
        return delay

    def _why_waiting(self) -> tuple[str | None, Reason | None]:
        if (incomplete := self._cache.why_incomplete()) or self._runtime.election.other_plugin:
            return incomplete, None
        unregistered = self._runtime.why_not_registered()
        return unregistered, Reason.KUBELET_NOT_ANSWERING if self._runtime.registration_is_overdue() else None

    def _is_wrongly_offered(self, snapshot: NodeSnapshot, device: SliceDevice) -> bool:
        name, has = device["name"], {taint["key"] for taint in device.get("taints") or []}
        if name not in snapshot.catalog.devices or snapshot.is_withheld(name):
            return True
        is_monitor = snapshot.catalog.devices[name].is_monitor
        return not is_monitor and any(taint["key"] not in has for taint in self._taints.of(snapshot.find(name)))

    def _converge(self, node: Node, observed: list[ResourceSlice], offer: Callable[[Features], DesiredPool]) -> float:
        if not self._writer.converge(node, observed, offer):
            # A conflict passes once our watch has caught up. If it does not, something else is in the way.
            self._unsettled_rounds += 1
            if self._unsettled_rounds > _MOST_UNSETTLED_ROUNDS:
                raise Problem("the API server keeps answering with a conflict, or does not store a slice as it is sent")
            return 0.5
        self._unsettled_rounds = 0
        if not self._cache.failure:
            self.last_published = time.time()
        return UNTIL_WOKEN

    def _offer(self, snapshot: NodeSnapshot, node: Node, features: Features) -> DesiredPool:
        kubelet = version(((node.get("status") or {}).get("nodeInfo") or {}).get("kubeletVersion", ""))
        no_extended_resources = self._no_extended_resources(kubelet, features)
        offer = self._offers.offer(
            snapshot, self._sharing, features.has, no_extended_resources, self.order.of(snapshot)
        )
        self.minds_stale_resources = () < kubelet < (1, 36) and not no_extended_resources
        for lack in set(offer.lacks) - set(self.lacks):
            log.warning("%s", lack)
        self.lacks = sorted(set(offer.lacks))
        if offer.missing_features != self._observer.missing_features:
            self._observer.missing_features = offer.missing_features
            self.loop.wake()  # They bear on why a GPU is not offered.
        pool = replace(offer.pool, note=self._times.added_to(offer.pool.note, self._slices_under_our_name()))
        return padded(pool, features.has) if needs_padding(kubelet) else pool

    def _no_extended_resources(self, kubelet: Version, features: Features) -> NoExtendedResources | None:
        if self._is_fake_beside_real:
            return NoExtendedResources.FAKE
        return None if self._kubelet_gate.is_on(kubelet, features.server_version) else NoExtendedResources.KUBELET

    def _offering_none(self, why: str | None, level: int, reason: Reason | None = None) -> None:
        self.why_none = why
        self._state_log.say(why and tagged(f"offering no GPUs: {why}", reason or Reason.NOT_OFFERING), level)
