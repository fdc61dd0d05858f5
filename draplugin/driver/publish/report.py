"""Reports each GPU's health on the node itself: in the log, and in report.json for `draplugin gpu`."""

import logging
from dataclasses import asdict

from draplugin.driver.device_state import for_the_report
from draplugin.driver.observer import NodeObserver
from draplugin.driver.reports import Report, report_file
from draplugin.driver.snapshot import Mode
from draplugin.driver.state import NodeState
from draplugin.health.model import Health
from draplugin.loops import UNTIL_WOKEN
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)


class ReportWriter:
    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._observer = observer
        self._machine = state.context.machine
        self._file = report_file(SafeDir(state.paths.state))
        self._obeyed = 0
        self._logged: dict[str, tuple[str, str]] = {}

    def step(self) -> float:
        if (snapshot := self._observer.snapshot()) is None:
            return 1
        self._log("the driver's mode", snapshot.mode, snapshot.why, usual=Mode.NORMAL)
        for gpu in snapshot.devices:
            self._log(gpu.name, gpu.verdict.health, gpu.reason, usual=Health.HEALTHY)
        for gpu in snapshot.gpus:
            cordon = "not cordoned" if gpu.cordon is None else "cordoned"
            self._log(f"{gpu.name} ({gpu.uuid})", cordon, gpu.cordon or "", usual="not cordoned")
        # A pause is in effect only once every NVML worker has exited.
        pausing = snapshot.overrides.paused and self._machine.nvml_is_open()
        if not pausing and snapshot.overrides.paused == snapshot.scan.paused:
            self._obeyed = snapshot.overrides.serial
        report = Report(snapshot.mode, snapshot.why, self._obeyed, tuple(map(for_the_report, snapshot.devices)))
        self._file.update(**asdict(report))
        return 0.1 if pausing else UNTIL_WOKEN

    def _log(self, subject: str, state: str, why: str, usual: str) -> None:
        if self._logged.get(subject, (usual, "")) != (state, why):
            self._logged[subject] = (state, why)
            level = logging.INFO if state == usual else logging.WARNING
            log.log(level, "%s is %s%s", subject, state, f": {why}" if why else "")
