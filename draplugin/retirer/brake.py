"""The fleet's brake: lets nodes heal failed GPUs until too many fail in a short time, and then none until released.

A GPU counts as its part of one node. So a node that lies about its GPUs can engage the brake, but cannot loosen it.
"""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial
from http import HTTPStatus
from typing import Any

import msgspec

from draplugin.claims.model import is_object_name
from draplugin.cluster.api import Api, ApiError, unless_gone
from draplugin.cluster.brake import GRANTED, RELEASE, STATE, BrakeName, BrakeState, NodeLease
from draplugin.cluster.informer import Informer
from draplugin.cluster.pods import PodName
from draplugin.loops import UNTIL_WOKEN, Loop, Signal
from draplugin.ops.text import duration
from draplugin.ops.uninstall.helm import Release

log = logging.getLogger(__name__)

_MOST_GPUS, _MOST_PODS = 64, 256
# So many fit in a ConfigMap.
_MOST_RECENT = 30_000
_EVICTION_RETRY_SECONDS = 5


@dataclass(frozen=True)
class Limit:
    # Of the fleet's GPUs. With 100 the brake never engages.
    percent: int
    seconds: float


def decide(
    state: BrakeState, leases: Iterable[NodeLease], count_nodes: Callable[[], int], limit: Limit, now: float
) -> tuple[BrakeState, dict[str, frozenset[str]]]:
    """The next state, and by node the GPUs that may be healed. A GPU that fails twice counts once."""
    if limit.percent >= 100:
        return BrakeState(released=state.released), {lease.node: frozenset(lease.request.failed) for lease in leases}
    recent = {key: failure for key, failure in state.recent.items() if now - failure[0] < limit.seconds}
    engaged, granted = state.engaged, {}
    total = sum(1 / gpus for _, gpus in recent.values())
    for lease in leases:
        gpus = max(min(lease.request.gpus, _MOST_GPUS), 1)
        keys = {uuid: _key(lease.node, uuid) for uuid in lease.waiting[:_MOST_GPUS]}
        for uuid, key in keys.items():
            if engaged or key in recent or uuid in lease.request.granted_before:
                continue
            is_too_much = recent and round(100 * (total + 1 / gpus), 6) > limit.percent * count_nodes()
            if is_too_much or len(recent) >= _MOST_RECENT:
                engaged = (
                    f"at {datetime.fromtimestamp(now, UTC):%Y-%m-%d %H:%M} UTC, {len(recent) + 1} GPUs had failed "
                    f"within {duration(limit.seconds)}"
                    + (f", which is more than {limit.percent}% of the fleet" if is_too_much else "")
                )
            else:
                recent[key], total = (round(now), gpus), total + 1 / gpus
        allowed = {*lease.granted, *lease.request.granted_before, *(uuid for uuid in keys if keys[uuid] in recent)}
        granted[lease.node] = frozenset(allowed.intersection(lease.request.failed))
    return replace(state, engaged=engaged, recent=recent), granted


def _key(node: str, uuid: str) -> str:
    return hashlib.blake2b(f"{node}/{uuid}".encode(), digest_size=6).hexdigest()


class Brake:
    def __init__(self, api: Api, release: Release, limit: Limit) -> None:
        self._api = api
        self._release = release
        self._limit = limit
        self._name = name = BrakeName(release.namespace, f"{release.prefix}-brake")
        changed = Signal()
        self._leases = Informer(
            api=api,
            what="the nodes' requests",
            path=lambda: name.leases,
            query=name.of_its_leases,
            changed=changed,
            keep=partial(NodeLease.of, name),
        )
        self._config_maps: Informer[Any] = Informer(
            api=api,
            what="the brake's state",
            path=lambda: name.config_maps,
            query={"fieldSelector": f"metadata.name={name.name}"},
            changed=changed,
        )
        self._tried_at: dict[PodName, float] = {}
        self.loops = [
            self._leases.loop,
            self._config_maps.loop,
            Loop("answering the nodes", self._answer, longest_retry=2, wake_on=[changed]),
            Loop("evicting for the nodes", self._evict, wake_on=[changed]),
        ]

    def _answer(self) -> float:
        if not self._config_maps.objects or self._leases.objects is None:
            return UNTIL_WOKEN
        (config_map,), leases = self._config_maps.objects.values(), list(self._leases.objects.values())
        before, release = BrakeState.of(config_map), (config_map.get("data") or {}).get(RELEASE, "")
        if release != before.released:
            # Those that wait now are not counted, or they would engage it again at once.
            self._grant(leases, {lease.node: frozenset(lease.request.failed) for lease in leases})
            self._save(config_map, BrakeState(released=release))
            log.info("the operator has released the brake")
            return UNTIL_WOKEN
        state, granted = decide(before, leases, cache(self._count_nodes), self._limit, time.time())
        # It is saved first, so that no failure is let through without being counted.
        if state != before and self._save(config_map, state) and state.engaged and not before.engaged:
            log.warning("the brake is engaged: %s", state.engaged)
        elif state == before:
            self._grant(leases, granted)
        return UNTIL_WOKEN

    def _count_nodes(self) -> int:
        return int(self._api.request("GET", self._release.daemonset("driver"))["status"]["desiredNumberScheduled"])

    def _save(self, config_map: Any, state: BrakeState) -> bool:
        """Either way the watch brings a new version, and with it another step."""
        version = {"resourceVersion": config_map["metadata"]["resourceVersion"]}
        patch = {"metadata": version, "data": {STATE: msgspec.json.encode(state).decode()}}
        try:
            self._api.request("PATCH", f"{self._name.config_maps}/{self._name.name}", patch)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return False
        return True

    def _grant(self, leases: Iterable[NodeLease], granted: dict[str, frozenset[str]]) -> None:
        for lease in (lease for lease in leases if granted[lease.node] != lease.granted):
            annotations = {GRANTED: msgspec.json.encode(sorted(granted[lease.node])).decode()}
            path = f"{self._name.leases}/{self._name.lease_name(lease.node)}"
            with unless_gone():
                self._api.request("PATCH", path, {"metadata": {"annotations": annotations}})

    def _evict(self) -> float:
        leases = (lease for lease in (self._leases.objects or {}).values() if lease.granted)
        wanted = {(pod, lease.node) for lease in leases for pod in lease.request.evict[:_MOST_PODS]}
        self._tried_at = {pod: self._tried_at.get(pod, -math.inf) for pod, _ in wanted}
        for pod, node in sorted(wanted):
            if time.monotonic() > self._tried_at[pod] + _EVICTION_RETRY_SECONDS:
                self._tried_at[pod] = time.monotonic()
                self._evict_if_on(node, pod)
        return 1 if wanted else UNTIL_WOKEN

    def _evict_if_on(self, node: str, pod: PodName) -> None:
        try:
            found = is_object_name(pod.namespace) and is_object_name(pod.name) and self._api.find(pod.path)
            if found and (found["spec"].get("nodeName"), found["metadata"]["uid"]) == (node, pod.uid):
                pod.evict(self._api)
        except ApiError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                log.warning("cannot evict pod %s/%s for node %s: %s", pod.namespace, pod.name, node, error)
