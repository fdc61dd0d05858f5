"""What can be done to fake hardware."""

import dataclasses
import os
import time
from collections.abc import Collection, Sequence
from typing import Any

from draplugin.errors import Problem
from draplugin.gpu.fake.hardware import FakeGpu, FakeHardware, place, powered_on
from draplugin.gpu.fake.kernel import NVSWITCH, show_kernel_state, write_log
from draplugin.gpu.fake.models import MODELS, Shape
from draplugin.storage.flock import try_lock
from draplugin.timing import wait_until

# By the name that `draplugin fake fault` takes.
FAULTS = (
    "failing-queries",
    # With these three the GPU is in good health. Every other poll fails, or the queries for its attributes or events.
    "flaky-queries",
    "failing-descriptions",
    "failing-events",
    "failing-topology",
    # No call for this GPU returns, and NVML starts only if the GPU is hidden from it.
    "stalls",
    "reset-required",
    "recovery-action",
    "remap-pending",
    "remap-failed",
    "retirement-pending",
    # These five are read only at every twelfth poll.
    "few-spare-rows",
    "sram-threshold",
    "ecc-flood",
    "pcie-lanes",
    "pcie-replays",
    # Not a fault: it is idle, and has slowed and narrowed its PCIe link.
    "saving-power",
    # These three are lines in the kernel's log. An NVSwitch's concern every GPU.
    "off-the-bus",
    "nvswitch-link",
    "nvswitch-failed",
    "nvlink-down",
    "nvlinks-down",
    # Fabric Manager has not answered yet, or has answered with an error.
    "fabric-down",
    "fabric-failed",
    # Not a fault: the GPU has looked for a fabric, and found that the machine has none.
    "no-fabric",
    "thermal",
    "power-brake",
    # With these three it is on the PCI bus, and NVML does not list it.
    "init-failed",
    "vfio",
    "unbound",
    # These four are in how the node is set up.
    "no-device-node",
    "no-access",
    "vgpu",
    "mig-profiles-unreadable",
    # These three show only when a MIG instance is created or destroyed.
    "mig-in-use",
    "mig-fails-halfway",
    "mig-hangs-halfway",
    # These seven show only in a reset. With "nvlink-peers" a GPU can be reset only together with its neighbours.
    "reset-unsupported",
    "primary",
    "nvidia-drm",
    "reset-fails",
    "reset-hangs",
    "nvlink-peers",
    "wrong-results",
    # These five show only in the thorough test.
    "kernel-crashes",
    "bad-memory",
    "slow-copies",
    "test-hangs",
    "test-cannot-run",
    # Most of its memory is in use, in MIG mode that of its first instance.
    "leaked-memory",
    # These three show only in `top`.
    "usage-fails",
    "usage-hangs",
    "no-power-reading",
    # Not a fault, but a setting: a fake GPU is otherwise in persistence mode.
    "persistence-off",
)
OUTLAST_A_RESET: tuple[str, ...] = (
    "remap-failed",
    "fabric-down",
    "thermal",
    "power-brake",
    "wrong-results",
    "persistence-off",
)
OUTLAST_A_RESET += ("few-spare-rows", "sram-threshold", "pcie-lanes", "pcie-replays")
_LOGGED = {
    "off-the-bus": "NVRM: GPU {address}: GPU has fallen off the bus.",
    "nvswitch-link": f"nvidia-nvswitch0: SXid (PCI:{NVSWITCH}): 20034, Fatal, Link 17 raised by draplugin fake",
    "nvswitch-failed": f"nvidia-nvswitch0: SXid (PCI:{NVSWITCH}): 22003, Fatal, raised by draplugin fake",
}
_EVENTS_KEPT = 100
_FELL_OFF_THE_BUS = 79
_RESET_SECONDS = 3


def raise_xid(
    hardware: FakeHardware, uuid: str, xid: int, instance: int | None = None, pid: int | None = None, name: str = ""
) -> None:
    # The kernel keeps 15 bytes of a name, and escapes what is not plain text.
    name = "".join(chr(b) if 32 <= b < 127 and b != ord("\\") else f"\\x{b:02x}" for b in os.fsencode(name)[:15])
    process = f"pid={pid}, name={name or 'python3'}" if pid else "pid='<unknown>', name=<unknown>"

    def happen(gpu: FakeGpu) -> dict[str, Any]:
        xids = [*gpu.xids, (time.time(), xid, instance)][-_EVENTS_KEPT:]
        return {"xids": xids, "lost": gpu.lost or xid == _FELL_OFF_THE_BUS}

    where = f"PCI:{hardware.gpu(uuid).address.removesuffix('.0')}" + (
        "" if instance is None else f" GPU-I:{instance:02}"
    )
    write_log(hardware, f"NVRM: Xid ({where}): {xid}, {process}, raised by draplugin fake")
    hardware.change_gpu(uuid, happen)


