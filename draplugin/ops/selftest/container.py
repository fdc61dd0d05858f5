"""The check that a selftest's pod makes of what its container was given."""

import subprocess
from pathlib import Path

from draplugin.errors import Problem
from draplugin.gpu.cuda import LIBCUDA, compute_on_each_gpu, exercise_gpu
from draplugin.gpu.exercises import WrongResult
from draplugin.gpu.fake.install import FAKE_LIBRARY
from draplugin.gpu.host_files.libraries import NVML, TRIPLET

_LIBRARY_DIR = Path("/usr/lib", TRIPLET)
_NVIDIA_SMI_SECONDS = 60


def check_container(uuid: str | None, *, is_thorough: bool = False) -> str:
    """What was shown to work. With a UUID, the container must have that GPU and no other."""
    _check_device_nodes()
    libcuda = _LIBRARY_DIR / LIBCUDA
    if libcuda.is_file() and libcuda.stat().st_size == len(FAKE_LIBRARY) and libcuda.read_text() == FAKE_LIBRARY:
        if not (_LIBRARY_DIR / NVML).is_file():
            raise Problem(f"{_LIBRARY_DIR / NVML} is missing")
        _check_is_only(uuid, [line.rpartition("UUID: ")[2].partition(")")[0] for line in _listed_gpus()])
        return "the GPU is fake: its devices and files are there, and nothing was computed"
    computed = compute_on_each_gpu()
    _check_is_only(uuid, [each.uuid for each in computed])
    _listed_gpus()  # Many programs use NVML beside CUDA.
    details = [f"a kernel computed {each.values} correct values on {each.product}" for each in computed]
    return "; ".join([*details, *map(_exercised, range(len(computed)) if is_thorough else ())])


def _exercised(ordinal: int) -> str:
    try:
        return f"its memory and a matrix product are right, and it copies {exercise_gpu(ordinal) / 1e9:.0f} GB/s"
    except WrongResult:
        raise
    except Problem as problem:
        return f"the thorough test could not run: {problem}"


def _check_device_nodes() -> None:
    if not any(Path("/dev").glob("nvidia[0-9]*")):
        raise Problem("the container has no GPU: turn on CDI in the node's runtime (containerd 1.7: enable_cdi = true)")
    for node in (Path("/dev/nvidiactl"), Path("/dev/nvidia-uvm")):
        if not node.is_char_device():
            raise Problem(f"the container has no {node}")


def _check_is_only(uuid: str | None, seen: list[str]) -> None:
    if not seen or (uuid and seen != [uuid]):
        raise Problem(f"the container should see {uuid or 'a GPU'}, and sees {', '.join(seen) or 'none'}")


def _listed_gpus() -> list[str]:
    try:
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Problem(f"cannot run nvidia-smi ({error})") from error
    if done.returncode:
        raise Problem(f"nvidia-smi ended with status {done.returncode}: {(done.stdout + done.stderr).strip()}")
    return [line for line in done.stdout.splitlines() if line.startswith("GPU ")]
