"""Tells the node of each GPU's health: in the log, and in a file for `draplugin gpu`."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Self

from draplugin.claims.folder import Folder
from draplugin.claims.sealed import Damaged, SealedFile, field
from draplugin.driver.board import Board, DeviceState, Mode
from draplugin.health.findings import Health
from draplugin.timing import Loop

log = logging.getLogger(__name__)

_FILE = "report.json"


@dataclass(frozen=True)
class GpuRow:
    name: str
    uuid: str
    index: int | None
    pci_bus_id: str | None
    product: str | None
    health: str
    reason: str
    cordon: str | None

    @classmethod
    def of(cls, state: DeviceState) -> Self:
        gpu = state.usable and state.usable.gpu
        index, bus_id, product = (gpu.index, gpu.pci_bus_id, gpu.product) if gpu else (None, None, None)
        return cls(state.name, state.uuid, index, bus_id, product, state.verdict.health, state.reason, state.cordon)


@dataclass(frozen=True)
class Report:
    mode: str
    why: str
    # The serial of the last order that has been carried out.
    obeyed: int
    gpus: tuple[GpuRow, ...]


def read_report(folder: Folder) -> Report | None:
    body = SealedFile(folder, _FILE).read()
    try:
        rows = tuple(GpuRow(**{name: row[name] for name in GpuRow.__annotations__}) for row in body["gpus"])
        return Report(field(body, "mode", str), field(body, "why", str), field(body, "obeyed", int), rows)
    except (Damaged, LookupError, TypeError):
        return None


class Reporter:
    def __init__(self, folder: Folder, board: Callable[[], Board | None], nvml_is_open: Callable[[], bool]) -> None:
        self._file = SealedFile(folder, _FILE)
        self._board = board
        self._nvml_is_open = nvml_is_open
        self._obeyed = 0
        self._logged: dict[str, tuple[str, str]] = {}
        self.loop = Loop("writing the node's report", self._round, longest_retry=1)

    def _round(self) -> float:
        if (board := self._board()) is None:
            return 1
        self._log("the driver's mode", board.mode, board.why, usual=Mode.NORMAL)
        states = [*board.gpus, *board.instances.values()]
        for gpu in states:
            self._log(gpu.name, gpu.verdict.health, gpu.reason, usual=Health.HEALTHY)
        # A pause is carried out only once NVML has been let go of.
        pausing = board.orders.paused and self._nvml_is_open()
        if not pausing and board.orders.paused == board.scan.paused:
            self._obeyed = board.orders.serial
        rows = [asdict(GpuRow.of(gpu)) for gpu in states]
        self._file.update(mode=board.mode, why=board.why, obeyed=self._obeyed, gpus=rows)
        return 0.1 if pausing else 30

    def _log(self, subject: str, state: str, why: str, usual: str) -> None:
        if self._logged.get(subject, (usual, "")) != (state, why):
            self._logged[subject] = (state, why)
            level = logging.INFO if state == usual else logging.WARNING
            log.log(level, "%s is %s%s", subject, state, f": {why}" if why else "")
