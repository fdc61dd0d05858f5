"""The state of the node at one moment: each GPU by name, and the driver's mode. All reports are made from this."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from draplugin.claims.model import Claim
from draplugin.cluster.pods import NodePod
from draplugin.driver.device_state import DeviceState
from draplugin.driver.devices import Catalog, DeviceNames, gpu_of, why_not_offered
from draplugin.driver.prepare.hardware import FailingUndo
from draplugin.driver.rivals import Taken
from draplugin.gpu.changes import NO_CHANGES, Changes
from draplugin.gpu.scanner import Scan
from draplugin.health.histories import instance_key
from draplugin.health.model import Cure, Health, Identity
from draplugin.health.monitor import HealthSnapshot
from draplugin.health.overrides import Overrides
from draplugin.health.resets import ResetState
from draplugin.health.tested import Tested, with_slowness


class Mode(StrEnum):
    NORMAL = "Normal"
    PAUSED = "Paused"
    NO_GPUS = "NoGPUs"
    YIELDING = "Yielding"
    NO_DISK = "NoDisk"
    NO_API_SERVER = "NoAPIServer"
    BLIND = "Blind"
    PARTIAL = "Partial"


@dataclass(frozen=True)
class NodeSnapshot:
    scan: Scan
    overrides: Overrides
    catalog: Catalog
    # What we have changed, by UUID.
    changes: Mapping[str, Changes]
    stuck: Mapping[str, FailingUndo]
    gpus: list[DeviceState]
    # By name, the MIG instances that are worse off than their GPU.
    instances: Mapping[str, DeviceState]
    mode: Mode
    why: str
    # By name, why a healthy device is not offered: it is in use in a way that the scheduler cannot see.
    withheld: Mapping[str, str] = field(default_factory=dict)
    # Why a running claim's MPS control daemon does not work.
    mps_troubles: Mapping[Claim, str] = field(default_factory=dict)
    # Empty if the node is in none.
    node_group: str = ""
    # With dynamic MIG, the devices of which some claim has a share.
    shared: frozenset[str] = frozenset()
    # By name, the devices that somebody else offers or holds. They are withheld too.
    taken: Mapping[str, Taken] = field(default_factory=dict)

    @property
    def devices(self) -> list[DeviceState]:
        """All that have a verdict of their own."""
        return [*self.gpus, *self.instances.values()]

    def plugin_pods(self, name: str) -> list[tuple[str, NodePod]]:
        """The pods that have this device, or an instance on this GPU, from a device plugin. Each with its device."""
        return [
            (device, pod)
            for device, taken in self.taken.items()
            if name in (device, gpu_of(device))
            for pod in taken.pods
        ]

    def unusable(self) -> list[str]:
        """The GPUs that the node should offer and cannot, though they have not failed: by name, or else PCI address."""

        def has_no_device(gpu: DeviceState) -> bool:
            is_missed = gpu.not_offered and (gpu.unfit or gpu.name not in self.withheld)
            return not gpu.usable or bool(is_missed and not instance_ids(gpu, self.catalog, self.changes))

        wanted = (gpu for gpu in self.gpus if gpu.cordon is None and gpu.verdict.health != Health.UNHEALTHY)
        listed = {usable.gpu.pci_bus_id for usable in self.scan.gpus}
        known = listed | {gpu.identity.pci_bus_id for gpu in self.gpus}
        # A sandbox may show a bus that is not the GPUs'.
        on_bus = self.scan.on_bus if listed <= set(self.scan.on_bus) else ()
        return [*(gpu.name for gpu in wanted if has_no_device(gpu)), *(at for at in on_bus if at not in known)]

    def is_withheld(self, name: str) -> bool:
        return name in self.withheld or gpu_of(name) in self.withheld

    def find(self, name: str) -> DeviceState | None:
        whole = gpu_of(name)
        gpu = next((gpu for gpu in self.gpus if gpu.name == whole), None)
        return gpu if name == whole else self.instances.get(name) or (gpu and replace(gpu, name=name))


class Facts(NamedTuple):
    """What the driver's parts know. A snapshot is built anew only when this has changed."""

    health: HealthSnapshot
    # These six are by UUID.
    tested: Mapping[str, Tested] = {}
    changes: Mapping[str, Changes] = {}
    stuck: Mapping[str, FailingUndo] = {}
    resets: Mapping[str, ResetState] = {}
    remarks: Mapping[str, str] = {}
    dirty: Collection[str] = ()
    mps_troubles: Mapping[Claim, str] = {}
    conflict: str | None = None
    unwritable: str | None = None
    api_failure: str | None = None
    dynamic_mig: bool = False
    auto_reset: bool = False


