"""The child process that loads NVML. It is given one task, as JSON, and answers in lines of JSON.

Exiting is the only way to let go of NVML: its handles block GPU resets, and it cannot be loaded anew.
"""

import ctypes
import dataclasses
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pynvml

from draplugin.errors import Problem
from draplugin.gpu.cuda import KernelCrashed, compute_on_each_gpu, exercise_gpu, start_cuda
from draplugin.gpu.exercises import WrongResult
from draplugin.gpu.fake.cuda import compute_on_fake, exercise_fake, start_cuda_on_fake
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.worker import forking, mig
from draplugin.gpu.worker.calls import initialised_for, open_gpu
from draplugin.gpu.worker.device_mask import only_minors
from draplugin.gpu.worker.discovery import discover
from draplugin.gpu.worker.fake_nvml.nvml import FakeNvml
from draplugin.gpu.worker.usage import MemoryReader
from draplugin.gpu.worker.watch import Backlog, Message, watch

_CHANGES: dict[str, Callable[..., None]] = {
    "mode": mig.set_mode,
    "create": mig.create,
    "destroy": mig.destroy,
}


def _load(task: dict[str, Any]) -> Any:
    if task["fake"]:
        return FakeNvml(FakeHardware(Path(task["fake"])))
    try:
        # pynvml asks the loader for the bare name, and is given the copy that is already loaded.
        ctypes.CDLL(task["library"], os.RTLD_LAZY | os.RTLD_GLOBAL)
    except OSError as error:
        raise Problem(f"cannot load NVML ({error}): check the NVIDIA driver's installation") from error
    return pynvml


def _change(nvml: Any, task: dict[str, Any], mask: Callable[[], AbstractContextManager[object]]) -> Message:
    """Make the change, if one is asked for, and tell how the GPU is after it."""
    ((uuid, bus_id),) = task["gpus"].items()

    def look(gpu: object) -> Message:
        return {"mig": dataclasses.asdict(mig.state(nvml, gpu)), "minor": nvml.nvmlDeviceGetMinorNumber(gpu)}

    with initialised_for(nvml, task["gpus"], mask()):
        try:
            gpu = open_gpu(nvml, uuid, bus_id)
            if change := task["change"]:
                _CHANGES[change](nvml, gpu, *task["arguments"])
            if change != "mode":
                return look(gpu)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_IN_USE:
                return {"problem": "another process is using it: see nvidia-smi on the node", "busy": True}
            return {"problem": f"NVML answered '{error}'"}
    # A change of mode voids the handle, and may give the GPU another minor.
    with initialised_for(nvml, task["gpus"], mask()):
        return look(open_gpu(nvml, uuid, bus_id))


def _compute_mode(nvml: Any, task: dict[str, Any], mask: AbstractContextManager[object]) -> Message:
    ((uuid, bus_id),) = task["gpus"].items()
    with initialised_for(nvml, task["gpus"], mask):
        gpu = open_gpu(nvml, uuid, bus_id)
        if task["compute_mode"] is not None:
            nvml.nvmlDeviceSetComputeMode(gpu, task["compute_mode"])
        return {"compute_mode": nvml.nvmlDeviceGetComputeMode(gpu)}


def _test(task: dict[str, Any]) -> Iterator[Message]:
    """Run a small kernel on one GPU or MIG instance, and then the thorough test."""
    if task["fake"]:
        hardware = FakeHardware(Path(task["fake"]))
        yield {"values": compute_on_fake(hardware, task["on_gpu"], task["compute"])}
        yield {"speed": exercise_fake(hardware, task["on_gpu"])}
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = task["compute"]
    # libcuda asks the loader for its compiler by name, and is given the copy that is already loaded.
    for library in task["cuda_libraries"]:
        with suppress(OSError):  # Any that is needed is named by the failure that follows.
            ctypes.CDLL(library, os.RTLD_LAZY | os.RTLD_GLOBAL)
    if not (values := sum(each.values for each in compute_on_each_gpu())):
        raise Problem(f"CUDA does not find {task['compute']}")
    yield {"values": values}
    yield {"speed": exercise_gpu()}


def _watch(
    nvml: Any, task: dict[str, Any], mask: AbstractContextManager[object], backlog: Backlog | None
) -> Iterator[Message]:
    def start(uuids: list[str]) -> int | None:
        if task["fake"]:
            return start_cuda_on_fake(FakeHardware(Path(task["fake"])), uuids)
        return start_cuda(task["libcuda"], uuids)

    options = {"with_usage": task["usage"], "switched": task["switched"], "start_cuda": start}
    return watch(nvml, task["gpus"], task["seconds"], mask, backlog, stall_seconds=task["stall_seconds"], **options)


def _answers(task: dict[str, Any], backlog: Backlog | None = None) -> Iterator[Message]:
    try:
        if "compute" in task:
            yield from _test(task)
            return
        nvml = _load(task)
        if "minors" not in task:
            yield dataclasses.asdict(discover(nvml))
            return
        mask = (
            partial(FakeNvml.only_minors, nvml, task["minors"])
            if task["fake"]
            else partial(only_minors, task["minors"])
        )
        if "gpus" not in task:
            with mask():
                yield dataclasses.asdict(discover(nvml))
        elif "change" in task:
            yield _change(nvml, task, mask)
        elif "compute_mode" in task:
            yield _compute_mode(nvml, task, mask())
        else:
            yield from _watch(nvml, task, mask(), backlog)
    except WrongResult as wrong:
        yield {"wrong": str(wrong)}
    except KernelCrashed as crash:
        yield {"trouble": str(crash), "crashed": True}
    except (Problem, OSError) as problem:
        yield {"problem": str(problem)}


def _follow_the_driver(backlog: Backlog, send: Callable[[Message], None]) -> None:
    """Each byte from the driver asks for a flush, or for the memory in use. When its end closes, we exit."""
    memory = MemoryReader(send)
    while request := os.read(0, 1):
        if request != b"m":
            # In another thread, since NVML may hang.
            threading.Thread(target=backlog.flush, args=[send], daemon=True).start()
        elif backlog.gpus:
            memory.read(*backlog.gpus.opened())
    os._exit(0)


def main(task: str) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # An answer can be on its way when the driver dies.
    output = os.dup(1)
    os.dup2(2, 1)  # Whatever the library prints must not end up among the answers.
    backlog, sending = Backlog(), threading.Lock()
    with os.fdopen(output, "w") as answers:

        def send(answer: Message) -> None:
            with sending:
                print(json.dumps(answer), file=answers, flush=True)

        threading.Thread(target=_follow_the_driver, args=[backlog, send], daemon=True).start()
        for answer in _answers(json.loads(task), backlog):
            send(answer)


if __name__ == "__main__":
    if sys.argv[1] == "--fork-server":
        forking.serve(main)
    else:
        main(sys.argv[1])
