"""Decides what this node offers to the scheduler, and keeps the API saying so."""

import logging
from collections.abc import Callable

from draplugin.cluster.api import Object
from draplugin.cluster.slices import SliceWriter, is_labelled_ours
from draplugin.cluster.view import NodeView
from draplugin.driver.devices import describe
from draplugin.driver.naming import Names
from draplugin.driver.rivals import find_rival
from draplugin.gpu.scanner import Scan, Scanner
from draplugin.kubelet.front import Front
from draplugin.logs import Notice
from draplugin.shim.endpoint import NodeSettings
from draplugin.timing import Loop

log = logging.getLogger(__name__)


class Publisher:
    def __init__(
        self,
        settings: NodeSettings,
        view: NodeView,
        scanner: Scanner,
        names: Names,
        front: Front,
        why_not_registered: Callable[[], str | None],
    ) -> None:
        self._driver_name = settings.paths.driver_name
        self._view = view
        self._scanner = scanner
        self._names = names
        self._front = front
        self._why_not_registered = why_not_registered
        self._writer = SliceWriter(view.api, self._driver_name, settings.node_name)
        self._leaving = False
        # None while GPUs are published.
        self.why_none: str | None = "starting"
        self._notice = Notice(log)
        self.loop = Loop("publishing the node's GPUs", self._round)

    def withdraw(self) -> None:
        """Offer nothing from now on."""
        self._leaving = True
        self.loop.wake()

    def has_slices(self) -> bool:
        return any(map(is_labelled_ours, self._slices_under_our_name()))

    def rival(self, scan: Scan) -> str | None:
        if foreign := self._front.foreign:
            return f"another plugin serves {self._driver_name} at {foreign}: remove one of the two from the node"
        gpus = (usable.gpu for usable in scan.gpus)
        return find_rival(self._driver_name, self._view.node or {}, self._view.slices, gpus)

    def _slices_under_our_name(self) -> list[Object]:
        return [found for found in self._view.slices if found["spec"]["driver"] == self._driver_name]

    def _round(self) -> float:
        scan = Scan() if self._leaving else self._scanner.latest
        node, observed = self._view.node, self._slices_under_our_name()
        # Unlabelled slices are a predecessor's and ours to clear away, unless their plugin is here after all.
        if not all(map(is_labelled_ours, observed)) and self._front.find_foreign():
            observed = list(filter(is_labelled_ours, observed))
        waiting = self._view.why_incomplete() or (None if self._front.foreign else self._why_not_registered())
        if waiting or node is None or scan is None:
            # What an earlier driver published stays up meanwhile, so that a restart goes unseen.
            self._offering_none(waiting or "waiting for NVML", logging.INFO)
            return 0.2
        refusal = self._refusal(scan)
        devices = [] if refusal else self._devices(scan)
        if refusal:
            self._offering_none(refusal, logging.WARNING)
        if not self._writer.converge(node, observed, devices):
            return 0.5
        if not refusal:
            self._offering_none(None, logging.INFO)
        return 60

    def _refusal(self, scan: Scan) -> str | None:
        if self._leaving:
            return "the driver is leaving this node"
        return self.rival(scan) or (None if scan.gpus else "; ".join(scan.troubles))

    def _devices(self, scan: Scan) -> list[Object]:
        named = self._names.of(scan)
        self._names.save()
        return [describe(name, usable, scan) for name, usable in named.items()]

    def _offering_none(self, reason: str | None, level: int) -> None:
        self.why_none = reason
        self._notice.say(reason and f"offering no GPUs: {reason}", level)
