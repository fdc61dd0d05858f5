"""The driver's side of the NVML worker. An NVML call cannot be cancelled, but a process can be left behind."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from draplugin.errors import Problem
from draplugin.gpu.inventory import Inventory

# Without persistence mode, NVML needs a few seconds for each GPU.
DEADLINE_SECONDS = 60


class Nvml:
    """One caller at a time."""

    def __init__(self, fake_hardware: Path | None, deadline: float = DEADLINE_SECONDS) -> None:
        self._fake_hardware = fake_hardware
        self._deadline = deadline
        self._worker: subprocess.Popen[bytes] | None = None

    def inventory(self, library: Path) -> Inventory:
        if self._worker and self._worker.poll() is None:
            raise Problem(f"NVML worker {self._worker.pid} is stuck in the kernel: reboot the node")
        source = ["fake", str(self._fake_hardware)] if self._fake_hardware else ["real", str(library)]
        command = [sys.executable, "-P", "-m", "draplugin.gpu.worker", *source]
        self._worker = worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        try:
            output, _ = worker.communicate(timeout=self._deadline)
        except subprocess.TimeoutExpired:
            worker.kill()
            with suppress(subprocess.TimeoutExpired):
                worker.communicate(timeout=2)
            raise Problem(
                f"NVML did not answer in {self._deadline:g} s: see whether nvidia-smi works on the node"
            ) from None
        if worker.returncode:
            raise Problem(f"the NVML worker died with status {worker.returncode}: see the lines above in the log")
        answer = json.loads(output)
        if "problem" in answer:
            raise Problem(answer["problem"])
        return Inventory.from_json(answer)

    def close(self) -> None:
        if self._worker:
            self._worker.kill()
