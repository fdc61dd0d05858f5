"""Keeps the GPUs' histories on disk, so that a verdict outlives the driver."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from draplugin.claims.folder import Folder
from draplugin.claims.sealed import SealedFile
from draplugin.health.findings import Finding, Health
from draplugin.health.history import History

log = logging.getLogger(__name__)


class HistoryStore:
    def __init__(self, folder: Folder) -> None:
        self._file = SealedFile(folder, "health.json")
        self._saved: object = None

    def load(self) -> tuple[dict[str, History], int]:
        """The histories by UUID, and the serial of the last order to clear one that has been carried out."""
        body = self._file.read()
        try:
            return {uuid: _decode(entry) for uuid, entry in body.get("gpus", {}).items()}, int(body.get("cleared", 0))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            log.warning("forgetting the GPUs' past faults, which cannot be read: %r", error)
            body.clear()
            return {}, 0

    def save(self, histories: Mapping[str, History], cleared: int) -> None:
        # Counters grow with every reading, and those from the time of the fault are enough.
        gist = (
            {
                uuid: replace(each, counters=() if each.fault and each.counters else None)
                for uuid, each in histories.items()
            },
            cleared,
        )
        if gist == self._saved:
            return
        stored = self._file.body.get("gpus", {})
        gpus = {uuid: stored.get(uuid, {}) | _encode(each) for uuid, each in histories.items()}
        self._file.update(gpus=gpus, cleared=cleared)
        self._saved = gist


def _encode(history: History) -> dict[str, Any]:
    entry = dataclasses.asdict(history)
    # A restart is a silence, which starts the settling again. And a lasting symptom is not worth a write a poll.
    del entry["clean_since"]
    counters = list(history.counters) if history.counters and history.fault else None
    return entry | {
        "concern_until": -(-history.concern_until // 60) * 60,
        "symptoms": list(entry["symptoms"]),
        "counters": counters,
    }


def _decode(entry: dict[str, Any]) -> History:
    return History(
        boot_id=str(entry["boot_id"]),
        fault=entry["fault"] and _finding(entry["fault"]),
        counters=entry["counters"] and tuple(None if count is None else int(count) for count in entry["counters"]),
        symptoms=tuple(map(_finding, entry["symptoms"])),
        concern=entry["concern"] and _finding(entry["concern"]),
        concern_until=float(entry["concern_until"]),
        most_nvlinks=int(entry["most_nvlinks"]),
        out_for=entry["out_for"] and _finding(entry["out_for"]),
        relapses=int(entry["relapses"]),
        returned_at=float(entry["returned_at"]),
        awaits_fabric_since=None if (since := entry.get("awaits_fabric_since")) is None else float(since),
        pci_bus_id=entry.get("pci_bus_id") and str(entry["pci_bus_id"]),
    )


def _finding(entry: dict[str, Any]) -> Finding:
    return Finding(Health(entry["health"]), str(entry["code"]), str(entry["reason"]), bool(entry["needs_reset"]))
