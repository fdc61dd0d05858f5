"""Runs `doctor`, `status` and `why`. Each has a process of its own, so one that crashes or hangs costs only itself."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from draplugin.ops.bundle.model import File, Gap, Part
from draplugin.ops.bundle.scrub import Scrubber

# All is well, trouble was found, and the cause is not known.
_HAS_ANSWERED = (0, 3, 4)


@dataclass(frozen=True)
class Command:
    file_name: str
    words: Sequence[str]

    def __str__(self) -> str:
        return shlex.join(["draplugin", *self.words])


def run_command(command: Command, cluster_flags: Sequence[str], seconds: float, scrub: Scrubber) -> list[Part]:
    # In one of our pods, these variables would turn the commands to that pod's node and driver name.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DRAPLUGIN_")}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "draplugin", *command.words, *cluster_flags],
            env=environment | {"COLUMNS": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return [Gap(f"the output of '{command}'", f"it did not end in {seconds:.0f} s (see --timeout)")]
    has_answered = done.returncode in _HAS_ANSWERED
    # With an answer, the errors have only progress, and whatever a kubeconfig's credential plugin has printed.
    errors = "" if has_answered else done.stderr
    file = File((command.file_name,), scrub(f"$ {command}\n{done.stdout}{errors}\nExit code: {done.returncode}\n"))
    why = errors.strip().rpartition("\n")[2].removeprefix("draplugin: ") or f"it ended with {done.returncode}"
    return [file] if has_answered else [file, Gap(f"the output of '{command}'", why)]
