"""How far each GPU's reset has got, and what that adds to its verdict. It is on disk, so a new driver can resume it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from draplugin.gpu.reset import GpuSetUp
from draplugin.health.model import REMAP_PENDING, RESETTING, Cure, Finding, Health, unhealthy
from draplugin.loops import Signal
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

_RETEST = "it is tested again now that the node has rebooted"
_ADVICE = {Cure.REBOOT: "reboot the node", Cure.REPLACE: "replace the GPU"}


@dataclass(frozen=True)
class ResetState:
    boot_id: str = ""
    # What to put back. It is set from before the first step until the GPU has passed its test.
    to_restore: GpuSetUp | None = None
    # What the reset is doing or waiting for, to be shown beside the verdict.
    progress: str = ""
    # A try counts from its start, so that a driver that crashes in each one gives up too.
    tries: int = 0
    retry_at: float = 0
    # Why the last try failed, or why there is no other.
    failure: str = ""
    # Whether it was the test that failed. If so, the GPU has to pass it even after a reboot.
    failed_test: bool = False
    # Set once we have given up.
    needs: Cure | None = None
    # The code of the fault that kept coming back, if that is why.
    cause: str = ""
    # When each automatic reset of the last day ended well.
    reset_at: tuple[float, ...] = ()
    # The serials of the latest `gpu reset` and `gpu clear` that have been dealt with, and how the first ended.
    answered: int = 0
    cleared: int = 0
    error: str | None = None
    # Whether monitoring pods are letting go of it. No prepare may have it meanwhile.
    awaits_monitors: bool = False
    # The UIDs of the controllers of those with admin access, until they have the GPU again.
    monitor_owners: tuple[str, ...] = ()

    def ended(self) -> "ResetState":
        """With no reset under way, failed or given up."""
        return replace(
            self, to_restore=None, progress="", tries=0, retry_at=0, failure="", failed_test=False, needs=None
        )

    def in_boot(self, boot_id: str) -> "ResetState":
        """A reboot resets every GPU. That ends a reset, but not a doubt about the GPU itself."""
        if boot_id == self.boot_id:
            return self
        state = replace(self.ended(), boot_id=boot_id)
        if self.needs == Cure.REPLACE:
            return replace(state, needs=self.needs, failure=self.failure)
        return replace(state, failed_test=True, failure=self.failure, progress=_RETEST) if self.failed_test else state

    def applied_to(self, verdict: Finding) -> Finding:
        has_failed = verdict.health == Health.UNHEALTHY
        if self.needs:
            return unhealthy(self.needs, self.failure, _ADVICE[self.needs])
        if self.failure and (self.to_restore or self.failed_test):
            return unhealthy("reset-failed", f"its reset failed: {self.failure}", self.progress)
        if self.progress and (has_failed or (verdict.code == REMAP_PENDING and not self.to_restore)):
            failure = f"its reset failed: {self.failure}; " if self.failure else ""
            return replace(verdict, reason=f"{verdict.without_advice}; {failure}{self.progress}")
        return RESETTING if self.to_restore and not has_failed else verdict


class ResetStore:
    def __init__(self, folder: SafeDir, boot_id: str) -> None:
        self._folder = folder
        self._file = ChecksummedFile(folder, "resets.json")
        self._boot_id = boot_id
        self.changed = Signal()
        # By UUID. It is replaced and never modified, so any thread may read it.
        self.latest: Mapping[str, ResetState] = {uuid: state.in_boot(boot_id) for uuid, state in self.read().items()}

    def read(self) -> dict[str, ResetState]:
        try:
            return msgspec.convert(self._file.read().get("gpus", {}), dict[str, ResetState])
        except msgspec.ValidationError as error:
            log.warning("forgetting the GPUs' resets, which cannot be read: %r", error)
            self._file.body.clear()
            return {}

    def get(self, uuid: str) -> ResetState:
        return self.latest.get(uuid) or ResetState(self._boot_id)

    def update(self, uuid: str, **fields: Any) -> None:
        self.put(uuid, replace(self.get(uuid), **fields))

    def put(self, uuid: str, state: ResetState) -> None:
        """It is written before it counts, so that no step is taken that the next driver would not know of."""
        if state != self.get(uuid):
            stored = self._file.body.get("gpus", {})
            self._folder.path.mkdir(0o700, exist_ok=True)
            self._file.update(gpus=stored | {uuid: stored.get(uuid, {}) | msgspec.to_builtins(state)})
            self.latest = {**self.latest, uuid: state}
            self.changed.notify()
