"""The metrics that only the active driver has. Each label's values are bounded by the node's GPUs and claims."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from draplugin.claims.model import Claim
from draplugin.driver.active import ActiveDriver
from draplugin.driver.devices import gpu_of
from draplugin.driver.gpu_seconds import Totals
from draplugin.driver.idle_tests import OUTCOMES
from draplugin.driver.reports import DeviceUsage
from draplugin.driver.snapshot import Mode, NodeSnapshot
from draplugin.errors import Problem
from draplugin.health.model import Cure
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.paths import NodePaths
from draplugin.plugin.metrics import gauge, gauges

# The most that a scrape waits for the names of new pods.
_API_SECONDS = 2
_HOLDER_LABELS = "gpu uuid device claim workload_namespace workload_pod"


class DriverMetrics:
    def __init__(self, paths: NodePaths, active: Callable[[], ActiveDriver | None]) -> None:
        self._paths = paths
        self._active = active
        # Pods' names by claim UID and pod UIDs. The kubelet knows the UIDs, so the API is asked only after a change.
        self._pods: dict[tuple[str, tuple[str, ...]], list[str]] = {}

    def collect(self) -> Iterator[Metric]:
        if not ((active := self._active()) and (snapshot := active.observer.snapshot())):
            return
        yield gauges("mode", "1 for the driver's mode", "mode", (([mode], mode == snapshot.mode) for mode in Mode))
        health = (([gpu.name, gpu.uuid, gpu.verdict.health, gpu.verdict.code], 1) for gpu in snapshot.devices)
        yield gauges("gpu_health", "Each GPU's verdict", "gpu uuid health reason", health)
        cordons = (([gpu.name, gpu.uuid], gpu.cordon is not None) for gpu in snapshot.gpus)
        yield gauges("gpu_cordoned", "Whether the operator has cordoned the GPU", "gpu uuid", cordons)
        uuids = {gpu.name: gpu.uuid for gpu in snapshot.gpus}
        # By claim UID and device, the labels of a series for each of the claim's pods.
        labels = {
            (claim.uid, device): [
                [gpu_of(device), uuids.get(gpu_of(device), ""), device, claim.name or claim.uid, claim.namespace, pod]
                for pod in pods or [""]
            ]
            for claim, devices, pods in self._holders(active)
            for device in devices
        }
        for gpu in snapshot.gpus:
            for device, pod in snapshot.plugin_pods(gpu.name):
                labels[pod.uid, device] = [[gpu.name, gpu.uuid, device, "", pod.namespace, pod.name or pod.uid]]
        held = ((each, 1) for series in labels.values() for each in series)
        yield gauges("gpu_holder", "Which pod has which device", _HOLDER_LABELS, held)
        usage = active.usage.report().devices
        yield from _figures(usage)
        yield from _holder_times(usage, labels)
        yield from _gpu_seconds(active.gpu_seconds.by_namespace)
        yield gauge(
            "last_publish_timestamp_seconds", "When the slices were last known right", active.publisher.last_published
        )
        now, since = time.monotonic(), {uuid: each.since for uuid, each in snapshot.stuck.items()}
        undoing = (([gpu.name], now - since.get(gpu.uuid, now)) for gpu in snapshot.gpus)
        yield gauges("oldest_undo_age_seconds", "How long undoing a change has been failing", "gpu", undoing)
        yield from _remediation(active, snapshot)
        errors = CounterMetricFamily("draplugin_gpu_program_errors", "XIDs 13 and 31 of pods", labels=["gpu", "blame"])
        for series in ((gpu.name, blame) for gpu in snapshot.gpus for blame in ("workload", "unknown")):
            errors.add_metric(series, active.culprits.counts[series])
        yield errors
        yield from _between_tenants(active, snapshot)
        with_mps = sum(
            any(each.mps for each in record.allocated_devices) for record in active.state.reservations.records()
        )
        down = min(len(snapshot.mps_troubles), with_mps)
        claims = ((["up"], with_mps - down), (["down"], down))
        yield gauges("mps_claims", "Claims that use MPS, by the state of their control daemons", "daemon", claims)

    def _holders(self, active: ActiveDriver) -> Iterator[tuple[Claim, set[str], list[str]]]:
        kubelet_claims, known, end = read_kubelet_checkpoint(self._paths) or {}, {}, time.monotonic() + _API_SECONDS
        for record in active.state.reservations.records():
            if not (devices := {held.device for held in record.held_devices}):
                continue
            key = (record.claim.uid, entry.pod_uids if (entry := kubelet_claims.get(record.claim.uid)) else ())
            if key in self._pods:
                known[key] = self._pods[key]
            elif (seconds := end - time.monotonic()) > 0:
                with suppress(Problem):
                    known[key] = list(active.state.claims.allocation(record.claim, seconds).pods.values())
            yield record.claim, devices, known.get(key, [])
        self._pods = known


def _figures(devices: Sequence[DeviceUsage]) -> Iterator[Metric]:
    """A figure that is not available has no series. Each `gpu_` metric has one series for a UUID, so that it joins."""

    def of_gpus(name: str, text: str, figure: Callable[[DeviceUsage], float | None], per: int = 1) -> Metric:
        values = ((gpu, figure(gpu)) for gpu in devices if not gpu.parent)
        rows = (([gpu.name, gpu.uuid], value / per) for gpu, value in values if value is not None)
        return gauges(f"gpu_{name}", text, "gpu uuid", rows)

    yield of_gpus("utilization_ratio", "The part of the time that a kernel ran", lambda gpu: gpu.utilization, per=100)
    yield of_gpus("memory_used_bytes", "Memory that processes have allocated", lambda gpu: gpu.memory_used_bytes)
    yield of_gpus("memory_total_bytes", "The GPU's memory", lambda gpu: gpu.memory_total_bytes)
    yield of_gpus("power_watts", "The board's power draw", lambda gpu: gpu.power_watts)
    yield of_gpus("temperature_celsius", "The die's temperature", lambda gpu: gpu.temperature_celsius)
    instances = (
        ([each.parent, each.uuid, each.name, str(each.gpu_instance)], each.memory_used_bytes)
        for each in devices
        if each.parent and each.memory_used_bytes is not None
    )
    yield gauges("mig_memory_used_bytes", "Memory in use in a MIG instance", "gpu uuid device gpu_instance", instances)


def _holder_times(
    devices: Sequence[DeviceUsage], labels: Mapping[tuple[str, str], list[list[str]]]
) -> Iterator[Metric]:
    holders = [
        (each, holder)
        for device in devices
        for holder in device.holders
        for each in labels.get((holder.claim_uid or holder.pod_uid, holder.device), [])
    ]
    held = ((each, holder.held_seconds) for each, holder in holders)
    yield gauges("gpu_held_seconds", "How long the claim has had the device", _HOLDER_LABELS, held)
    idle = ((each, holder.idle_seconds) for each, holder in holders if holder.idle_seconds is not None)
    yield gauges("gpu_idle_seconds", "How long the claim's GPU has been seen to do no work", _HOLDER_LABELS, idle)


def _gpu_seconds(by_namespace: Mapping[str, Totals]) -> Iterator[Metric]:
    labels = ["workload_namespace"]
    allocated = CounterMetricFamily("draplugin_allocated_gpu_seconds", "GPU time that was held", labels=labels)
    busy = CounterMetricFamily("draplugin_busy_gpu_seconds", "The part of it in which a kernel ran", labels=labels)
    for namespace, totals in by_namespace.items():
        allocated.add_metric([namespace], totals.allocated)
        busy.add_metric([namespace], totals.busy)
    yield from (allocated, busy)


def _between_tenants(active: ActiveDriver, snapshot: NodeSnapshot) -> Iterator[Metric]:
    dirty = set(map(gpu_of, active.state.dirty.latest))
    rows = (([gpu.name, gpu.uuid], gpu.name in dirty) for gpu in snapshot.gpus)
    yield gauges("gpu_dirty", "Whether its memory is in use outside any claim", "gpu uuid", rows)
    tests = CounterMetricFamily("draplugin_gpu_tests", "Tests of an idle GPU", labels=["gpu", "outcome"])
    for gpu in snapshot.gpus:
        for outcome in OUTCOMES:
            tests.add_metric([gpu.name, outcome], active.idle_tests.counts[gpu.name, outcome])
    yield tests
    tested = active.state.tested
    speeds = (([gpu.name, gpu.uuid], speed) for gpu in snapshot.gpus if (speed := tested.get(gpu.uuid).speed))
    yield gauges("gpu_copy_bytes_per_second", "How fast it copied in its last test", "gpu uuid", speeds)


def _remediation(active: ActiveDriver, snapshot: NodeSnapshot) -> Iterator[Metric]:
    evictions = CounterMetricFamily("draplugin_evictions", "Pods evicted from a failed GPU", labels=["gpu"])
    resets = CounterMetricFamily("draplugin_gpu_resets", "Tries to reset a GPU", labels=["gpu", "outcome"])
    for gpu in snapshot.gpus:
        evictions.add_metric([gpu.name], active.evictor.counts[gpu.name])
        for outcome in ("ok", "error"):
            resets.add_metric([gpu.name, outcome], active.resets.counts[gpu.name, outcome])
    restraint = active.state.restraint
    undone = CounterMetricFamily(
        "draplugin_dry_run_actions", "What a dry run has left undone", labels=["gpu", "action"]
    )
    for gpu, action in itertools.product(snapshot.gpus, ("evict", "reset")):
        undone.add_metric([gpu.name, action], restraint.counts[gpu.name, action])
    yield from (evictions, resets, undone)
    braked = (([gpu.name, gpu.uuid], gpu.uuid in restraint.braked) for gpu in snapshot.gpus)
    yield gauges("gpu_braked", "Whether the GPU's healing waits for the fleet's brake", "gpu uuid", braked)
    failures = (([gpu.name, gpu.uuid], active.history.failures_in_a_day(gpu.uuid)) for gpu in snapshot.gpus)
    yield gauges("gpu_recent_failures", "How often the GPU has become unhealthy in the last day", "gpu uuid", failures)
    repairs = (
        ([gpu.name, gpu.uuid, cure], gpu.needs == cure) for gpu in snapshot.gpus for cure in (Cure.REBOOT, Cure.REPLACE)
    )
    yield gauges("gpu_needs_repair", "Whether a reset cannot cure the GPU, and what would", "gpu uuid repair", repairs)
