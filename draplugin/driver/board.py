"""The state of the node at one moment: each GPU by name, and the driver's mode. All that is told comes from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from draplugin.claims.model import DeviceHealth
from draplugin.gpu.scanner import Scan, UsableGpu
from draplugin.health.findings import Finding, Health
from draplugin.health.monitor import Judgement
from draplugin.health.orders import Orders


class Mode(StrEnum):
    NORMAL = "Normal"
    PAUSED = "Paused"
    NO_GPUS = "NoGPUs"
    YIELDING = "Yielding"
    NO_API_SERVER = "NoAPIServer"
    BLIND = "Blind"
    PARTIAL = "Partial"


@dataclass(frozen=True)
class GpuState:
    name: str
    uuid: str
    # None if NVML no longer lists it.
    usable: UsableGpu | None
    verdict: Finding
    # The operator's reason; None if it is not cordoned.
    cordon: str | None


@dataclass(frozen=True)
class Board:
    scan: Scan
    orders: Orders
    gpus: list[GpuState]
    mode: Mode
    why: str


def draw_board(judgement: Judgement, names: Mapping[str, str], rival: str | None, api_failure: str | None) -> Board:
    gpus = _gpu_states(judgement, names)
    return Board(judgement.scan, judgement.orders, gpus, *_mode(judgement.scan, gpus, rival, api_failure))


def _gpu_states(judgement: Judgement, names: Mapping[str, str]) -> list[GpuState]:
    usable = {each.gpu.uuid: each for each in judgement.scan.gpus}
    return [
        GpuState(name, uuid, usable.get(uuid), judgement.verdicts[uuid], judgement.orders.cordons.get(uuid))
        for name, uuid in names.items()
        if uuid in judgement.verdicts
    ]


def _mode(scan: Scan, gpus: list[GpuState], rival: str | None, api_failure: str | None) -> tuple[Mode, str]:
    """The mode, and why."""

    if not scan.gpus:
        return Mode.PAUSED if scan.paused else Mode.NO_GPUS, "; ".join(scan.troubles)
    if rival:
        return Mode.YIELDING, rival
    if api_failure:
        return Mode.NO_API_SERVER, api_failure
    if unknown := [gpu.verdict.reason for gpu in gpus if gpu.verdict.health == Health.UNKNOWN]:
        return Mode.BLIND, unknown[0]
    if troubles := [*unhealthy_ones(gpus), *scan.troubles]:
        return Mode.PARTIAL, "; ".join(troubles)
    return Mode.NORMAL, ""


def unhealthy_ones(gpus: list[GpuState]) -> list[str]:
    return [f"{gpu.name}: {gpu.verdict.reason}" for gpu in gpus if gpu.verdict.health == Health.UNHEALTHY]


def for_the_kubelet(gpu: GpuState, pool: str) -> DeviceHealth:
    """The kubelet knows no Degraded: such a GPU is healthy, with a message."""
    healthy = {Health.UNKNOWN: None, Health.UNHEALTHY: False}.get(gpu.verdict.health, True)
    return DeviceHealth(pool, gpu.name, healthy, gpu.verdict.reason)
