"""Looks for everybody else who offers or holds this node's GPUs: device plugins, their pods, and DRA drivers."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from draplugin.claims.checkpoint import Checkpoint
from draplugin.cluster.informer import NodeCache
from draplugin.cluster.pods import NodePod
from draplugin.cluster.slices import devices_of, is_labelled_ours
from draplugin.cluster.types import Node, ResourceSlice
from draplugin.driver.devices import DeviceNames, gpu_of
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.rivals import Rival, Taken, is_named_for_gpus, taken_by
from draplugin.gpu.scanner import Scan
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.kubelet.device_manager import DeviceManagerState, are_nvidia_ids, read_device_manager
from draplugin.paths import NodePaths
from draplugin.plugin.election import Election
from draplugin.plugin.settings import NodeSettings
from draplugin.storage.checksummed import ChecksummedFile, Damaged
from draplugin.storage.safe_dir import SafeDir

_IDENTIFIERS = ("uuid", "parentUUID", "pciBusID")
_OPERATORS_LABEL = "nvidia.com/gpu.deploy.device-plugin"


class Conflicts:
    def __init__(
        self,
        *,
        settings: NodeSettings,
        election: Election,
        cache: NodeCache,
        orphans: OrphanContainers,
        names: DeviceNames,
    ) -> None:
        self._paths = settings.paths
        # The placeholder has waited for the whole of it before the kubelet's file shows that a plugin has gone.
        self._patience = settings.patience / 2
        self._election = election
        self._cache = cache
        self._orphans = orphans
        self._names = names
        self._plugins = SafeDir(self._paths.state.parents[1].resolve())
        # By resource, what its plugin was last seen to offer, and when. Both are replaced and never modified.
        self._offers: dict[str, tuple[frozenset[str], float]] = {}
        self._ended_pods: frozenset[str] = frozenset()
        # As last read.
        self._state: DeviceManagerState | None = None

    def under_our_name(self) -> str | None:
        if not (other := self._election.other_plugin):
            return None
        return f"another plugin serves {self._paths.driver_name} at {other}: remove one of the two from the node"

    def rivals(self) -> tuple[Rival, ...]:
        """As they are at this moment."""
        try:
            self._state = state = read_device_manager(self._paths.device_plugins)
        except OSError as error:
            if self._state is None:
                who = "a device plugin, for all that is known"
                return (Rival(who, frozenset(), True, f"cannot read which GPUs a device plugin has: {error}"),)
            state = self._state
        return (
            *self._device_plugins(state, self._cache.node or {}),
            *_other_drivers(self._paths.driver_name, self._cache.slices),
            *self._device_plugins_pods(state),
            *self._other_installs(),
        )

    def taken(self, scan: Scan, rivals: tuple[Rival, ...] | None = None) -> dict[str, Taken]:
        rivals = self.rivals() if rivals is None else rivals
        return taken_by(rivals, scan, self._names.uuids(scan), self._names.catalog(scan))

    def _device_plugins(self, state: DeviceManagerState, node: Node) -> Iterator[Rival]:
        """One that restarts, or that GPU Operator has paused, has not left."""
        now, capacity = time.monotonic(), (node.get("status") or {}).get("capacity") or {}
        pod = next((pod for pod in self._cache.pods if pod.is_nvidias_device_plugin and not pod.has_ended), None)
        is_paused = ((node.get("metadata") or {}).get("labels") or {}).get(_OPERATORS_LABEL, "").startswith("paused")
        offers = {
            resource: (ids, now if pod or is_paused else seen_at)
            for resource, (ids, seen_at) in self._offers.items()
            if pod or is_paused or now < seen_at + self._patience
        }
        for resource, ids in state.registered.items():
            if ids:
                # It does not list a device that it finds unhealthy, and offers that again when it restarts.
                has_unhealthy = resource in offers and capacity.get(resource) == str(len(ids | offers[resource][0]))
                offers[resource] = (ids | offers[resource][0] if has_unhealthy else ids, now)
        self._offers = offers
        yield from (_device_plugin(resource, ids) for resource, (ids, _) in offers.items())
        yield from (_device_plugin(resource) for resource in _allocatable(node) if resource not in offers)
        # The placeholder has emptied the kubelet's list of one that is paused, but its resource is still there.
        is_coming = pod or (is_paused and any(map(is_named_for_gpus, (*state.registered, *capacity))))
        if is_coming and not any(are_nvidia_ids(ids) for ids, _ in offers.values()):
            who = f"the device plugin in pod {pod}" if pod else "the device plugin that GPU Operator has paused"
            yield Rival(
                who, frozenset(), True, f"{who} has yet to say which GPUs it hands out: remove it from the node"
            )

    def _device_plugins_pods(self, state: DeviceManagerState) -> Iterator[Rival]:
        pods = {pod.kubelet_uid: pod for pod in self._cache.pods} if state.allocated else {}
        unlisted = {entry.pod_uid for entry in state.allocated} - pods.keys()
        self._ended_pods = ended = frozenset(uid for uid in unlisted if uid in self._ended_pods or self._has_gone(uid))
        for entry in state.allocated:
            pod = pods.get(entry.pod_uid) or NodePod(entry.pod_uid, has_ended=entry.pod_uid in ended)
            if not pod.has_ended:
                is_named = is_named_for_gpus(entry.resource, has_ids=True)
                yield Rival(f"pod {pod}, which has it from a device plugin", entry.ids, is_named, pod=pod)

    def _has_gone(self, pod_uid: str) -> bool:
        """For a pod that the API server has not told us of. After a force-deletion it may still run."""
        return not (self._orphans.runs(pod_uid) if self._cache.knows_all_pods else self._orphans.is_known(pod_uid))

    def _other_installs(self) -> Iterator[Rival]:
        """The claims of a draplugin of another driver name, installed or not."""
        for name in self._plugins.names():
            if name != self._paths.driver_name and (theirs := replace(self._paths, driver_name=name)).claims.is_dir():
                with suppress(OSError):
                    yield from (Rival(holder, frozenset([uuid])) for uuid, holder in _held(theirs))


def _allocatable(node: Node) -> list[str]:
    allocatable = (node.get("status") or {}).get("allocatable") or {}
    return [resource for resource, count in allocatable.items() if "/" in resource and count != "0"]


def _device_plugin(resource: str, ids: frozenset[str] = frozenset()) -> Rival:
    conflict = f"a device plugin hands out this node's GPUs as {resource}: remove it from the node"
    return Rival(f"the device plugin for {resource}", ids, is_named_for_gpus(resource, has_ids=bool(ids)), conflict)


def _other_drivers(driver_name: str, slices: list[ResourceSlice]) -> Iterator[Rival]:
    for found in slices:
        other = found["spec"]["driver"]
        # Two installs of draplugin must not both give way, so the one whose driver name sorts first keeps the GPUs.
        if other != driver_name and not (is_labelled_ours(found) and other > driver_name):
            conflict = (
                f"the DRA driver {other} hands out this node's GPUs in ResourceSlice "
                f"{found['metadata']['name']}: remove one of the two drivers from the node"
            )
            yield Rival(f"the DRA driver {other}", frozenset(_identifiers(found)), conflict=conflict)


def _identifiers(resource_slice: ResourceSlice) -> set[str]:
    return {
        value.get("string", "")
        for device in devices_of(resource_slice)
        for key, value in (device.get("attributes") or {}).items()
        if key.rpartition("/")[2] in _IDENTIFIERS
    }


def _held(paths: NodePaths) -> Iterator[tuple[str, str]]:
    checkpoint, kubelet_claims = Checkpoint(paths), read_kubelet_checkpoint(paths)
    uuids = ChecksummedFile(SafeDir(paths.state), "names.json").read().get("gpus")
    # A hold that the kubelet no longer lists was unprepared by some other plugin.
    for uid in checkpoint.holds.uids() if kubelet_claims is None else kubelet_claims.keys():
        record, entry = None, (kubelet_claims or {}).get(uid)
        with suppress(Damaged):
            record = checkpoint.records.read(uid)
        if holder := record or entry:
            for allocated in holder.allocated_devices:
                if (
                    not allocated.admin_access
                    and isinstance(uuids, dict)
                    and (uuid := uuids.get(gpu_of(allocated.device)))
                ):
                    yield str(uuid), f"claim {holder.claim} of the driver {paths.driver_name}"
