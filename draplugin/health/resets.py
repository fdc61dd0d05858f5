"""How far each GPU's reset has got, and what that adds to its verdict. It is on disk, so a new driver can resume it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from draplugin.gpu.reset import GpuSetUp
from draplugin.health.model import RESETTING, Cure, Finding, Health, unhealthy
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import Signal

log = logging.getLogger(__name__)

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
    # Set once we have given up.
    needs: Cure | None = None
    # When each automatic reset of the last day ended well.
    reset_at: tuple[float, ...] = ()
    # The serials of the latest `gpu reset` and `gpu clear` that have been dealt with, and how the first ended.
    answered: int = 0
    cleared: int = 0
    error: str | None = None

    def ended(self) -> "ResetState":
        """With no reset under way, failed or given up."""
        return replace(self, to_restore=None, progress="", tries=0, retry_at=0, failure="", needs=None)

    def in_boot(self, boot_id: str) -> "ResetState":
        """A reboot resets every GPU. Only the finding that one must be replaced outlasts it."""
        if boot_id == self.boot_id:
            return self
        state = replace(self.ended(), boot_id=boot_id)
        return replace(state, needs=self.needs, failure=self.failure) if self.needs == Cure.REPLACE else state

    def applied_to(self, verdict: Finding) -> Finding:
        has_failed = verdict.health == Health.UNHEALTHY
        if self.needs:
            # A fault's reason ends with advice, which this replaces.
            fault = f"{verdict.reason.partition('; ')[0]}; " if has_failed and "(was: " not in verdict.reason else ""
            return unhealthy(self.needs, f"{fault}{self.failure}; {_ADVICE[self.needs]}")
        if has_failed and self.progress:
            return replace(verdict, reason=f"{verdict.reason} ({self.progress})")
        if self.to_restore and not has_failed:
            return unhealthy("reset-failed", f"{self.failure} ({self.progress})") if self.failure else RESETTING
        return verdict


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

    def put(self, uuid: str, state: ResetState) -> None:
        """It is written before it counts, so that no step is taken that the next driver would not know of."""
        if state != self.get(uuid):
            stored = self._file.body.get("gpus", {})
            self._folder.path.mkdir(0o700, exist_ok=True)
            self._file.update(gpus=stored | {uuid: stored.get(uuid, {}) | msgspec.to_builtins(state)})
            self.latest = {**self.latest, uuid: state}
            self.changed.notify()
