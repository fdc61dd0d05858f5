"""Has monitoring pods let go of a GPU for its reset, and sees to it that they have all GPUs again afterwards.

GPU Operator's stay away while their label says so. One with admin access is deleted, and its replacement's prepare
waits for the reset. What we have paused shows in the label's value and the GPU's ResetState, so it outlives a crash.
"""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from draplugin.claims.model import Claim
from draplugin.cluster.api import ApiError
from draplugin.cluster.pods import NodePod
from draplugin.cluster.slices import devices_of
from draplugin.driver.device_state import DeviceState
from draplugin.driver.devices import gpu_of
from draplugin.driver.state import NodeState
from draplugin.errors import Busy

log = logging.getLogger(__name__)

# The chart's admission policy has these too.
_LABELS = {f"nvidia.com/gpu.deploy.{name}" for name in ("dcgm", "dcgm-exporter", "dcgm-dra", "dcgm-exporter-dra")}
_PAUSED = "paused-for-gpu-reset"


class LettingGo(Busy):
    """The monitors have been told, and will soon have gone."""


class NotOursToStop(Busy):
    """A monitor has the GPU, and may have it for good."""


class Monitors:
    def __init__(self, state: NodeState) -> None:
        self._cache = state.context.cache
        self._store = state.resets
        self._reservations = state.reservations
        self._driver_name = state.paths.driver_name

    def pause(self, gpu: DeviceState, admin_claims: Sequence[Claim]) -> None:
        """Raises LettingGo until none has the GPU, or NotOursToStop."""
        admins = [pod for claim in admin_claims for pod in self._pods_of(claim)]
        for claim in admin_claims:
            if not (pods := self._pods_of(claim)) or not all(pod.is_replaced or pod.is_terminating for pod in pods):
                raise NotOursToStop(
                    f"claim {claim} has admin access to it, and no controller replaces its pods: stop them"
                )
        running = self._labels_with("true", _PAUSED)
        operands = [pod for pod in self._cache.pods if pod.selects_on & running and not pod.has_ended]
        if not (admins or operands):
            return
        state, first = self._store.get(gpu.uuid), [*admins, *operands][0]
        owners = tuple(sorted({*state.monitor_owners, *(pod.owner_uid for pod in admins if pod.owner_uid)}))
        self._store.update(gpu.uuid, awaits_monitors=True, monitor_owners=owners)
        try:
            self._relabel({key: _PAUSED for pod in operands for key in pod.selects_on & self._labels_with("true")})
            for pod in (pod for pod in admins if pod not in operands):
                self._delete(pod, f"for the reset of {gpu.name}")
        except ApiError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                raise NotOursToStop(f"only with health.autoReset may the driver stop pod {first}") from error
            log.warning("cannot stop the monitors yet: %s", error)
        raise LettingGo(f"the monitoring pod {first} has yet to let go of it")

    def resume(self, gpus: Sequence[DeviceState], still_paused: set[str]) -> bool:
        """`still_paused` are the UUIDs of the GPUs that wait for them. Returns whether to look again soon."""
        for uuid, state in self._store.latest.items():
            if state.awaits_monitors and uuid not in still_paused:
                self._store.update(uuid, awaits_monitors=False)
        if still_paused:
            return True
        self._relabel(dict.fromkeys(self._labels_with(_PAUSED), "true"))
        unfinished = [gpu for gpu in gpus if self._store.get(gpu.uuid).monitor_owners and not self._give_back(gpu)]
        return bool(unfinished)

    def _give_back(self, gpu: DeviceState) -> bool:
        """With no device taints the GPU was in no slice, so a replacement was allocated only the others."""
        slices = (found for found in self._cache.slices if found["spec"]["driver"] == self._driver_name)
        if not any(gpu_of(device["name"]) == gpu.name for found in slices for device in devices_of(found)):
            return True
        state, records = self._store.get(gpu.uuid), self._reservations.records()
        pods = [pod for pod in self._cache.pods if pod.owner_uid in state.monitor_owners]
        pods = [pod for pod in pods if not (pod.is_terminating or pod.has_ended)]
        has = {pod: {gpu_of(name) for r in records if _is_of(pod, r.claim) for name in r.devices} for pod in pods}
        if not (self._cache.knows_all_pods and all(has.values())):
            return False  # It is not prepared yet.
        for pod in (pod for pod in pods if gpu.name not in has[pod]):
            self._delete(pod, f"so that its replacement has {gpu.name} again")
        self._store.update(gpu.uuid, monitor_owners=())
        return True

    def _pods_of(self, claim: Claim) -> list[NodePod]:
        return [pod for pod in self._cache.pods if _is_of(pod, claim)]

    def _delete(self, pod: NodePod, why: str) -> None:
        if not pod.is_terminating:
            self._cache.api.delete(f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}", {"uid": pod.uid})
            log.info("deleted the monitoring pod %s, %s", pod, why)

    def _labels_with(self, *values: str) -> set[str]:
        labels = (node["metadata"].get("labels") or {}) if (node := self._cache.node) else {}
        return {key for key in _LABELS if labels.get(key) in values}

    def _relabel(self, labels: Mapping[str, str]) -> None:
        if labels and (node := self._cache.node):
            # With its version, so that what an operator has just set is never overwritten.
            patch = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"], "labels": labels}}
            self._cache.api.request("PATCH", f"/api/v1/nodes/{node['metadata']['name']}", patch)
            log.info("set the node's labels %s", ", ".join(f"{key}={value}" for key, value in labels.items()))


def _is_of(pod: NodePod, claim: Claim) -> bool:
    return (claim.namespace, claim.name) in pod.read_only.claims
