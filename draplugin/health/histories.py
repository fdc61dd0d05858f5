"""The histories of a node's GPUs and MIG instances, and which of them each piece of evidence concerns."""

from dataclasses import dataclass, field, replace
from functools import partial

from draplugin.gpu.model import Gpu, Reading
from draplugin.gpu.scanner import Scan
from draplugin.health.history import Expected, History, after_event, after_reading, after_regrading, in_boot
from draplugin.health.model import Finding
from draplugin.health.xids import XidPolicy
from draplugin.storage import clock


def instance_key(uuid: str, instance: int) -> str:
    """A MIG instance has a history of its own, under this, from the first event that is attributed to it."""
    return f"{uuid}/{instance}"


def is_instance_key(key: str) -> bool:
    return "/" in key


@dataclass
class Histories:
    """One thread at a time may change it."""

    # By UUID or `instance_key`.
    by_key: dict[str, History]
    boot_id: str
    settle_seconds: float
    fabric_seconds: float | None
    # By UUID, those of the latest scan.
    gpus: dict[str, Gpu] = field(default_factory=dict)

    def of(self, key: str) -> History:
        return self.by_key.get(key) or History(self.boot_id)

    def instances_of(self, uuid: str) -> list[str]:
        return [key for key in self.by_key if key.startswith(f"{uuid}/")]

    def regrade(self, xids: XidPolicy) -> None:
        for key, history in self.by_key.items():
            regraded = partial(xids.regraded, in_instance=is_instance_key(key))
            current = history if history.boot_id == self.boot_id else replace(history, concern=None)
            self.by_key[key] = after_regrading(current, regraded, clock.now(), self.settle_seconds)

    def apply_scan(self, scan: Scan) -> set[str]:
        """Returns the UUIDs of the GPUs that have a history, and are no longer ours."""
        self.gpus = {usable.gpu.uuid: usable.gpu for usable in scan.gpus}
        absent = self.by_key.keys() - self.gpus.keys()
        passed_over = {uuid for uuid in absent if scan.passed_over.keys() & {uuid, self.by_key[uuid].pci_bus_id}}
        for uuid in passed_over:
            # A fault is kept for the day that the GPU is ours again.
            if not (in_boot(self.by_key[uuid], self.boot_id).fault or self.by_key[uuid].suspicion):
                del self.by_key[uuid]
        return passed_over

    def apply_event(self, uuid: str, instance: int | None, finding: Finding) -> None:
        key = uuid if instance is None else instance_key(uuid, instance)
        self.by_key[key] = after_event(in_boot(self.of(key), self.boot_id), finding, clock.now(), self.settle_seconds)

    def apply_reading(self, uuid: str, reading: Reading) -> None:
        history = self.of(uuid)
        if gpu := self.gpus.get(uuid):
            history = replace(
                history,
                pci_bus_id=gpu.pci_bus_id,
                most_lanes=history.most_lanes if gpu.pci_bus_id == history.pci_bus_id else 0,
                product=gpu.product or history.product,
                serial=gpu.serial or history.serial,
                mig=gpu.mig if gpu.is_described else history.mig,
            )
        expected = Expected(self._nvlinks_of_same_model(uuid), self.fabric_seconds)
        self.by_key[uuid] = after_reading(history, reading, self.boot_id, clock.now(), self.settle_seconds, expected)
        if reading.failure is None:
            self._apply_to_instances(uuid, reading)

    def _apply_to_instances(self, uuid: str, reading: Reading) -> None:
        present = {instance_key(uuid, instance) for instance in reading.mig_instances or ()}
        for key in self.instances_of(uuid):
            history = self.by_key.pop(key)
            if key in present:
                # Of its GPU's reading, only the signs of a reset concern an instance.
                counters = Reading(energy=reading.energy, is_persistent=reading.is_persistent)
                self.by_key[key] = after_reading(history, counters, self.boot_id, clock.now(), self.settle_seconds)

    def _nvlinks_of_same_model(self, uuid: str) -> int:
        """Only NVSwitches give each GPU as many. In a mesh, or with bridges, one rightly has fewer than another."""
        if (gpu := self.gpus.get(uuid)) is None or not gpu.has_nvswitch:
            return 0
        return max(self.of(other.uuid).most_nvlinks for other in self.gpus.values() if other.product == gpu.product)
