"""Decides what this node offers to the scheduler, and keeps the API saying so."""

import json
import logging
from collections.abc import Callable

from draplugin.cluster.api import Object
from draplugin.cluster.slices import SliceWriter, is_labelled_ours
from draplugin.cluster.view import NodeView
from draplugin.driver.board import Board, Mode
from draplugin.driver.devices import describe
from draplugin.driver.naming import Names
from draplugin.driver.taints import Taints
from draplugin.kubelet.front import Front
from draplugin.logs import Notice
from draplugin.shim.endpoint import NodeSettings
from draplugin.timing import Loop

log = logging.getLogger(__name__)

_OFFERS_NONE = (Mode.PAUSED, Mode.NO_GPUS, Mode.YIELDING)


class Publisher:
    def __init__(
        self,
        settings: NodeSettings,
        view: NodeView,
        board: Callable[[], Board | None],
        taints: Taints,
        names: Names,
        front: Front,
        why_not_registered: Callable[[], str | None],
    ) -> None:
        self._driver_name = settings.paths.driver_name
        self._view = view
        self._board = board
        self._taints = taints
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

    def _slices_under_our_name(self) -> list[Object]:
        return [found for found in self._view.slices if found["spec"]["driver"] == self._driver_name]

    def _round(self) -> float:
        board, node, observed = self._board(), self._view.node, self._slices_under_our_name()
        # Unlabelled slices are a predecessor's and ours to clear away, unless their plugin is here after all.
        if not all(map(is_labelled_ours, observed)) and self._front.find_foreign():
            observed = list(filter(is_labelled_ours, observed))
        waiting = self._view.why_incomplete() or (None if self._front.foreign else self._why_not_registered())
        if waiting or node is None or (board is None and not self._leaving):
            # What an earlier driver published stays up meanwhile, so that a restart goes unseen.
            self._offering_none(waiting or "waiting for NVML", logging.INFO)
            return 0.2
        if board is None or self._leaving or board.mode in _OFFERS_NONE:
            reason = board.why if board and not self._leaving else "the driver is leaving this node"
            self._offering_none(reason, logging.WARNING)
            return 60 if self._writer.converge(node, observed, None) else 0.5
        self._names.save()
        self._writer.note = json.dumps(
            {
                g.name: {"uuid": g.uuid, "health": g.verdict.health, "reason": g.verdict.reason, "cordon": g.cordon}
                for g in board.gpus
            }
        )
        if not self._writer.converge(node, observed, self._devices(board)):
            return 0.5
        self._offering_none(None, logging.INFO)
        return 60

    def _devices(self, board: Board) -> list[Object]:
        return [
            describe(gpu.name, gpu.usable, board.scan)
            | ({"taints": taints} if (taints := self._taints.of(gpu)) else {})
            for gpu in board.gpus
            if gpu.usable
        ]

    def _offering_none(self, reason: str | None, level: int) -> None:
        self.why_none = reason
        self._notice.say(reason and f"offering no GPUs: {reason}", level)
