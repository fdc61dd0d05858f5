"""What `draplugin gpu` does on a node: read the driver's report, and change the overrides that the driver obeys."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from draplugin.driver.reports import GpuRow, Report, read_report
from draplugin.errors import Problem
from draplugin.gpu.model import canonical
from draplugin.health.overrides import Overrides, OverrideStore
from draplugin.health.resets import ResetState, ResetStore
from draplugin.health.timeline import Timeline
from draplugin.paths import NodePaths, unwritable
from draplugin.plugin.peers import Flag, living_peers
from draplugin.storage import clock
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
        return find_gpu(self.report().gpus, text)

    @property
    def timeline(self) -> Timeline:
        return Timeline(SafeDir(self.paths.history))

    def reset(self, gpu: GpuRow, seconds: float, say: Callable[[str], None]) -> None:
        """Have the driver reset the GPU, and pass on its progress. Raises Problem unless the GPU passes its test."""
        if not self.driver_is_running():
            raise Problem("no driver is running on this node, and only the driver can reset a GPU")
        serial = self._save(lambda each: replace(each, resets={**each.resets, gpu.uuid: each.serial})).serial
        store, said, end = ResetStore(SafeDir(self.paths.resets), ""), "", time.monotonic() + seconds
        while (state := store.read().get(gpu.uuid, ResetState())).answered < serial:
            if state.to_restore and not state.failure and said != (said := state.progress):
                say(f"{gpu.name}: {said}")
            if time.monotonic() > end:
                raise Problem(f"the reset has not ended in {seconds} s. It is still asked for: see the driver's log")
            time.sleep(0.1)
        if state.error:
            raise Problem(f"cannot reset {gpu.name}: {state.error}")

    def _save(self, change: Callable[[Overrides], Overrides]) -> Overrides:
        clock.join(SafeDir(self.paths.state), may_start=False)
        try:
            return OverrideStore(SafeDir(self.paths.state)).update(change, clock.now_ns() // 1_000_000)
        except OSError as error:
            raise unwritable(self.paths.state, error, "--kubelet-dir") from error

    def override(self, change: Callable[[Overrides], Overrides], seconds: float) -> bool:
        """Save a change of the overrides. True once the driver has applied it; False if no driver is running."""
        self.report()
        overrides = self._save(change)
        if not self.driver_is_running():
            return False
        if not wait_until(lambda: self.report().obeyed >= overrides.serial, seconds, interval=0.1):
            raise Problem(f"the change is saved, but the driver has not carried it out in {seconds} s: see its log")
        return True


def find_gpu(rows: Sequence[GpuRow], text: str) -> GpuRow:
    wanted = canonical(text) or text.strip().lower()
    for row in rows:
        if wanted in (row.name, row.uuid, str(row.index), row.pci_bus_id):
            return row
    names = ", ".join(row.name for row in rows) or "none"
    raise Problem(f"{text!r} is not the name, UUID, index or PCI address of a GPU here; this node has {names}")
