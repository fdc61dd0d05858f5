"""The state of a fake machine. It lives in a file, so that it outlives the driver as real hardware does."""

import dataclasses
import json
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from draplugin.claims.folder import Folder

_STATE = "state.json"


@dataclass(frozen=True)
class FakeGpu:
    uuid: str
    model: str
    minor: int
    bus: int
    lost: bool = False
    mig_mode: bool = False
    faults: Sequence[str] = ()
    # When each happened, and its number.
    xids: Sequence[tuple[float, int]] = ()
    resets: int = 0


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
    # Whether starting NVML opens every GPU, and not only those that are asked for.
    opens_all: bool = False


def powered_on(gpu: FakeGpu) -> FakeGpu:
    """After a reset or a reboot."""
    return dataclasses.replace(gpu, lost=False, faults=(), xids=(), resets=gpu.resets + 1)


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
        body = json.loads(Folder(self.directory).read(_STATE))
        return FakeState(**body | {"gpus": tuple(FakeGpu(**gpu) for gpu in body["gpus"])})

    def version(self) -> tuple[int, int] | None:
        status = Folder(self.directory).stat(_STATE)
        return (status.st_ino, status.st_mtime_ns) if status else None

    def open_device(self, gpu: FakeGpu) -> int:
        """NVML keeps a shared lock on this while it has the GPU open, and a reset needs it alone."""
        return Folder(self.directory).open(f"nvidia{gpu.minor}", os.O_RDONLY | os.O_CREAT)

    def write(self, state: FakeState) -> None:
        Folder(self.directory).write(_STATE, json.dumps(dataclasses.asdict(state)).encode(), durable=False)
