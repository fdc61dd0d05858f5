"""The state of a fake machine. It lives in a file, so that it outlives the driver as real hardware does."""

import dataclasses
import json
import uuid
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


@dataclass(frozen=True)
class FakeState:
    gpus: tuple[FakeGpu, ...]
    driver_version: str = "580.65.06"
    cuda_version: int = 13000
    driver_loaded: bool = True
    hangs: bool = False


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

    def write(self, state: FakeState) -> None:
        Folder(self.directory).write(_STATE, json.dumps(dataclasses.asdict(state)).encode(), durable=False)