def lose(hardware: FakeHardware, uuid: str) -> None:
    hardware.change_gpu(uuid, lambda _: {"lost": True})


def add_fault(hardware: FakeHardware, uuid: str, fault: str) -> None:
    if fault in _LOGGED:
        gpu = hardware.gpu(uuid)
        if fault != "off-the-bus" and not MODELS[gpu.model].has_nvswitch:
            raise Problem(f"a machine with the model {gpu.model} has no NVSwitch")
        write_log(hardware, _LOGGED[fault].format(address=gpu.address))
        hardware.change_gpu(uuid, lambda gpu: {"lost": gpu.lost or fault == "off-the-bus"})
        return
    hardware.change_gpu(uuid, lambda gpu: {"faults": [*gpu.faults, fault]})
    show_kernel_state(hardware)


def hang(hardware: FakeHardware) -> None:
    hardware.change(lambda state: dataclasses.replace(state, hangs=True))


def partition(hardware: FakeHardware, uuid: str, profile_names: Sequence[str]) -> None:
    """As an admin would with nvidia-smi. With no profile, the GPU leaves MIG mode."""

    def partitioned(gpu: FakeGpu) -> dict[str, Any]:
        profiles = {profile.name: profile.shape for profile in MODELS[gpu.model].mig_profiles}
        for name in (name for name in profile_names if name not in profiles):
            raise Problem(f"{name!r} is not a MIG profile of this GPU, which has {', '.join(profiles) or 'none'}")
        shapes = sorted(map(profiles.__getitem__, profile_names), key=lambda shape: (-shape.size, shape.id))
        if (full := _with_instances(dataclasses.replace(gpu, instances=()), shapes)) is None:
            raise Problem(f"there is no room for {' '.join(profile_names)} together")
        return {"mig_mode": bool(profile_names), "instances": full.instances, "mig_changed_at": time.time()}

    hardware.change_gpu(uuid, partitioned)


def _with_instances(gpu: FakeGpu, shapes: Sequence[Shape]) -> FakeGpu | None:
    """Tries every placement, since the first that is free for one instance can leave no room for another."""
    if not shapes:
        return gpu
    shape, *rest = shapes
    # The largest profile has all of the GPU's compute slices.
    most = max(profile.shape.compute_slices for profile in MODELS[gpu.model].mig_profiles)
    taken = sum(gpu.profile_of(instance).shape.compute_slices for instance in gpu.instances)
    if taken + sum(wanted.compute_slices for wanted in shapes) > most:
        return None
    for instance in filter(None, (place(gpu, shape, start) for start in shape.starts)):
        whole = dataclasses.replace(instance, computes=[shape.compute_slices])
        if full := _with_instances(dataclasses.replace(gpu, instances=(*gpu.instances, whole)), rest):
            return full
    return None


def repair(hardware: FakeHardware, uuids: Collection[str]) -> list[str]:
    """End the hang and these GPUs' faults. Return those that had an XID, but that an open handle kept from a reset."""
    blocked = [gpu.uuid for gpu in hardware.read().gpus if gpu.uuid in uuids and gpu.xids and _in_use(hardware, gpu)]

    def mended(gpu: FakeGpu) -> FakeGpu:
        if gpu.uuid not in uuids:
            return gpu
        return (
            powered_on(gpu) if gpu.xids and gpu.uuid not in blocked else dataclasses.replace(gpu, lost=False, faults=())
        )

    hardware.change(lambda state: dataclasses.replace(state, hangs=False, gpus=tuple(map(mended, state.gpus))))
    show_kernel_state(hardware)
    return blocked


def _in_use(hardware: FakeHardware, gpu: FakeGpu) -> bool:
    descriptor = hardware.open_device(gpu)
    try:
        return not wait_until(lambda: try_lock(descriptor), _RESET_SECONDS)
    finally:
        os.close(descriptor)
