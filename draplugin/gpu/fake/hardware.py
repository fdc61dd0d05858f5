"""The state of a fake machine. It lives in a file, so that it outlives the driver as real hardware does."""

import dataclasses
import json
import os
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from draplugin.gpu.fake.models import MODELS, Profile, Shape
from draplugin.storage.flock import dir_lock
from draplugin.storage.safe_dir import SafeDir

_STATE = "state.json"


@dataclass(frozen=True)
class FakeInstance:
    id: int
    profile: int
    start: int
    # The compute slices of each compute instance, whose ID is its place here; 0 for one that was destroyed.
    # An instance of two slices or more has two profiles of one slice, and -1 stands for the larger.
    computes: Sequence[int] = ()


@dataclass(frozen=True)
class FakeGpu:
    uuid: str
    model: str
    minor: int
    bus: int
    lost: bool = False
    mig_mode: bool = False
    faults: Sequence[str] = ()
    instances: Sequence[FakeInstance] = ()
    mig_changed_at: float = 0
    # When each happened, its number, and the MIG instance that it is attributed to.
    xids: Sequence[tuple[float, int, int | None]] = ()
    resets: int = 0

    @property
    def address(self) -> str:
        return f"0000:{self.bus:02x}:00.0"

    @property
    def is_listed(self) -> bool:
        """Whether NVML counts it."""
        return {"init-failed", "vfio", "unbound"}.isdisjoint(self.faults)

    def profile_of(self, instance: FakeInstance) -> Profile:
        return next(profile for profile in MODELS[self.model].mig_profiles if profile.shape.id == instance.profile)


@dataclass(frozen=True)
class FakeState:
    gpus: tuple[FakeGpu, ...]
    driver_version: str = "580.65.06"
    cuda_version: int = 13000
    # What starting NVML fails with, as one of its error codes.
    init_error: int = 0
    gpus_hidden: bool = False
    hangs: bool = False
    boot_id: str = ""
    # Whether starting NVML opens even the GPUs that are hidden from it.
    opens_all: bool = False


def powered_on(gpu: FakeGpu) -> FakeGpu:
    """After a reset or a reboot."""
    mig_mode = gpu.mig_mode and MODELS[gpu.model].architecture == "AMPERE"  # Later GPUs forget it.
    return dataclasses.replace(
        gpu, lost=False, faults=(), xids=(), resets=gpu.resets + 1, mig_mode=mig_mode, instances=()
    )


def new_machine(node_name: str, count: int, model: str) -> FakeState:
    def gpu(index: int) -> FakeGpu:
        serial = uuid.uuid5(uuid.NAMESPACE_URL, f"draplugin:{node_name}/{model}/{index}")
        return FakeGpu(f"GPU-{serial}", model, minor=index, bus=0x1A + 2 * index)

    return FakeState(tuple(map(gpu, range(count))))


@dataclass(frozen=True)
class FakeHardware:
    directory: Path

    @property
    def root(self) -> Path:
        return self.directory / "root"

    def read(self) -> FakeState:
        status = os.stat(self._state_file)
        return _read(self._state_file, status.st_ino, status.st_mtime_ns)

    def gpu(self, uuid: str) -> FakeGpu:
        return next(gpu for gpu in self.read().gpus if gpu.uuid == uuid)

    @cached_property
    def _state_file(self) -> str:
        return os.path.join(self.directory, _STATE)

    def change(self, how: Callable[[FakeState], FakeState]) -> None:
        with dir_lock(SafeDir(self.directory)):
            self.write(how(self.read()))

    def change_gpu(self, uuid: str, how: Callable[[FakeGpu], dict[str, Any]]) -> None:
        def changed(gpu: FakeGpu) -> FakeGpu:
            return dataclasses.replace(gpu, **how(gpu)) if gpu.uuid == uuid else gpu

        self.change(lambda state: dataclasses.replace(state, gpus=tuple(map(changed, state.gpus))))

    def time_slices(self) -> dict[str, int]:
        """By UUID, those that the stand-in nvidia-smi has set to something other than the default."""
        return self._settings("timeslice")

    def compute_modes(self) -> dict[str, int]:
        """By UUID, those other than the default."""
        return self._settings("computemode")

    def set_compute_mode(self, uuid: str, mode: int) -> None:
        (self.directory / f"computemode.{uuid}").write_text(str(mode))

    def power_limits(self) -> dict[str, int]:
        """By UUID and in milliwatts, those other than the model's."""
        return self._settings("powerlimit")

    def set_power_limit(self, uuid: str, milliwatts: int) -> None:
        (self.directory / f"powerlimit.{uuid}").write_text(str(milliwatts))

    def leaking_processes(self) -> dict[str, int]:
        """By UUID, the PID that NVML names as the one that has the GPU's "leaked-memory"."""
        return self._settings("leak")

    def blame_leak_on(self, uuid: str, pid: int) -> None:
        (self.directory / f"leak.{uuid}").write_text(str(pid))

    def _settings(self, name: str) -> dict[str, int]:
        """Each has a file of its own, since the previous release refuses a state.json with a new field."""
        files = (self.directory / file for file in os.listdir(self.directory) if file.startswith(f"{name}."))
        numbers = {file.suffix[1:]: int(file.read_text() or 0) for file in files}
        return {uuid: number for uuid, number in numbers.items() if number}

    def can_reach(self, socket: str) -> bool:
        """Whether this process finds a daemon's socket where NVML looks. A node that has no such socket needs none."""
        return not (self.root / socket.lstrip("/")).exists() or os.path.exists(f"/var{socket}")

    def open_device(self, gpu: FakeGpu) -> int:
        """NVML keeps a shared lock on this while it has the GPU open, and a reset needs it alone."""
        return SafeDir(self.directory).open(f"nvidia{gpu.minor}", os.O_RDONLY | os.O_CREAT)

    def write(self, state: FakeState) -> None:
        SafeDir(self.directory).write(_STATE, json.dumps(dataclasses.asdict(state)).encode(), durable=False)
        # Readers go by this time, and the kernel's own is too coarse.
        os.utime(self.directory / _STATE, ns=(time.time_ns(),) * 2)


@lru_cache(maxsize=1)
def _read(path: str, *_version: int) -> FakeState:
    body = json.loads(Path(path).read_bytes())
    gpus = (
        FakeGpu(**gpu | {"instances": tuple(FakeInstance(**each) for each in gpu["instances"])}) for gpu in body["gpus"]
    )
    return FakeState(**body | {"gpus": tuple(gpus)})


def place(gpu: FakeGpu, shape: Shape, start: int) -> FakeInstance | None:
    """None if there is no room."""
    for other in gpu.instances:
        its = gpu.profile_of(other).shape
        if (start < other.start + its.size and other.start < start + shape.size) or (shape.media and its.media):
            return None
    return FakeInstance(min(set(range(1, 15)) - {other.id for other in gpu.instances}), shape.id, start)
