"""The work that fake GPUs pretend to do. It has files of its own, since it changes often."""

import json
import time
from dataclasses import asdict, dataclass

from draplugin.errors import Problem
from draplugin.gpu.fake.hardware import FakeGpu, FakeHardware
from draplugin.gpu.fake.models import MODELS
from draplugin.storage.flock import dir_lock
from draplugin.storage.safe_dir import SafeDir

_FILE = "loads.json"
# What the NVIDIA driver keeps of a GPU's memory for itself, as recorded on an H200.
RESERVED_BYTES = 615 << 20


@dataclass(frozen=True)
class Load:
    percent: int = 0
    memory_bytes: int = 0
    # The work is the video decoder's, which does not count as utilization.
    is_video: bool = False
    # When kernels last stopped running.
    ended_at: float = 0

    @property
    def utilization(self) -> int:
        return 0 if self.is_video else self.percent


def load_key(uuid: str, instance: int | None) -> str:
    return uuid if instance is None else f"{uuid}/{instance}"


def read_loads(hardware: FakeHardware) -> dict[str, Load]:
    """By `load_key`."""
    try:
        stored = json.loads((hardware.directory / _FILE).read_bytes())
    except FileNotFoundError:
        return {}
    return {key: Load(**fields) for key, fields in stored.items()}


def memory_of(gpu: FakeGpu, instance: int | None) -> int:
    """In bytes, of the GPU or of one of its MIG instances."""
    if instance is None:
        return MODELS[gpu.model].memory_mib << 20
    return next(gpu.profile_of(made).memory_mib for made in gpu.instances if made.id == instance) << 20


def instance_named(hardware: FakeHardware, uuid: str, name: str) -> int:
    """By what follows -mig- in a device's name, which ends in its profile's ID and its first memory slice."""
    numbers = [int(part) for part in name.split("-") if part.isdecimal()][:2]
    for instance in hardware.gpu(uuid).instances:
        if [instance.profile, instance.start] == numbers:
            return instance.id
    raise Problem(f"this GPU has no MIG instance {name}: see 'draplugin status'")


def set_load(
    hardware: FakeHardware,
    uuid: str,
    percent: int,
    memory_bytes: int | None = None,
    instance: int | None = None,
    *,
    is_video: bool = False,
) -> None:
    """With None for the memory, it takes the same percentage of that."""
    gpu = hardware.gpu(uuid)
    ids = [each.id for each in gpu.instances]
    if instance not in (ids if gpu.mig_mode else [None]):
        if not gpu.mig_mode:
            raise Problem("this GPU is not in MIG mode: leave out --instance")
        raise Problem(f"this GPU is in MIG mode: give --instance, of which it has {', '.join(map(str, ids)) or 'none'}")
    room = max(0, memory_of(gpu, instance) - (RESERVED_BYTES if instance is None else 0))
    if memory_bytes is None:
        memory_bytes = room * percent // 100
    if memory_bytes > room:
        raise Problem(f"there is room for only {room >> 20}Mi: give a smaller --memory")
    with dir_lock(folder := SafeDir(hardware.directory)):
        loads, key = read_loads(hardware), load_key(uuid, instance)
        before = loads.get(key, Load())
        loads[key] = Load(percent, memory_bytes, is_video, time.time() if before.utilization else before.ended_at)
        folder.write(_FILE, json.dumps({key: asdict(load) for key, load in loads.items()}).encode(), durable=False)
        # The fake NVML reads the loads again whenever the state has been written.
        hardware.write(hardware.read())
