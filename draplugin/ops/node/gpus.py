"""What `draplugin gpu` does on a node: read the driver's report, and change the overrides that the driver obeys."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from draplugin.driver.device_state import GpuRow
from draplugin.driver.publish.report import Report, read_report
from draplugin.errors import Problem
from draplugin.gpu.model import canonical
from draplugin.health.overrides import Overrides, OverrideStore
from draplugin.paths import NodePaths, unwritable
from draplugin.plugin.peers import Flag, living_peers
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import wait_until


@dataclass(frozen=True)
class NodeGpus:
    paths: NodePaths

    def report(self) -> Report:
        try:
            report = read_report(SafeDir(self.paths.state))
        except OSError as error:
            raise Problem(f"cannot read {self.paths.state} ({error.strerror}): run this as root") from error
        if report is None:
            raise Problem(
                f"no driver has reported in {self.paths.state}: run this on a GPU node, with --kubelet-dir and "
                "--driver-name as the driver has them, or give --node"
            )
        return report

    def driver_is_running(self) -> bool:
        return any(peer.has(Flag.ACTIVE) for peer in living_peers(SafeDir(self.paths.run)))

    def find(self, text: str) -> GpuRow:
        rows, wanted = self.report().gpus, canonical(text) or text.strip().lower()
        for row in rows:
            if wanted in (row.name, row.uuid, str(row.index), row.pci_bus_id):
                return row
        names = ", ".join(row.name for row in rows) or "none"
        raise Problem(f"{text!r} is not the name, UUID, index or PCI address of a GPU here; this node has {names}")

    def override(self, change: Callable[[Overrides], Overrides], seconds: float) -> bool:
        """Save a change of the overrides. True once the driver has applied it; False if no driver is running."""
        self.report()
        try:
            overrides = OverrideStore(SafeDir(self.paths.state)).update(change, time.time_ns() // 1_000_000)
        except OSError as error:
            raise unwritable(self.paths.state, error, "--kubelet-dir") from error
        if not self.driver_is_running():
            return False
        if not wait_until(lambda: self.report().obeyed >= overrides.serial, seconds, interval=0.1):
            raise Problem(f"the order is saved, but the driver has not carried it out in {seconds} s: see its log")
        return True
