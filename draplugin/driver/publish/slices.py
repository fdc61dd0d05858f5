"""Decides which devices the node offers, on what terms, and how they are spread over slices."""

from collections.abc import Callable
from dataclasses import dataclass, field

from draplugin.cluster.features import COUNTERS_CRASH, Feature
from draplugin.cluster.slices import DesiredPool
from draplugin.cluster.types import CounterSet, JsonObject, SliceDevice, SliceSpec
from draplugin.driver.device_state import DeviceState, for_the_slice
from draplugin.driver.devices import Device, Sharing
from draplugin.driver.publish.attributes import capacities_of, describe, quantities, quantity
from draplugin.driver.publish.counters import counters_of, essential, largest_capacities
from draplugin.driver.publish.notes import encoded, node_note
from draplugin.driver.publish.packing import PartitionedGpu, with_counters_apart, with_counters_beside
from draplugin.driver.publish.padding import DEVICES_PER_SLICE, LEAST_PADDING
from draplugin.driver.snapshot import NodeSnapshot
from draplugin.driver.taints import Taints
from draplugin.gpu.changes import NO_CHANGES
from draplugin.health.model import Health
from draplugin.names import NO_EXTENDED_RESOURCES, NoExtendedResources

# The limit for a device's attributes and capacities together.
_FIELDS_PER_DEVICE = 32
_MIB = 1 << 20


