"""What has happened to each GPU, for `draplugin gpu history`. It outlasts reboots, and its size is bounded."""

import json
import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from enum import StrEnum

from draplugin.storage.journal import Journal
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

# Each GPU has two files of this size, which hold some thousand entries.
_FILE_BYTES = 128 << 10
_MOST_CHARACTERS = 2000


class Happening(StrEnum):
    UNHEALTHY = "Unhealthy"
    DEGRADED = "Degraded"
    HEALTHY = "Healthy"
    XID = "XID"
    EVICTED = "Evicted"
    EVICTION_WAITS = "EvictionWaits"
    BRAKED = "Braked"
    DRY_RUN = "DryRun"
    RESET_STARTED = "ResetStarted"
    RESET_DONE = "ResetDone"
    RESET_FAILED = "ResetFailed"
    CORDONED = "Cordoned"
    UNCORDONED = "Uncordoned"
    CLEARED = "Cleared"
    DIRTY = "Dirty"
    CLEAN = "Clean"
    TESTED = "Tested"


@dataclass(frozen=True)
class TimelineEntry:
    # In UTC, as in RFC 3339.
    time: str
    event: str
    # The GPU, or one of its MIG instances.
    device: str
    # For a verdict, its code.
    code: str
    message: str
    # Each as namespace/name.
    pods: tuple[str, ...]


@dataclass(frozen=True)
class Timeline:
    folder: SafeDir

    def add(
        self, uuid: str, event: Happening, device: str, message: str = "", *, code: str = "", pods: Iterable[str] = ()
    ) -> None:
        """It never fails, since no repair should wait for its record."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = asdict(TimelineEntry(now, event, device, code, message[:_MOST_CHARACTERS], ()))
        try:
            self.folder.path.mkdir(0o700, exist_ok=True)
            self._journal(uuid).append(json.dumps(entry | {"pods": " ".join(pods)}).encode() + b"\n")
        except OSError as error:
            log.warning("cannot add to the history of %s: %s", device, error)

    def entries(self, uuid: str) -> list[TimelineEntry]:
        """Oldest first."""
        return [
            TimelineEntry(
                time=each.get("time", ""),
                event=each.get("event", ""),
                device=each.get("device", ""),
                code=each.get("code", ""),
                message=each.get("message", ""),
                pods=tuple(each.get("pods", "").split()),
            )
            for each in self._journal(uuid).entries()
        ]

    def _journal(self, uuid: str) -> Journal:
        return Journal(self.folder, _FILE_BYTES, uuid, durable=True)
