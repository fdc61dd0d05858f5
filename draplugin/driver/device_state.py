"""The state of one GPU or MIG instance, and each form in which it is shown to someone else.

`DeviceState` is the only one that the driver works with. The others are fixed by those who read them.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from draplugin.claims.model import DeviceHealth
from draplugin.cluster.types import Condition
from draplugin.driver.reports import GpuNote, GpuRow
from draplugin.gpu.scanner import UsableGpu
from draplugin.health.model import Cure, Finding, Health, Identity, Outage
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
    awaits_monitors: bool = False
    # Why it is not healed, if that is for the brake, a budget or a dry run.
    remark: str = ""
    # "dirty" or "prohibited", if no pod could use it although it has not failed.
    unfit: str = ""

    @property
    def code(self) -> str:
        return self.verdict.code if self.verdict.health == Health.UNHEALTHY else self.unfit or self.verdict.code

    @property
    def reason(self) -> str:
        return "; ".join(
            filter(None, [self.verdict.reason, self.remark, self.not_offered and f"not offered: {self.not_offered}"])
        )


def for_the_kubelet(gpu: DeviceState, pool: str) -> DeviceHealth:
    """The kubelet has no Degraded, so such a GPU is healthy with a message."""
    return DeviceHealth(pool, gpu.name, gpu.verdict.health.is_usable, gpu.verdict.reason)


def for_the_claim(gpu: DeviceState) -> Condition:
    """For the claim's status.devices."""
    status = {True: "True", False: "False", None: "Unknown"}[gpu.verdict.health.is_usable]
    return {"type": "Healthy", "status": status, "reason": str(gpu.verdict.health), "message": gpu.verdict.reason}


def for_the_slice(gpu: DeviceState) -> GpuNote:
    note = GpuNote(uuid=gpu.uuid, health=gpu.verdict.health, reason=gpu.reason, cordon=gpu.cordon)
    if gpu.code:
        note["code"] = gpu.code
    if gpu.not_offered:
        note["notOffered"] = gpu.not_offered
    if product := for_the_report(gpu).product:
        note["product"] = product
    if gpu.outage:
        since = datetime.fromtimestamp(gpu.outage.since + clock.behind_wall(), UTC)
        note["since"] = since.strftime("%Y-%m-%dT%H:%M:%SZ")
    return note


def for_the_report(state: DeviceState) -> GpuRow:
    gpu = state.usable and state.usable.gpu
    known = Identity(gpu.product, gpu.pci_bus_id, gpu.serial) if gpu else state.identity
    return GpuRow(
        name=state.name,
        uuid=state.uuid,
        index=gpu.index if gpu else None,
        pci_bus_id=known.pci_bus_id,
        product=known.product,
        health=state.verdict.health,
        reason=state.reason,
        cordon=state.cordon,
        serial=known.serial,
        code=state.code,
    )
