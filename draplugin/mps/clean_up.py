"""Does the driver's part of ending an MPS claim while the node has no driver.

That is so after an uninstall, and while GPU Operator upgrades the NVIDIA driver, which an MPS server would hold up.
"""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from draplugin.claims.holds import Holds
from draplugin.errors import Busy, Problem
from draplugin.gpu.changes import ChangeLog
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.loops import Loop
from draplugin.mps.daemon_dir import DaemonDir, daemon_dirs
from draplugin.paths import NodePaths
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

# Each try opens NVML, which keeps the kernel module from being unloaded.
_TRIES = 3


class CleanUp:
    def __init__(
        self, *, paths: NodePaths, changes: ChangeLog, end_daemons: Callable[[], None], undo: Callable[[], object]
    ) -> None:
        """Both functions raise Busy while a driver is active. Only `undo` uses NVML."""
        self._paths = paths
        self._changes = changes
        self._end_daemons = end_daemons
        self._undo = undo
        self._homes: set[DaemonDir] = set()
        # By GPU UUID, the tries to put its compute mode back.
        self._tries: Counter[str] = Counter()
        self.loop = Loop("cleaning up while there is no driver", self._step)

    def is_done(self) -> bool:
        homes = set(daemon_dirs(self._paths.mps))
        return self._homes <= homes and all(self._tries[uuid] >= _TRIES for uuid in self._exclusive_for_nobody(homes))

    def _step(self) -> float:
        homes = set(daemon_dirs(self._paths.mps))
        if homes and not {home.uid for home in homes} <= self._prepared():
            with suppress(Busy):
                self._end_daemons()
        gpus = self._exclusive_for_nobody(homes)
        self._tries = Counter({uuid: self._tries[uuid] for uuid in gpus})
        # A daemon that has gone may also leave a MIG instance.
        if self._homes - homes or any(tries < _TRIES for tries in self._tries.values()):
            try:
                self._undo()
            except Busy:
                gpus = set()
            except Problem as problem:
                log.warning("cannot undo the changes of unprepared claims: %s", problem)
            self._tries.update(gpus)
        self._homes = homes
        return 1

    def _prepared(self) -> set[str]:
        held, kubelet_claims = Holds(SafeDir(self._paths.claims)).uids(), read_kubelet_checkpoint(self._paths)
        return held if kubelet_claims is None else held & kubelet_claims.keys()

    def _exclusive_for_nobody(self, homes: set[DaemonDir]) -> set[str]:
        in_use = {uuid for home in homes if (request := home.request()) for uuid in request.gpus}
        return {uuid for uuid in set(self._changes.uuids()) - in_use if self._changes.read(uuid).exclusive_process}
