"""Lays out a driver root for a fake machine, as NVIDIA's installer does for a real one."""

import dataclasses
import shlex
from contextlib import suppress

from draplugin.gpu.fake.hardware import FakeHardware, FakeState, new_machine, powered_on
from draplugin.gpu.fake.kernel import boot, put_file, put_link, show_kernel_state
from draplugin.gpu.fake.models import MODELS
from draplugin.paths import unwritable
from draplugin.storage.flock import dir_lock
from draplugin.storage.safe_dir import SafeDir

FAKE_LIBRARY = "This GPU is fake, and cannot compute.\n"
_NVIDIA_SMI = """\
#!/bin/sh
# A stand-in from draplugin. It lists the fake GPUs whose device nodes this container was given.
if [ "$1" = compute-policy ]; then
  echo "$5" > "${{0%/root/usr/bin/nvidia-smi}}/timeslice.$3"
  exit
fi
[ "$1" = -L ] || [ "$1" = --list-gpus ] || echo {banner}
count=0
gpu() {{
  [ -e "/dev/nvidia$1" ] || return 0
  echo "GPU $count: $2 (UUID: $3) [fake]"
  count=$((count + 1))
  for instance in 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14; do
    if [ -e "/dev/nvidia-caps/nvidia-cap$((3 + $1 * 135 + instance * 9))" ]; then
      echo "  MIG Device: GPU instance $instance [fake]"
    fi
  done
}}
{gpus}
[ "$count" -gt 0 ] || {{ echo "No devices were found"; exit 6; }}
"""
_MPS_CONTROL = """\
#!/bin/sh
# A stand-in from draplugin. It remembers its settings, and starts no MPS server.
cd "${CUDA_MPS_PIPE_DIRECTORY:-/tmp/nvidia-mps}" || exit
if [ "$1" = -f ]; then
  mkfifo control
  read -r _ < control
  exit
fi
[ -p control ] || { echo "Cannot find MPS control daemon process"; exit 1; }
while read -r command first second; do
  case $command in
    set_default_active_thread_percentage) echo "$first.0" | tee threads ;;
    get_default_active_thread_percentage) cat threads 2> /dev/null || echo 100.0 ;;
    set_default_device_pinned_mem_limit) echo "$second" > "memory.$first" ;;
    get_default_device_pinned_mem_limit) cat "memory.$first" 2> /dev/null || true ;;
    quit) echo > control ;;
    *) echo "Unknown command \\"$command\\"" ;;
  esac
done
"""


def plug_in(hardware: FakeHardware, node_name: str, count: int, model: str, boot_id: str) -> None:
    """Keep the machine that is there, faults and all, if it has these GPUs. A reboot ends its faults."""
    state = new_machine(node_name, count, model)
    with suppress(OSError, ValueError, TypeError, LookupError):
        present = hardware.read()
        if {gpu.uuid for gpu in present.gpus} == {gpu.uuid for gpu in state.gpus}:
            state = present
    try:
        if state.boot_id != boot_id:
            for setting in (*hardware.directory.glob("timeslice.*"), *hardware.directory.glob("computemode.*")):
                setting.unlink()
            boot(hardware)
            state = dataclasses.replace(state, boot_id=boot_id, hangs=False, gpus=tuple(map(powered_on, state.gpus)))
        install(hardware, state)
    except OSError as error:
        raise unwritable(hardware.directory, error, "--kubelet-dir") from error


def install(hardware: FakeHardware, state: FakeState) -> None:
    root, version = hardware.root, state.driver_version
    root.mkdir(parents=True, exist_ok=True)
    with dir_lock(SafeDir(hardware.directory)):
        hardware.write(state)
        put_file(root / "usr/bin/nvidia-smi", _nvidia_smi(state), 0o755)
        for program in (root / f"usr/bin/nvidia-cuda-mps-{name}" for name in ("control", "server")):
            if not program.exists():  # NVIDIA's own may have been put there, since it runs with no GPU.
                put_file(program, _MPS_CONTROL, 0o755)
        for library in ("libcuda.so", "libnvidia-ml.so"):
            put_file(root / f"usr/lib64/{library}.{version}", FAKE_LIBRARY)
            put_link(root / f"usr/lib64/{library}.1", f"{library}.{version}")
    show_kernel_state(hardware)


def _nvidia_smi(state: FakeState) -> str:
    banner = f"NVIDIA-SMI {state.driver_version} (draplugin's stand-in: these GPUs are fake)"
    gpus = [shlex.join(["gpu", str(gpu.minor), MODELS[gpu.model].product, gpu.uuid]) for gpu in state.gpus]
    return _NVIDIA_SMI.format(banner=shlex.quote(banner), gpus="\n".join(gpus))
