"""The state of the node at one moment: each GPU by name, and the driver's mode. All that is told comes from here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from draplugin.claims.model import DeviceHealth
from draplugin.driver.catalog import Catalog, gpu_of, why_not_offered
from draplugin.driver.hardware import Stuck
from draplugin.gpu.changes import NO_CHANGES, Changes
from draplugin.gpu.scanner import Scan, UsableGpu
from draplugin.health.findings import Finding, Health
from draplugin.health.monitor import Judgement, instance_key
from draplugin.health.orders import Orders

_GRAVITY = (Health.HEALTHY, Health.DEGRADED, Health.UNKNOWN, Health.UNHEALTHY)


class Mode(StrEnum):
    NORMAL = "Normal"
    PAUSED = "Paused"
    NO_GPUS = "NoGPUs"
    YIELDING = "Yielding"
    NO_API_SERVER = "NoAPIServer"
    BLIND = "Blind"
    PARTIAL = "Partial"


@dataclass(frozen=True)
class DeviceState:
    name: str
    # Of the GPU, also for a MIG instance.
    uuid: str
    # None if NVML no longer lists the GPU.
    usable: UsableGpu | None
    verdict: Finding
    # The operator's reason; None if it is not cordoned.
    cordon: str | None
    # Why the GPU, or a part of it, has no device on offer, other than for its health or a cordon.
    not_offered: str = ""

    @property
    def reason(self) -> str:
        return "; ".join(filter(None, [self.verdict.reason, self.not_offered and f"not offered: {self.not_offered}"]))


@dataclass(frozen=True)
class Board:
    scan: Scan
    orders: Orders
    catalog: Catalog
    # What we have changed, by UUID.
    changes: Mapping[str, Changes]
    stuck: Mapping[str, Stuck]
    gpus: list[DeviceState]
    # By name, the MIG instances that are worse off than their GPU.
    instances: Mapping[str, DeviceState]
    mode: Mode
    why: str
    # By name, why a GPU or a device is not offered although it is well: someone has it, and the scheduler cannot tell.
    withheld: Mapping[str, str] = field(default_factory=dict)

    def is_withheld(self, name: str) -> bool:
        return name in self.withheld or gpu_of(name) in self.withheld

    def find(self, name: str) -> DeviceState | None:
        gpu = next((gpu for gpu in self.gpus if gpu.name == gpu_of(name)), None)
        return self.instances.get(name) or (gpu and replace(gpu, name=name))


def draw_board(
    judgement: Judgement,
    names: Mapping[str, str],
    catalog: Catalog,
    changes: Mapping[str, Changes],
    stuck: Mapping[str, Stuck],
    rival: str | None,
    api_failure: str | None,
    dynamic_mig: bool = False,
    withheld: Mapping[str, str] | None = None,
) -> Board:
    scan, verdicts = judgement.scan, judgement.verdicts
    usable = {each.gpu.uuid: each for each in scan.gpus}
    idle = {uuid: why_not_offered(each.gpu, dynamic_mig=dynamic_mig) for uuid, each in usable.items()}
    idle |= {names[gpu_of(name)]: why for name, why in (withheld or {}).items() if gpu_of(name) in names}
    gpus = [
        DeviceState(
            name, uuid, usable.get(uuid), verdicts[uuid], judgement.orders.cordons.get(uuid), idle.get(uuid, "")
        )
        for name, uuid in names.items()
        if uuid in verdicts
    ]
    instances = {}
    for gpu in gpus:
        ids = {device.name: device.static[0].id for device in catalog.by_gpu.get(gpu.name, []) if device.static}
        ids |= {ours.device: ours.ids[0] for ours in changes.get(gpu.uuid, NO_CHANGES).instances if ours.ids}
        for name, number in ids.items():
            own = verdicts.get(instance_key(gpu.uuid, number))
            if own and _GRAVITY.index(own.health) > _GRAVITY.index(gpu.verdict.health):
                instances[name] = replace(gpu, name=name, verdict=own, not_offered="")
    mode = _mode(scan, [*gpus, *instances.values()], rival, api_failure)
    return Board(scan, judgement.orders, catalog, changes, stuck, gpus, instances, *mode, withheld or {})


def _mode(scan: Scan, gpus: list[DeviceState], rival: str | None, api_failure: str | None) -> tuple[Mode, str]:
    """The mode, and why."""
    if not scan.gpus:
        return Mode.PAUSED if scan.paused else Mode.NO_GPUS, "; ".join(scan.troubles)
    if rival:
        return Mode.YIELDING, rival
    if api_failure:
        return Mode.NO_API_SERVER, api_failure
    if unknown := [gpu.verdict.reason for gpu in gpus if gpu.usable and gpu.verdict.health == Health.UNKNOWN]:
        return Mode.BLIND, unknown[0]
    if troubles := [*unhealthy_ones(gpus), *scan.troubles]:
        return Mode.PARTIAL, "; ".join(troubles)
    return Mode.NORMAL, ""


def unhealthy_ones(gpus: list[DeviceState]) -> list[str]:
    return [f"{gpu.name}: {gpu.verdict.reason}" for gpu in gpus if gpu.verdict.health == Health.UNHEALTHY]


def for_the_kubelet(gpu: DeviceState, pool: str) -> DeviceHealth:
    """The kubelet knows no Degraded: such a GPU is healthy, with a message."""
    healthy = {Health.UNKNOWN: None, Health.UNHEALTHY: False}.get(gpu.verdict.health, True)
    return DeviceHealth(pool, gpu.name, healthy, gpu.verdict.reason)
