"""The state of one GPU or MIG instance, and each form in which it is shown to someone else.

`DeviceState` is the only one that the driver works with. The others are fixed by those who read them.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NotRequired, Self, TypedDict

from draplugin.claims.model import DeviceHealth
from draplugin.cluster.types import Condition
from draplugin.gpu.scanner import UsableGpu
from draplugin.health.model import Cure, Finding, Identity, Outage
from draplugin.storage import clock


@dataclass(frozen=True)
class DeviceState:
    name: str
    # The GPU's, also for a MIG instance.
    uuid: str
    # None if NVML no longer lists the GPU.
    usable: UsableGpu | None
    verdict: Finding
    # The operator's reason; None if it is not cordoned.
    cordon: str | None
    # Why the GPU, or a part of it, has no device on offer, other than for its health or a cordon.
    not_offered: str = ""
    outage: Outage | None = None
    identity: Identity = field(default_factory=Identity)
    is_resetting: bool = False
    # A reboot or a replacement, once it is known that we cannot cure it with a reset.
    needs: Cure | None = None

    @property
    def reason(self) -> str:
        return "; ".join(filter(None, [self.verdict.reason, self.not_offered and f"not offered: {self.not_offered}"]))


def for_the_kubelet(gpu: DeviceState, pool: str) -> DeviceHealth:
    """The kubelet has no Degraded, so such a GPU is healthy with a message."""
    return DeviceHealth(pool, gpu.name, gpu.verdict.health.is_usable, gpu.verdict.reason)


def for_the_claim(gpu: DeviceState) -> Condition:
    """For the claim's status.devices."""
    status = {True: "True", False: "False", None: "Unknown"}[gpu.verdict.health.is_usable]
    return {"type": "Healthy", "status": status, "reason": str(gpu.verdict.health), "message": gpu.verdict.reason}


class GpuNote(TypedDict):
    """An entry of the slice's annotation `draplugin/gpus`, which `status` and `why` read."""

    uuid: str
    health: str
    reason: str
    cordon: str | None
    notOffered: NotRequired[str]
    # Its devices that are in no slice at present, each with its MIG profile if it has one.
    withdrawn: NotRequired[dict[str, str | None]]
    # A GPU that has left its slice has no attribute to tell it.
    product: NotRequired[str]
    # Since when it has had this health, and its cordon. See publish/since.py.
    since: NotRequired[str]
    cordonSince: NotRequired[str]


def for_the_slice(gpu: DeviceState) -> GpuNote:
    note = GpuNote(uuid=gpu.uuid, health=gpu.verdict.health, reason=gpu.reason, cordon=gpu.cordon)
    if gpu.not_offered:
        note["notOffered"] = gpu.not_offered
    if product := GpuRow.of(gpu).product:
        note["product"] = product
    if gpu.outage:
        since = datetime.fromtimestamp(gpu.outage.since + clock.behind_wall(), UTC)
        note["since"] = since.strftime("%Y-%m-%dT%H:%M:%SZ")
    return note


@dataclass(frozen=True)
class GpuRow:
    """An entry of report.json, which `gpu list` and `status --local` read and print."""

    name: str
    uuid: str
    index: int | None
    pci_bus_id: str | None
    product: str | None
    health: str
    reason: str
    cordon: str | None
    serial: str | None = None

    @classmethod
    def of(cls, state: DeviceState) -> Self:
        gpu = state.usable and state.usable.gpu
        known = Identity(gpu.product, gpu.pci_bus_id, gpu.serial) if gpu else state.identity
        return cls(
            name=state.name,
            uuid=state.uuid,
            index=gpu.index if gpu else None,
            pci_bus_id=known.pci_bus_id,
            product=known.product,
            health=state.verdict.health,
            reason=state.reason,
            cordon=state.cordon,
            serial=known.serial,
        )
