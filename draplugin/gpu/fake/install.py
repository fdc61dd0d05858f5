"""Lays out a driver root for a fake machine, as NVIDIA's installer does for a real one."""

import dataclasses
import os
import shlex
from contextlib import suppress
from pathlib import Path

from draplugin.claims.folder import Folder
from draplugin.gpu.fake.hardware import FakeHardware, FakeState, new_machine, powered_on
from draplugin.gpu.fake.models import MODELS
from draplugin.kubelet.locks import taking_turns
from draplugin.paths import unwritable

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


def plug_in(hardware: FakeHardware, node_name: str, count: int, model: str, boot_id: str) -> None:
    """Keep the machine that is there, faults and all, if it has these GPUs. A reboot ends its faults."""
    state = new_machine(node_name, count, model)
    with suppress(OSError, ValueError, TypeError, LookupError):
        present = hardware.read()
        if {gpu.uuid for gpu in present.gpus} == {gpu.uuid for gpu in state.gpus}:
            state = present
    if state.boot_id != boot_id:
        for setting in hardware.directory.glob("timeslice.*"):
            setting.unlink()
        state = dataclasses.replace(state, boot_id=boot_id, hangs=False, gpus=tuple(map(powered_on, state.gpus)))
    try:
        install(hardware, state)
    except OSError as error:
        raise unwritable(hardware.directory, error, "--kubelet-dir") from error


def install(hardware: FakeHardware, state: FakeState) -> None:
    root, version = hardware.root, state.driver_version
    root.mkdir(parents=True, exist_ok=True)
    with taking_turns(Folder(hardware.directory)):
        hardware.write(state)
        # Device nodes cannot be made without root; a link to one serves as well.
        for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{gpu.minor}" for gpu in state.gpus)):
            _link(root / "dev" / name, os.devnull)
        for index, gpu in enumerate(state.gpus):
            # Two GPUs to a PCIe root, and two NUMA nodes.
            device = f"devices/pci0000:{state.gpus[index & ~1].bus - 1:02x}/0000:{gpu.bus:02x}:00.0"
            _file(root / "sys" / device / "numa_node", f"{2 * index // len(state.gpus)}\n")
            _link(root / "sys/bus/pci/devices" / Path(device).name, f"../../../{device}")
        # This major is set aside for experiments, so no real device has it.
        _file(root / "proc/devices", "Character devices:\n 60 nvidia-caps\n")
        _file(root / "proc/driver/nvidia-caps/mig-minors", _mig_minors(state))
        _file(root / "usr/bin/nvidia-smi", _nvidia_smi(state), 0o755)
        for library in ("libcuda.so", "libnvidia-ml.so"):
            _file(root / f"usr/lib64/{library}.{version}", "This GPU is fake, and cannot compute.\n")
            _link(root / f"usr/lib64/{library}.1", f"{library}.{version}")


def _mig_minors(state: FakeState) -> str:
    names = ["config", "monitor"]
    for minor in range(max(gpu.minor for gpu in state.gpus) + 1):
        for instance in (f"gpu{minor}/gi{number}" for number in range(15)):
            names += [f"{instance}/access", *(f"{instance}/ci{number}/access" for number in range(8))]
    return "".join(f"{name} {number}\n" for number, name in enumerate(names, 1))


def _nvidia_smi(state: FakeState) -> str:
    banner = f"NVIDIA-SMI {state.driver_version} (draplugin's stand-in: these GPUs are fake)"
    gpus = [shlex.join(["gpu", str(gpu.minor), MODELS[gpu.model].product, gpu.uuid]) for gpu in state.gpus]
    return _NVIDIA_SMI.format(banner=shlex.quote(banner), gpus="\n".join(gpus))


def _file(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_bytes() != text.encode():
        Folder(path.parent).write(path.name, text.encode(), durable=False, mode=mode)


def _link(path: Path, target: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if Folder(path.parent).target(path.name) != target:
        path.unlink(missing_ok=True)
        path.symlink_to(target)
