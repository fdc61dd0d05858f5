"""Makes and undoes the changes that claims need on one GPU. It allows one caller at a time.

It destroys only instances that the change log lists, and it lists a new one only after seeing that its place is free.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from draplugin.errors import Busy, Problem
from draplugin.gpu.changes import OurInstance
from draplugin.gpu.client import ProgramFailed
from draplugin.gpu.model import ComputeMode, Gpu, MigProfile, MigState
from draplugin.gpu.scanner import Machine, Scan
from draplugin.paths import unwritable

log = logging.getLogger(__name__)

PROHIBITED = "its compute mode is PROHIBITED, so no CUDA program can use it; end that with 'nvidia-smi -c DEFAULT'"


class ChangeHooks:
    """Tells the rest of the driver about a change. These defaults do nothing, as suits `draplugin undo`."""

    def keep_closed(self, uuid: str) -> AbstractContextManager[object]:
        """Inside this, none of our workers has the GPU open, which would keep its MIG mode from changing."""
        return nullcontext()

    def compute_mode(self, uuid: str) -> int:
        """As last polled."""
        return ComputeMode.DEFAULT

    def minor_changed(self) -> None:
        """A change of MIG mode has given a GPU another device node."""

    def instance_destroyed(self, uuid: str, instance: int) -> None:
        """The instance's ID may now be given to another."""


