"""The child process that loads NVML, answers on its standard output, and exits.

    python -m draplugin.gpu.worker real|fake PATH

Exiting is the only way to let go of NVML: its handles block GPU resets, and it cannot be loaded anew.
"""

import ctypes
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

import pynvml

from draplugin.errors import Problem
from draplugin.gpu.discovery import discover
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.nvml import FakeNvml


def _load(kind: str, path: str) -> Any:
    if kind == "fake":
        return FakeNvml(FakeHardware(Path(path)))
    try:
        # pynvml asks the loader for the bare name, and is given the copy that is already loaded.
        ctypes.CDLL(path, os.RTLD_LAZY | os.RTLD_GLOBAL)
    except OSError as error:
        raise Problem(f"cannot load NVML ({error}): check the NVIDIA driver's installation") from error
    return pynvml


def main(kind: str, path: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the library prints must not end up in the answer.
    with answers:
        try:
            json.dump(dataclasses.asdict(discover(_load(kind, path))), answers)
        except Problem as problem:
            json.dump({"problem": str(problem)}, answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
