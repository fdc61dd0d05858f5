"""The steps of resetting one GPU: the reset itself, putting back what it undid, and testing the GPU afterwards."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draplugin.errors import Busy, Problem
from draplugin.gpu.client import NvmlClient, ProgramFailed, process_has_open
from draplugin.gpu.host_files.root import text_of
from draplugin.gpu.model import Gpu, MigState, Reading
from draplugin.gpu.scanner import Machine, Scan

# Our own scan, or someone's nvidia-smi, may have the GPU open for a moment.
_TRIES_WHILE_IN_USE = 3
# A reset may take this many times as long as any other call.
_RESET_PATIENCE = 3
# nvidia-smi ends with 255 for most causes, so only its words tell them apart. It has dozens of ways to refuse a reset,
# and these few to say that it has begun one.
_BEGUN = re.compile(
    r"during reset|did not complete|could not reset device|"
    r"(could not be reset:|unable to reset GPU).*(unknown error|timeout)",
    re.IGNORECASE | re.DOTALL,
)
_IN_USE = re.compile(r"\bused? by\b")
_FOR_GOOD = re.compile(r"not supported|nvlink|is the primary GPU|vGPU mode|please reboot", re.IGNORECASE)
_NOT_SUPPORTED_STATUS = 3
# In the order of their dependencies.
_CUDA_LIBRARIES = ("libnvidia-gpucomp.so", "libnvidia-nvvm.so", "libnvidia-ptxjitcompiler.so", "libcuda.so")
# These keep every GPU open, and close one that is to be reset.
NVIDIAS_DAEMONS = ("nvidia-persiste", "nv-fabricmanage")


class ResetRefused(Problem):
    """nvidia-smi did not start the reset, so the GPU is as it was."""


class ResetUnsupported(ResetRefused):
    """Trying again would not help."""


@dataclass(frozen=True)
class GpuSetUp:
    """What the admin has set on a GPU, and a reset may undo."""

    is_persistent: bool
    mig: MigState
    # In milliwatts.
    power_limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class GpuReset:
    machine: Machine
    scan: Scan
    gpu: Gpu

    @property
    def _worker(self) -> NvmlClient:
        return self.machine.worker(f"reset {self.gpu.uuid}")

    def read(self) -> Reading:
        return self._worker.read(self.scan.library, self.gpu, self.scan.libcuda)

    def reset(self, set_up: GpuSetUp) -> None:
        """Persistence mode counts as a user of the GPU, so it is off meanwhile."""
        with suppress(ProgramFailed):  # A failed GPU may refuse this and yet be reset. If not, the reset says why.
            self._set_persistence(is_on=False)
        try:
            self._reset_once_free()
        except Problem:
            with suppress(Problem):
                self._set_persistence(is_on=set_up.is_persistent)
            raise
        self._set_persistence(is_on=set_up.is_persistent)

    def restore_power_limit(self, wanted: int | None) -> None:
        if wanted and self.read().power_limit not in (None, wanted):
            self._nvidia_smi("-pl", f"{wanted / 1000:g}")

    def restore_mig(self, wanted: MigState) -> None:
        state = self._mig()
        if wanted.enabled and not state.enabled:
            state = self._enter_mig_mode()
        for instance in sorted(wanted.instances, key=lambda instance: instance.id):
            if not state.at(instance.profile, instance.start):
                computes = sorted(instance.computes, key=lambda compute: compute.id)
                sizes = ((compute.compute_slices, compute.multiprocessors) for compute in computes)
                state = self._mig("create", instance.profile, instance.start, instance.size, *sizes)

    def _enter_mig_mode(self) -> MigState:
        for _ in range(_TRIES_WHILE_IN_USE - 1):
            with suppress(Busy):
                return self._mig("mode", True)
            time.sleep(1)
        return self._mig("mode", True)

    def run_kernel(self) -> None:
        """In MIG mode CUDA sees only instances. So each is tried, and one is made for the test if there is none."""
        state = self._mig()
        if not state.enabled:
            self._compute(self.gpu.uuid)
        elif state.instances or not self.gpu.mig_profiles:
            self._compute_on_instances(state)
        else:
            largest = max(self.gpu.mig_profiles, key=lambda profile: profile.size)
            state = self._mig("create", largest.id, largest.starts[0], largest.size, largest.whole)
            try:
                self._compute_on_instances(state)
            finally:
                self._mig("destroy", state.instances[0].id)

    def _compute_on_instances(self, state: MigState) -> None:
        for instance in state.instances:
            for compute in instance.computes:
                self._compute(compute.uuid)

    def _compute(self, visible: str) -> None:
        outcome = self._worker.test(cuda_libraries(self.machine, self.scan), self.gpu.uuid, visible)
        # A GPU that runs no kernel at all is not cured. That the thorough part cannot run is not its fault.
        if outcome.wrong or not outcome.has_computed:
            raise Problem(outcome.wrong or outcome.trouble)

    def _mig(self, change: str = "", *arguments: object) -> MigState:
        return self._worker.mig(self.scan.library, self.gpu, change, *arguments)[0]

    def _set_persistence(self, *, is_on: bool) -> None:
        self._nvidia_smi("-pm", str(int(is_on)))

    def _nvidia_smi(self, *arguments: str, patience: float = 1) -> None:
        scan = self.scan
        self._worker.nvidia_smi(scan.library, scan.nvidia_smi, ["-i", self.gpu.uuid, *arguments], patience=patience)

    def _reset_once_free(self) -> None:
        for _ in range(_TRIES_WHILE_IN_USE):
            try:
                # NVML has no public call for this.
                return self._nvidia_smi("--gpu-reset", patience=_RESET_PATIENCE)
            except ProgramFailed as failure:
                words = " ".join(str(failure).split())
                was_killed = failure.status is not None and failure.status < 0
                if was_killed or _BEGUN.search(failure.output):
                    raise Problem(words) from failure
                if not _IN_USE.search(failure.output):
                    if failure.status == _NOT_SUPPORTED_STATUS or _FOR_GOOD.search(failure.output):
                        raise ResetUnsupported(f"it cannot be reset by itself here ({words})") from failure
                    raise ResetRefused(words) from failure
            time.sleep(1)
        raise ResetRefused(f"it is in use by {self._users()}")

    def _users(self) -> str:
        users = processes_using(self.machine.processes, f"nvidia{self.gpu.minor}")
        # It holds every GPU while it sets display modes, and may hold them otherwise.
        module = self.machine.host.local("/sys/module/nvidia_drm")
        if module.exists() and (not users or text_of(module / "parameters/modeset") == "Y"):
            users.append("the kernel module nvidia_drm (run 'modprobe -r nvidia_drm' on the node)")
        return ", ".join(users) or "a process or kernel module that we cannot see"


def cuda_libraries(machine: Machine, scan: Scan) -> list[Path]:
    mounted = [Path(mount["hostPath"]) for mount in scan.common_edits.get("mounts", [])]
    return [machine.host.local(str(path)) for name in _CUDA_LIBRARIES for path in mounted if path.name.startswith(name)]


def processes_using(processes: Path, device_node: str) -> list[str]:
    """Each as `name (PID 123)`. `processes` is the host's /proc."""
    found = []
    for process in processes.glob("[0-9]*"):
        with suppress(OSError):
            if process_has_open(process, device_node):
                name = (process / "comm").read_text(errors="replace").strip()
                if name not in NVIDIAS_DAEMONS:
                    found.append(f"{name} (PID {process.name})")
    return found
