"""Keeps the API saying what this node offers to the scheduler, which at times is nothing."""

import logging
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from draplugin.cluster.api import ApiError, Object
from draplugin.cluster.features import Feature, Features
from draplugin.cluster.slices import Offer, SliceWriter, is_labelled_ours
from draplugin.cluster.view import NodeView
from draplugin.driver.board import Board, Mode
from draplugin.driver.naming import Names
from draplugin.driver.offer import Offering, Sharing
from draplugin.driver.taints import Taints
from draplugin.kubelet.front import Front
from draplugin.logs import Notice
from draplugin.shim.endpoint import NodeSettings
from draplugin.timing import Loop

log = logging.getLogger(__name__)

_OFFERS_NONE = (Mode.PAUSED, Mode.NO_GPUS, Mode.YIELDING)
_AT_REST_SECONDS = 60


class Publisher:
    def __init__(
        self,
        settings: NodeSettings,
        view: NodeView,
        board: Callable[[], Board | None],
        sharing: Sharing,
        taints: Taints,
        names: Names,
        front: Front,
        why_not_registered: Callable[[], str | None],
    ) -> None:
        self._driver_name = settings.paths.driver_name
        self._view = view
        self._board = board
        self._sharing = sharing
        self._taints = taints
        self._names = names
        self._front = front
        self._why_not_registered = why_not_registered
        self._writer = SliceWriter(view.api, self._driver_name, settings.node_name)
        self._leaving = False
        # None while GPUs are published.
        self.why_none: str | None = "starting"
        self.lacks: list[str] = []
        self.missing_features: set[Feature] = set()
        self.last_published = 0.0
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
            return self._converge(node, observed, lambda _: Offer([], ""))
        try:
            self._names.save()
            delay = self._converge(node, observed, partial(self._offer, board))
        except (ApiError, OSError) as error:
            # A server that is down or throttles us would take no other write either.
            if not isinstance(error, ApiError) or error.status not in (None, HTTPStatus.TOO_MANY_REQUESTS):
                self._writer.take_out(observed, partial(self._is_wrongly_offered, board))
            raise
        if delay == _AT_REST_SECONDS:
            self._offering_none(None, logging.INFO)
        return delay

    def _is_wrongly_offered(self, board: Board, device: Object) -> bool:
        name, has = device["name"], {taint["key"] for taint in device.get("taints") or []}
        if name not in board.catalog.devices or board.is_withheld(name):
            return True
        is_monitor = board.catalog.devices[name].is_monitor
        return not is_monitor and any(taint["key"] not in has for taint in self._taints.of(board.find(name)))

    def _converge(self, node: Object, observed: list[Object], offer: Callable[[Features], Offer]) -> float:
        if not self._writer.converge(node, observed, offer):
            return 0.5
        if not self._view.failure:
            self.last_published = time.time()
        return _AT_REST_SECONDS

    def _offer(self, board: Board, features: Features) -> Offer:
        offering = Offering(board, self._sharing, self._taints, features.has)
        offer = offering.offer()
        for lack in set(offering.lacks) - set(self.lacks):
            log.warning("%s", lack)
        self.lacks = sorted(set(offering.lacks))
        if offering.missing_features != self.missing_features:
            self.missing_features = offering.missing_features
            self.loop.wake()  # They bear on why a GPU is not offered.
        return offer

    def _offering_none(self, reason: str | None, level: int) -> None:
        self.why_none = reason
        self._notice.say(reason and f"offering no GPUs: {reason}", level)
