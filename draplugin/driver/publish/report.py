"""Reports each GPU's health on the node itself: in the log, and in report.json for `draplugin gpu`."""

import logging
from dataclasses import asdict, dataclass

import msgspec

from draplugin.driver.device_state import GpuRow
from draplugin.driver.observer import NodeObserver
from draplugin.driver.snapshot import Mode
from draplugin.gpu.scanner import Machine
from draplugin.health.model import Health
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import Loop

log = logging.getLogger(__name__)

_FILE = "report.json"


@dataclass(frozen=True)
class Report:
    mode: str
    why: str
    # The serial of the latest Overrides that are in effect.
    obeyed: int
    gpus: tuple[GpuRow, ...]


def read_report(folder: SafeDir) -> Report | None:
    try:
        return msgspec.convert(ChecksummedFile(folder, _FILE, has_spare=True).read(), Report)
    except msgspec.ValidationError:
        return None


class ReportWriter:
    def __init__(self, *, folder: SafeDir, observer: NodeObserver, machine: Machine) -> None:
        self._file = ChecksummedFile(folder, _FILE, has_spare=True)
        self._observer = observer
        self._machine = machine
        self._obeyed = 0
        self._logged: dict[str, tuple[str, str]] = {}
        self.loop = Loop("writing the node's report", self._step, longest_retry=1, wake_on=[observer.changed])

    def _step(self) -> float:
        if (snapshot := self._observer.snapshot()) is None:
            return 1
        self._log("the driver's mode", snapshot.mode, snapshot.why, usual=Mode.NORMAL)
        states = [*snapshot.gpus, *snapshot.instances.values()]
        for gpu in states:
            self._log(gpu.name, gpu.verdict.health, gpu.reason, usual=Health.HEALTHY)
        for gpu in snapshot.gpus:
            cordon = "not cordoned" if gpu.cordon is None else "cordoned"
            self._log(f"{gpu.name} ({gpu.uuid})", cordon, gpu.cordon or "", usual="not cordoned")
        # A pause is in effect only once every NVML worker has exited.
        pausing = snapshot.overrides.paused and self._machine.nvml_is_open()
        if not pausing and snapshot.overrides.paused == snapshot.scan.paused:
            self._obeyed = snapshot.overrides.serial
        rows = [asdict(GpuRow.of(gpu)) for gpu in states]
        self._file.update(mode=snapshot.mode, why=snapshot.why, obeyed=self._obeyed, gpus=rows)
        return 0.1 if pausing else 30

    def _log(self, subject: str, state: str, why: str, usual: str) -> None:
        if self._logged.get(subject, (usual, "")) != (state, why):
            self._logged[subject] = (state, why)
            level = logging.INFO if state == usual else logging.WARNING
            log.log(level, "%s is %s%s", subject, state, f": {why}" if why else "")
