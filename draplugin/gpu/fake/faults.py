"""What can be done to fake hardware."""

import dataclasses
import os
import time
from collections.abc import Callable, Collection
from typing import Any

from draplugin.claims.folder import Folder
from draplugin.gpu.fake.hardware import FakeGpu, FakeHardware, FakeState, powered_on
from draplugin.kubelet.locks import taking_turns, try_lock
from draplugin.timing import wait_until

# What polling finds, by the name that `draplugin fake fault` takes.
FAULTS = (
    "failing-queries",
    "reset-required",
    "recovery-action",
    "remap-pending",
    "remap-failed",
    "retirement-pending",
    "nvlink-down",
    "fabric-down",
    "thermal",
    "power-brake",
)
_EVENTS_KEPT = 100
_FELL_OFF_THE_BUS = 79
_RESET_SECONDS = 3


def change(hardware: FakeHardware, how: Callable[[FakeState], FakeState]) -> None:
    with taking_turns(Folder(hardware.directory)):
        hardware.write(how(hardware.read()))


def _with(state: FakeState, uuid: str, how: Callable[[FakeGpu], dict[str, Any]]) -> FakeState:
    gpus = tuple(dataclasses.replace(gpu, **how(gpu)) if gpu.uuid == uuid else gpu for gpu in state.gpus)
    return dataclasses.replace(state, gpus=gpus)


def raise_xid(hardware: FakeHardware, uuid: str, xid: int) -> None:
    def happen(gpu: FakeGpu) -> dict[str, Any]:
        return {"xids": [*gpu.xids, (time.time(), xid)][-_EVENTS_KEPT:], "lost": gpu.lost or xid == _FELL_OFF_THE_BUS}

    change(hardware, lambda state: _with(state, uuid, happen))


def lose(hardware: FakeHardware, uuid: str) -> None:
    change(hardware, lambda state: _with(state, uuid, lambda _: {"lost": True}))


def add_fault(hardware: FakeHardware, uuid: str, fault: str) -> None:
    change(hardware, lambda state: _with(state, uuid, lambda gpu: {"faults": [*gpu.faults, fault]}))


def hang(hardware: FakeHardware) -> None:
    change(hardware, lambda state: dataclasses.replace(state, hangs=True))


def repair(hardware: FakeHardware, uuids: Collection[str]) -> list[str]:
    """End the hang and these GPUs' faults. Return those that had an XID, but that an open handle kept from a reset."""
    blocked = [gpu.uuid for gpu in hardware.read().gpus if gpu.uuid in uuids and gpu.xids and _in_use(hardware, gpu)]

    def mended(gpu: FakeGpu) -> FakeGpu:
        if gpu.uuid not in uuids:
            return gpu
        return (
            powered_on(gpu) if gpu.xids and gpu.uuid not in blocked else dataclasses.replace(gpu, lost=False, faults=())
        )

    change(hardware, lambda state: dataclasses.replace(state, hangs=False, gpus=tuple(map(mended, state.gpus))))
    return blocked


def _in_use(hardware: FakeHardware, gpu: FakeGpu) -> bool:
    descriptor = hardware.open_device(gpu)
    try:
        return not wait_until(lambda: try_lock(descriptor), _RESET_SECONDS)
    finally:
        os.close(descriptor)
