"""The commands of nvidia-smi that a reset needs, on fake hardware and with the real rules and exit codes.

python -m draplugin.gpu.fake.nvidia_smi DIRECTORY -i UUID --gpu-reset
python -m draplugin.gpu.fake.nvidia_smi DIRECTORY -i UUID -pm 0
python -m draplugin.gpu.fake.nvidia_smi DIRECTORY -i UUID -pl WATTS
"""

import dataclasses
import sys
import time
from pathlib import Path

from draplugin.gpu.fake.faults import OUTLAST_A_RESET
from draplugin.gpu.fake.hardware import FakeGpu, FakeHardware, powered_on
from draplugin.gpu.fake.models import MODELS
from draplugin.gpu.model import FABRIC_MANAGER_SOCKET
from draplugin.storage.flock import try_lock

_NOT_SUPPORTED, _NOT_FOUND, _OTHER_ERROR = 3, 6, 255


def _set_persistence(hardware: FakeHardware, gpu: FakeGpu, *, is_on: bool) -> tuple[int, str]:
    off = () if is_on else ("persistence-off",)
    hardware.change_gpu(gpu.uuid, lambda now: {"faults": sorted({*now.faults} - {"persistence-off"} | {*off})})
    return 0, "All done."


def _reset(hardware: FakeHardware, gpu: FakeGpu) -> tuple[int, str]:
    refusal = f"The following GPUs could not be reset:\n  GPU {gpu.address}: "
    if "reset-unsupported" in gpu.faults:
        return _NOT_SUPPORTED, f"{refusal}Not Supported"
    if "vgpu" in gpu.faults:
        return _OTHER_ERROR, f"No reset: GPU {gpu.address} is in vGPU mode."
    if "primary" in gpu.faults:
        return _OTHER_ERROR, f"No reset: GPU {gpu.address} is the primary GPU."
    if "nvlink-peers" in gpu.faults:
        return _OTHER_ERROR, f"{refusal}its NVLink peers must be reset in the same command"
    has_fabric_manager = "fabric-down" not in gpu.faults and hardware.can_reach(FABRIC_MANAGER_SOCKET)
    if MODELS[gpu.model].architecture == "AMPERE" and not has_fabric_manager:
        return _OTHER_ERROR, "No reset: the fabric state could not be determined: Unknown Error"
    # The lock is kept until this process exits, so that nobody opens the GPU in the middle of its reset.
    if "persistence-off" not in gpu.faults or "nvidia-drm" in gpu.faults or not try_lock(hardware.open_device(gpu)):
        return _OTHER_ERROR, f"{refusal}In use by another client"
    while "reset-hangs" in hardware.gpu(gpu.uuid).faults:
        time.sleep(0.1)
    if "reset-fails" in gpu.faults:
        return _OTHER_ERROR, f"{refusal}Unknown Error"

    def after(now: FakeGpu) -> dict[str, object]:
        faults = [fault for fault in now.faults if fault in OUTLAST_A_RESET]
        return vars(dataclasses.replace(powered_on(now), faults=faults))

    hardware.change_gpu(gpu.uuid, after)
    hardware.set_power_limit(gpu.uuid, 0)
    return 0, f"GPU {gpu.address} was successfully reset."


def main(directory: str, _flag: str, uuid: str, *action: str) -> int:
    hardware = FakeHardware(Path(directory))
    if (gpu := hardware.gpu(uuid)).lost or not gpu.is_listed:
        status, output = _NOT_FOUND, "No devices were found"
    elif action == ("--gpu-reset",):
        status, output = _reset(hardware, gpu)
    elif action[0] == "-pl":
        hardware.set_power_limit(uuid, round(float(action[1]) * 1000))
        status, output = 0, "All done."
    else:
        status, output = _set_persistence(hardware, gpu, is_on=action == ("-pm", "1"))
    print(output)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