def build_snapshot(facts: Facts, device_names: DeviceNames, withheld: Mapping[str, str]) -> NodeSnapshot:
    health, scan, changes = facts.health, facts.health.scan, facts.changes
    verdicts = with_slowness(health.verdicts, facts.tested)
    uuids, catalog = device_names.uuids(scan), device_names.catalog(scan)
    usable = {found.gpu.uuid: found for found in scan.gpus}
    idle = {uuid: why_not_offered(found.gpu, dynamic_mig=facts.dynamic_mig) for uuid, found in usable.items()}
    if not facts.dynamic_mig:
        why = "it still has MIG instances from when dynamic MIG was on"
        idle |= {uuid: why for uuid, changed in changes.items() if changed.mig_mode}
    idle |= {uuids[gpu_of(name)]: why for name, why in withheld.items() if gpu_of(name) in uuids}

    def state_of(name: str, uuid: str) -> DeviceState:
        reset, outage = facts.resets.get(uuid, ResetState()), health.outages.get(uuid)
        beyond_a_reset = outage.cure if facts.auto_reset and outage and outage.cure != Cure.RESET else None
        return DeviceState(
            name=name,
            uuid=uuid,
            usable=usable.get(uuid),
            verdict=reset.applied_to(verdicts[uuid]),
            cordon=health.overrides.cordons.get(uuid),
            not_offered=idle.get(uuid, ""),
            outage=outage,
            identity=health.identities.get(uuid, Identity()),
            is_resetting=reset.to_restore is not None and not reset.needs,
            awaits_monitors=reset.awaits_monitors,
            remark=facts.remarks.get(uuid, ""),
            unfit="dirty" if uuid in facts.dirty else "prohibited" if uuid in health.prohibited else "",
            needs=reset.needs or (None if reset.to_restore else beyond_a_reset),
        )

    gpus = [state_of(name, uuid) for name, uuid in uuids.items() if uuid in verdicts]
    instances = {}
    for gpu in gpus:
        for name, number in instance_ids(gpu, catalog, changes).items():
            own = verdicts.get(key := instance_key(gpu.uuid, number))
            if own and own.health.is_worse_than(gpu.verdict.health):
                own = facts.resets.get(gpu.uuid, ResetState()).applied_to(own)
                instances[name] = replace(gpu, name=name, verdict=own, not_offered="", outage=health.outages.get(key))
    mode, why = _mode(facts, [*gpus, *instances.values()])
    return NodeSnapshot(
        scan, health.overrides, catalog, changes, facts.stuck, gpus, instances, mode, why, withheld, facts.mps_troubles
    )


def instance_ids(gpu: DeviceState, catalog: Catalog, changes: Mapping[str, Changes]) -> dict[str, int]:
    """By device name, NVML's ID for each MIG instance that exists on the GPU: the admin's and ours."""
    static = {device.name: device.static[0].id for device in catalog.by_gpu.get(gpu.name, []) if device.static}
    return static | {ours.device: ours.ids[0] for ours in changes.get(gpu.uuid, NO_CHANGES).instances if ours.ids}


def describe_mps(troubles: Mapping[Claim, str]) -> list[str]:
    return [f"claim {claim.namespace}/{claim.name}: {trouble}" for claim, trouble in troubles.items()]


def _mode(facts: Facts, gpus: list[DeviceState]) -> tuple[Mode, str]:
    """The mode, and why."""
    scan = facts.health.scan
    if not scan.gpus:
        return Mode.PAUSED if scan.paused else Mode.NO_GPUS, "; ".join(scan.troubles)
    if facts.conflict:
        return Mode.YIELDING, facts.conflict
    if facts.unwritable:
        return Mode.NO_DISK, facts.unwritable
    if facts.api_failure:
        return Mode.NO_API_SERVER, facts.api_failure
    if unknown := [gpu.verdict.reason for gpu in gpus if gpu.usable and gpu.verdict.health == Health.UNKNOWN]:
        return Mode.BLIND, unknown[0]
    if troubles := [*unhealthy_ones(gpus), *scan.troubles, *describe_mps(facts.mps_troubles)]:
        return Mode.PARTIAL, "; ".join(troubles)
    return Mode.NORMAL, ""


def unhealthy_ones(gpus: list[DeviceState]) -> list[str]:
    return [f"{gpu.name}: {gpu.verdict.reason}" for gpu in gpus if gpu.verdict.health == Health.UNHEALTHY]
