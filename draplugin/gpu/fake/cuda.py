"""What becomes of CUDA, and of the selftest's kernel, on a fake GPU. Nothing is computed."""

from draplugin.errors import Problem
from draplugin.gpu.cuda import SYSTEM_NOT_READY
from draplugin.gpu.fake.hardware import FakeHardware


def start_cuda_on_fake(hardware: FakeHardware, uuids: list[str]) -> int:
    has_no_fabric = any("fabric-down" in gpu.faults for gpu in hardware.read().gpus if gpu.uuid in uuids)
    return SYSTEM_NOT_READY if has_no_fabric else 0


def compute_on_fake(hardware: FakeHardware, gpu_uuid: str, visible: str) -> int:
    """`visible` is the UUID of the GPU or of one of its MIG instances, as in CUDA_VISIBLE_DEVICES."""
    gpu = next(each for each in hardware.read().gpus if each.uuid == gpu_uuid)
    if gpu.lost or gpu.mig_mode != visible.startswith("MIG-"):
        raise Problem("cuInit failed with CUDA_ERROR_NO_DEVICE (100)")
    if "fabric-down" in gpu.faults and not gpu.mig_mode:
        raise Problem("cuInit failed with CUDA_ERROR_SYSTEM_NOT_READY (802)")
    if "wrong-results" in gpu.faults:
        raise Problem("the kernel ran, and its results are wrong")
    return 1