@dataclass
class SliceBuilder:
    """Builds the slices for one snapshot. `has` may make a request, so it is called only for needed features."""

    snapshot: NodeSnapshot
    sharing: Sharing
    taints: Taints
    has: Callable[[Feature], bool]
    no_extended_resources: NoExtendedResources | None = None
    # The GPUs as the scheduler should try them. Empty if that makes no difference.
    order: tuple[str, ...] = ()
    # A warning for each setting that has no effect here.
    lacks: list[str] = field(default_factory=list)
    missing_features: set[Feature] = field(default_factory=set)

    def offer(self) -> DesiredPool:
        plain, partitioned = [], []
        if self.sharing.dynamic_mig:
            plain += [describe(monitor, self.snapshot.scan) for monitor in self.snapshot.catalog.monitors]
        for gpu in sorted(self.snapshot.gpus, key=self._preference):
            devices = self.snapshot.catalog.by_gpu.get(gpu.name, [])
            if not self._partitions(gpu):
                plain += self._without_counters(gpu, devices)
            elif devices:
                partitioned.append(self._with_counters(gpu, devices))
        shared = [device for device in plain if "allowMultipleAllocations" in device]
        plain = [device for device in plain if "allowMultipleAllocations" not in device]
        chunks = [*_in_slices(plain, DEVICES_PER_SLICE), *_in_slices(shared, DEVICES_PER_SLICE - LEAST_PADDING)]
        contents = [*chunks, *self._packed(partitioned)] or [{}]
        published = {device["name"] for content in contents for device in content.get("devices") or []}
        return DesiredPool(contents, self._note(published), node_note(self.snapshot))

    def _preference(self, gpu: DeviceState) -> tuple[bool, int]:
        place = self.order.index(gpu.name) if gpu.name in self.order else len(self.order)
        return gpu.verdict.health == Health.DEGRADED, place

    def _note(self, published: set[str]) -> str:
        notes = {device.name: for_the_slice(device) for device in self.snapshot.devices}
        for gpu in self.snapshot.gpus:
            has_dynamic = self._partitions(gpu)
            devices = (d for d in self.snapshot.catalog.by_gpu.get(gpu.name, []) if has_dynamic or not d.is_dynamic)
            if withdrawn := {device.name: device.profile_name for device in devices if device.name not in published}:
                notes[gpu.name]["withdrawn"] = withdrawn
            if pods := self.snapshot.plugin_pods(gpu.name):
                notes[gpu.name]["pluginPods"] = [
                    {"namespace": pod.namespace, "name": pod.name, "uid": pod.uid, "device": device}
                    for device, pod in pods
                ]
        return encoded(notes)

    def _require(self, feature: Feature, what: str, why: str = "") -> bool:
        if not (is_on := self.has(feature)):
            self.missing_features.add(feature)
            self.lacks.append(f"{what} is off, since {why or f'the API server lacks the gate {feature}'}")
        return is_on

    def _partitions(self, gpu: DeviceState) -> bool:
        if not (self.sharing.dynamic_mig and gpu.usable and self._require(Feature.COUNTERS, "dynamic MIG")):
            return False
        if not self._require(Feature.SAFE_COUNTERS, "dynamic MIG", COUNTERS_CRASH):
            return False
        facts = gpu.usable.gpu
        if not facts.can_be_partitioned:
            why = "have no MIG, or need 'nvidia-smi -mig 1' and a reset first"
            why = "are vGPUs, and can be partitioned only by the hypervisor" if facts.is_vgpu else why
            self.lacks.append(f"dynamic MIG leaves out GPUs of type {facts.product}, which {why}")
        return facts.can_be_partitioned

    def _is_shown(self, device: Device) -> bool:
        if self.snapshot.is_withheld(device.name):
            return False
        return not self.taints.of(self.snapshot.find(device.name)) or self.has(Feature.TAINTS)

    def _describe(self, device: Device, capacities: dict[str, int] | None = None) -> SliceDevice:
        capacities = capacities or capacities_of(device)
        described, published = describe(device, self.snapshot.scan), quantities(capacities)
        if self.no_extended_resources:
            described["attributes"][NO_EXTENDED_RESOURCES] = {"string": self.no_extended_resources}
        taints = self.taints.of(state := self.snapshot.find(device.name))
        for taint in taints:
            if taint["effect"] == "NoExecute" and not self.has(Feature.TOLERATIONS):
                taint["effect"] = "NoSchedule"
        if (informative := self.taints.informative(state)) and self.has(Feature.TAINT_EFFECT_NONE):
            taints += informative
        if taints:
            described["taints"] = taints
        if (shares := self._shares(capacities)) and self._require(Feature.SHARES, "sharing by consumable capacity"):
            described["allowMultipleAllocations"], published = True, _shared(capacities, shares)
        if len(described["attributes"]) + len(published) > _FIELDS_PER_DEVICE:
            # The server would refuse the whole slice. The memory slices can go, since the name gives their place.
            published = {name: value for name, value in published.items() if not name.startswith("memorySlice")}
        return described | {"capacity": published} if published else described

    def _shares(self, capacities: dict[str, int]) -> int | str | None:
        if self.sharing.shares == "memory" and "memory" not in capacities:
            self.lacks.append("a GPU whose memory size is not known is not shared by memory")
            return None
        return self.sharing.shares

    def _without_counters(self, gpu: DeviceState, devices: list[Device]) -> list[SliceDevice]:
        # The whole GPU cannot be offered while it still has instances from when dynamicMig was on.
        is_partitioned = self.snapshot.changes.get(gpu.uuid, NO_CHANGES).mig_mode
        shown = filter(self._is_shown, devices)
        return [self._describe(device) for device in shown if device.static or not (device.profile or is_partitioned)]

    def _with_counters(self, gpu: DeviceState, devices: list[Device]) -> PartitionedGpu:
        name, counters = f"{gpu.name}-counter-set", counters_of(devices)
        if self.has(Feature.COUNTERS_BESIDE_DEVICES):
            # Such a slice has room for few counters. Later ones keep them all, since Kueue can count quota in them.
            counters = essential(counters, devices)
        # The scheduler stops counting an allocated device that leaves its slice, so those that overlap it go too.
        out = {device.name for device in devices if not self._is_shown(device)}
        blocked = out & (self.snapshot.instances.keys() | self.snapshot.withheld.keys())
        if stuck := self.snapshot.stuck.get(gpu.uuid):
            blocked |= stuck.instances & self.snapshot.catalog.devices.keys()
            out |= {gpu.name, *blocked}
        # Before 1.36.2 it does not count a device that is allocated in shares either (kubernetes#139034).
        blocked |= self.snapshot.shared & {device.name for device in devices}
        out |= {other for each in blocked for other in self.snapshot.catalog.overlapping(each)}
        offered = []
        for device in (device for device in devices if device.name not in out):
            if device.static:
                offered.append((device, self._describe(device)))
            elif device.name in counters.needs:
                described = self._describe(device, None if device.profile else largest_capacities(device))
                described["consumesCounters"] = [
                    {"counterSet": name, "counters": quantities(counters.needs[device.name])}
                ]
                offered.append((device, described))
        changes = self.snapshot.changes.get(gpu.uuid, NO_CHANGES)
        has_instances = bool(changes.instances or devices[0].usable.gpu.mig.instances)
        counter_set: CounterSet = {"name": name, "counters": quantities(counters.totals)}
        return PartitionedGpu(offered, counter_set, has_instances, self._preference(gpu))

    def _packed(self, gpus: list[PartitionedGpu]) -> list[SliceSpec]:
        if not gpus:
            return []
        if not self.has(Feature.COUNTERS_BESIDE_DEVICES):
            return with_counters_apart(gpus)
        if any("allowMultipleAllocations" in described for gpu in gpus for _, described in gpu.devices):
            # This leaves room for padding.
            return [content for gpu in gpus for content in with_counters_beside([gpu])]
        return with_counters_beside(gpus)


def _in_slices(devices: list[SliceDevice], size: int) -> list[SliceSpec]:
    return [{"devices": devices[at : at + size]} for at in range(0, len(devices), size)]


def _shared(capacities: dict[str, int], shares: int | str) -> dict[str, JsonObject]:
    def policy(default: int, least: int, most: int, step: int) -> JsonObject:
        steps = {"step": quantity(step)} if least + step <= most else {}
        limits = {"min": quantity(least), "max": quantity(most)} | steps
        return {"value": quantity(most), "requestPolicy": {"default": quantity(default), "validRange": limits}}

    # With no policy a claim takes all of a capacity, and so a MIG instance's engines would leave none to share.
    shared = {name: policy(0, 0, count, 1) for name, count in capacities.items()}
    if memory := capacities.get("memory", 0) // _MIB * _MIB:
        shared["memory"] = policy(memory, _MIB, memory, _MIB) if shares == "memory" else policy(0, 0, memory, _MIB)
    return shared | ({"shares": policy(1, 1, shares, 1)} if isinstance(shares, int) else {})