class GpuConfigurator:
    def __init__(self, machine: Machine, uuid: str, hooks: ChangeHooks) -> None:
        self._log = machine.changes
        self._worker = machine.worker(f"change {uuid}")
        self._uuid = uuid
        self._hooks = hooks
        self.made = self._log.read(uuid)
        # The latest poll may be from before we put such a mode back.
        self._has_had_other_mode = False

    def check_not_stuck(self) -> None:
        """A change that timed out may yet happen, for as long as its worker lives."""
        self._worker.check_not_stuck()

    def make_instance(self, scan: Scan, gpu: Gpu, device: str, profile: MigProfile, start: int) -> None:
        with _failing_as(f"cannot create {device}"):
            state = self._mig(scan, gpu)
            # A reset, or a reload of the NVIDIA driver, takes instances away.
            self._note(instances=tuple(each for each in self.made.instances if each.found_in(state)))
            if (ours := self.made.instance(device)) and ours.ids:
                return
            if any(each.overlaps(start, profile.size) for each in state.instances):
                raise Busy("another MIG instance is in its place: see 'nvidia-smi mig -lgi' on the node")
            if not state.enabled:
                self._note(mig_mode=True)
                self._switch_mode(scan, gpu, enabled=True)
            others, ours = self.made.instances, OurInstance(device, profile.id, start)
            self._note(instances=(*others, ours))
            made = ours.found_in(self._mig(scan, gpu, "create", profile.id, start, profile.size, profile.whole))
            if not (made and made.computes):
                raise Problem("NVML does not list it")
            self._note(instances=(*others, replace(ours, ids=(made.id, made.computes[0].id))))
        log.info("created MIG instance %s", device)

    def instance_uuid(self, scan: Scan, gpu: Gpu, device: str) -> str:
        ours = self.made.instance(device)
        if not (ours and (found := ours.found_in(self._mig(scan, gpu))) and found.computes):
            raise Problem(f"NVML does not list {device}")
        return found.computes[0].uuid

    def set_time_slice(self, scan: Scan, gpu: Gpu, level: int) -> None:
        with _failing_as(f"cannot set the time slice of {gpu.uuid}"):
            before = self.made.time_slice
            self._note(time_slice=level or before)
            try:
                self._worker.set_time_slice(scan.library, scan.nvidia_smi, gpu, level)
            except ProgramFailed:
                # On a GPU that has no such setting, undoing it would fail for ever too.
                self._note(time_slice=before)
                raise
            self._note(time_slice=level)

    def set_compute_mode(self, scan: Scan, gpu: Gpu, wanted: ComputeMode) -> None:
        """For as long as claims have the GPU, whatever mode the admin or earlier software has set."""
        self._has_had_other_mode |= self._hooks.compute_mode(gpu.uuid) != ComputeMode.DEFAULT
        if wanted == ComputeMode.DEFAULT and not (self._has_had_other_mode or self.made.compute_mode):
            return
        with _failing_as(f"cannot set the compute mode of {gpu.uuid}"):
            if (present := self._worker.compute_mode(scan.library, gpu)) == ComputeMode.PROHIBITED:
                raise Problem(PROHIBITED)
            if not self.made.compute_mode:
                self._has_had_other_mode = present != ComputeMode.DEFAULT
            if present != wanted:
                if not self.made.compute_mode:
                    is_default = wanted == ComputeMode.DEFAULT
                    self._note(exclusive_process=not is_default, default_compute_mode=is_default)
                self._worker.compute_mode(scan.library, gpu, wanted)

    def restore_compute_mode(self, scan: Scan, gpu: Gpu) -> None:
        with _failing_as(f"cannot put back the compute mode of {gpu.uuid}"):
            self._has_had_other_mode |= self.made.default_compute_mode
            found = ComputeMode.EXCLUSIVE_PROCESS if self.made.default_compute_mode else ComputeMode.DEFAULT
            self._worker.compute_mode(scan.library, gpu, found)
            self._note(exclusive_process=False, default_compute_mode=False)

    def surplus(self, is_wanted: Callable[[str], bool]) -> list[OurInstance]:
        """Instances that no claim has, and those that a failure left half made."""
        return [each for each in self.made.instances if each.ids is None or not is_wanted(each.device)]

    def destroy_instance(self, scan: Scan, gpu: Gpu, ours: OurInstance) -> None:
        with _failing_as(f"cannot destroy {ours.device}"):
            if found := ours.found_in(self._mig(scan, gpu)):
                self._mig(scan, gpu, "destroy", found.id)
                self._hooks.instance_destroyed(gpu.uuid, found.id)
                log.info("destroyed MIG instance %s", ours.device)
            self._note(instances=tuple(each for each in self.made.instances if each != ours))

    def leave_mig_mode(self, scan: Scan, gpu: Gpu) -> None:
        """If the admin has made instances meanwhile, the mode becomes the admin's too."""
        with _failing_as(f"cannot take {gpu.uuid} out of MIG mode"):
            if (state := self._mig(scan, gpu)).enabled and not state.instances:
                self._switch_mode(scan, gpu, enabled=False)
            self._note(mig_mode=False)

    def undo(self, scan: Scan, gpu: Gpu, is_wanted: Callable[[str], bool], *, mig_mode: bool, time_slice: bool) -> None:
        """Undo what is not wanted; the flags say what to keep. One thing that fails does not keep the rest back.

        The compute mode is kept with the time slice, since both are settings of the whole GPU.
        """
        failures = []

        def attempt(step: Callable[..., None], *arguments: object) -> None:
            try:
                step(scan, gpu, *arguments)
            except Problem as problem:
                failures.append(problem)

        for ours in self.surplus(is_wanted):
            attempt(self.destroy_instance, ours)
        if self.made.compute_mode and not time_slice:
            attempt(self.restore_compute_mode)
        if self.made.time_slice and not time_slice:
            attempt(self.set_time_slice, 0)
        if self.made.mig_mode and not (self.made.instances or mig_mode):
            attempt(self.leave_mig_mode)
        if failures:
            raise failures[0]

    def _switch_mode(self, scan: Scan, gpu: Gpu, *, enabled: bool) -> None:
        with self._hooks.keep_closed(gpu.uuid):
            self._mig(scan, gpu, "mode", enabled)

    def _mig(self, scan: Scan, gpu: Gpu, change: str = "", *arguments: object) -> MigState:
        state, minor = self._worker.mig(scan.library, gpu, change, *arguments)
        if minor != gpu.minor:
            self._hooks.minor_changed()
        return state

    def _note(self, **changes: Any) -> None:
        if (made := replace(self.made, **changes)) != self.made:
            try:
                self._log.write(self._uuid, made)
            except OSError as error:
                raise unwritable(self._log.folder.path, error, "--kubelet-dir") from error
            self.made = made


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise type(problem)(f"{what}: {problem}") from problem
