"""Keeps the GPUs' histories on disk, so that a verdict outlives the driver."""

import dataclasses
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from draplugin.gpu.kernel_log import Bookmark
from draplugin.health.history import History
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)


class HistoryStore:
    def __init__(self, folder: SafeDir) -> None:
        self._file = ChecksummedFile(folder, "health.json", has_spare=True)
        self._saved: object = None

    def load(self) -> tuple[dict[str, History], int]:
        """The histories by UUID, and the serial of the latest `gpu clear` that has been applied."""
        body = self._file.read()
        try:
            histories = msgspec.convert(body.get("gpus", {}), dict[str, History])
            return histories, msgspec.convert(body.get("cleared", 0), int)
        except msgspec.ValidationError as error:
            log.warning("forgetting the GPUs' past faults, which cannot be read: %r", error)
            body.clear()
            return {}, 0

    def bookmark(self, boot_id: str) -> Bookmark | None:
        """How much of the kernel's log the loaded histories account for.

        None if they are of this boot and do not say. NVML was listened to then, and a logged XID may have been cured.
        """
        with suppress(msgspec.ValidationError):
            if (stored := msgspec.convert(self._file.body.get("kernel_log"), Bookmark)).boot_id == boot_id:
                return stored
        is_of_this_boot = any(each.get("boot_id") == boot_id for each in self._file.body.get("gpus", {}).values())
        return None if is_of_this_boot else Bookmark(boot_id)

    def save(self, histories: Mapping[str, History], cleared: int, kernel_log: Bookmark | None = None) -> None:
        # Counters grow with every reading, and those from the time of the fault are enough.
        essentials = (
            {
                uuid: replace(each, counters=() if each.fault and each.counters else None)
                for uuid, each in histories.items()
            },
            cleared,
            kernel_log,
        )
        if essentials == self._saved:
            return
        stored = self._file.body.get("gpus", {})
        gpus = {uuid: stored.get(uuid, {}) | _encode(each) for uuid, each in histories.items()}
        self._file.update(gpus=gpus, cleared=cleared, kernel_log=msgspec.to_builtins(kernel_log))
        self._saved = essentials


def _encode(history: History) -> dict[str, Any]:
    entry = dataclasses.asdict(history)
    # Settling starts again after a restart. And `concern_until` is rounded, or each poll would cause a write.
    del entry["clean_since"]
    counters = list(history.counters) if history.counters and history.fault else None
    return entry | {
        "concern_until": -(-history.concern_until // 60) * 60,
        "symptoms": list(entry["symptoms"]),
        "all_faults": list(entry["all_faults"]),
        "counters": counters,
    }
