"""Joins the GPUs' usage to the claims that hold them, for `draplugin top` and the metrics. It works only when asked."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from draplugin.driver.device_state import DeviceState, for_the_report
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.reports import DeviceUsage, HolderUsage, NodeUsage
from draplugin.driver.snapshot import NodeSnapshot, instance_ids
from draplugin.driver.state import NodeState
from draplugin.health.usage import Observation
from draplugin.storage import clock


@dataclass(frozen=True)
class Holding:
    holder: HolderUsage
    # On the monotonic clock. A claim whose prepares failed at first has had its hold for longer than its device.
    reserved_at: float


class UsageReporter:
    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._observer = observer
        self._tracker = state.monitor.usage
        self._reservations = state.reservations
        self._holds = state.checkpoint.holds

    def report(self) -> NodeUsage:
        if (snapshot := self._observer.snapshot()) is None:
            return NodeUsage(why_none="its driver is waiting for NVML")
        if not snapshot.gpus:
            return NodeUsage(why_none=f"its driver has no GPUs ({snapshot.why})")
        holdings = self._holdings(snapshot)
        return NodeUsage(
            tuple(
                device
                for gpu in snapshot.gpus
                for device in _devices(snapshot, gpu, self._tracker.current(gpu.uuid), holdings)
            )
        )

    def _holdings(self, snapshot: NodeSnapshot) -> dict[str, list[Holding]]:
        """By the name of a GPU or of a MIG instance."""
        holdings = defaultdict(list)
        for record in self._reservations.records():
            uid = record.claim.uid
            stamp, reserved_at = self._holds.stamp(uid), self._reservations.reserved_at(uid)
            if stamp is None or reserved_at is None:
                continue  # It has just been unprepared.
            held_seconds = max(0, (clock.now_ns() - stamp) // 10**9)
            # Two requests can have the same device. One that has it for work then counts, and not admin access.
            admin_first = sorted(record.allocated_devices, key=lambda each: not each.admin_access)
            for device, each in {each.device: each for each in admin_first}.items():
                access = "admin" if each.admin_access else "mps" if each.mps else "share" if each.share else "exclusive"
                holder = HolderUsage(uid, device, access, held_seconds)
                holdings[device if "-mig-" in device else gpu_of(device)].append(Holding(holder, reserved_at))
        for device, pod in (held for gpu in snapshot.gpus for held in snapshot.plugin_pods(gpu.name)):
            held_seconds = max(0, int(time.time() - (pod.started_at or time.time())))
            holder = HolderUsage("", device, "plugin", held_seconds, pod_uid=pod.uid)
            holdings[device].append(Holding(holder, time.monotonic() - held_seconds))
        return holdings


def with_idle_time(holding: Holding, seen: Observation | None, now: float) -> HolderUsage:
    """NVML's figures are of the whole GPU. So those who share one count as idle only while all of them are."""
    holder = holding.holder
    if seen is None or seen.idle_since is None or holder.access == "admin":
        return holder
    since = max(seen.idle_since, holding.reserved_at)
    # It ends at the latest poll, since nothing is known of the time after that.
    idle_seconds = min(max(0, int(seen.usage.read_at - since)), holder.held_seconds)
    follows_work = seen.saw_work and since == seen.idle_since
    was_held_before = holder.held_seconds > now - since + 1
    return replace(holder, idle_seconds=idle_seconds, idle_is_lower_bound=was_held_before and not follows_work)


def _devices(
    snapshot: NodeSnapshot, gpu: DeviceState, seen: Observation | None, holdings: Mapping[str, Sequence[Holding]]
) -> Iterator[DeviceUsage]:
    """The GPU, and then each of its MIG instances that exists or that a claim has."""
    now, product = time.monotonic(), for_the_report(gpu).product
    note = "" if seen else "NVML is paused" if snapshot.scan.paused else gpu.verdict.reason or "NVML gives no figures"
    holders = tuple(with_idle_time(each, seen, now) for each in holdings.get(gpu.name, ()))
    whole = DeviceUsage(gpu.name, gpu.uuid, product=product, health=gpu.verdict.health, note=note, holders=holders)
    yield _with_figures(whole, seen) if seen else whole

    ids = instance_ids(gpu, snapshot.catalog, snapshot.changes)
    memories = {each.instance: each for each in seen.usage.instances} if seen else {}
    for name in sorted({*ids, *(name for name in holdings if gpu_of(name) == gpu.name)} - {gpu.name}):
        memory = memories.get(ids[name]) if name in ids else None
        yield replace(
            whole,
            name=name,
            parent=gpu.name,
            gpu_instance=ids.get(name),
            health=snapshot.instances.get(name, gpu).verdict.health,
            memory_used_bytes=memory.used_bytes if memory else None,
            memory_total_bytes=memory.total_bytes if memory else None,
            note=note or "NVML has only the memory of a MIG instance",
            holders=tuple(each.holder for each in holdings.get(name, ())),
        )


def _with_figures(gpu: DeviceUsage, seen: Observation) -> DeviceUsage:
    usage = seen.usage
    return replace(
        gpu,
        utilization=usage.utilization,
        memory_used_bytes=usage.memory_used_bytes,
        memory_total_bytes=usage.memory_total_bytes,
        power_watts=None if usage.power_milliwatts is None else usage.power_milliwatts / 1000,
        temperature_celsius=usage.temperature_celsius,
    )
