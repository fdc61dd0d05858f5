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
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pynvml

from draplugin.errors import Problem
from draplugin.gpu.cuda import KernelCrashed, compute_on_each_gpu, exercise_gpu, start_cuda
from draplugin.gpu.exercises import WrongResult
from draplugin.gpu.fake.cuda import compute_on_fake, exercise_fake, start_cuda_on_fake
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.worker import forking, mig
from draplugin.gpu.worker.calls import initialised_for, only_minors, open_gpu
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


def _mask(nvml: Any, task: dict[str, Any]) -> AbstractContextManager[object]:
    """Hides the GPUs that the task is not about."""
    if (minors := task.get("minors")) is None:
        return nullcontext()
    return FakeNvml.only_minors(nvml, minors) if task["fake"] else only_minors(minors)


def _list(nvml: Any, task: dict[str, Any]) -> Message:
    with _mask(nvml, task):
        return dataclasses.asdict(discover(nvml))


def _mig(nvml: Any, task: dict[str, Any]) -> Message:
    """Make the change, if one is asked for, and tell how the GPU is after it."""
    ((uuid, bus_id),) = task["gpus"].items()

    def look(gpu: object) -> Message:
        return {"mig": dataclasses.asdict(mig.state(nvml, gpu)), "minor": nvml.nvmlDeviceGetMinorNumber(gpu)}

    with initialised_for(nvml, task["gpus"], _mask(nvml, task)):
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
    with initialised_for(nvml, task["gpus"], _mask(nvml, task)):
        return look(open_gpu(nvml, uuid, bus_id))


def _compute_mode(nvml: Any, task: dict[str, Any]) -> Message:
    ((uuid, bus_id),) = task["gpus"].items()
    with initialised_for(nvml, task["gpus"], _mask(nvml, task)):
        gpu = open_gpu(nvml, uuid, bus_id)
        if task["new"] is not None:
            nvml.nvmlDeviceSetComputeMode(gpu, task["new"])
        return {"compute_mode": nvml.nvmlDeviceGetComputeMode(gpu)}


def _test(task: dict[str, Any]) -> Iterator[Message]:
    """Run a small kernel on one GPU or MIG instance, and then the thorough test. It tells the fields of an Outcome."""
    if task["fake"]:
        hardware = FakeHardware(Path(task["fake"]))
        compute_on_fake(hardware, task["on_gpu"], task["visible"])
        yield {"has_computed": True}
        yield {"speed": exercise_fake(hardware, task["on_gpu"])}
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = task["visible"]
    # libcuda asks the loader for its compiler by name, and is given the copy that is already loaded.
    for library in task["cuda_libraries"]:
        with suppress(OSError):  # Any that is needed is named by the failure that follows.
            ctypes.CDLL(library, os.RTLD_LAZY | os.RTLD_GLOBAL)
    if not compute_on_each_gpu():
        raise Problem(f"CUDA does not find {task['visible']}")
    yield {"has_computed": True}
    yield {"speed": exercise_gpu()}


def _watch(nvml: Any, task: dict[str, Any], backlog: Backlog | None) -> Iterator[Message]:
    def start(uuids: list[str]) -> int | None:
        if task["fake"]:
            return start_cuda_on_fake(FakeHardware(Path(task["fake"])), uuids)
        return start_cuda(task["libcuda"], uuids)

    mask = _mask(nvml, task)
    options = {"with_usage": task["usage"], "switched": task["switched"], "start_cuda": start}
    return watch(nvml, task["gpus"], task["seconds"], mask, backlog, stall_seconds=task["stall_seconds"], **options)


def _answers(task: dict[str, Any], backlog: Backlog | None = None) -> Iterator[Message]:
    try:
        match task["job"]:
            case "list":
                yield _list(_load(task), task)
            case "watch":
                yield from _watch(_load(task), task, backlog)
            case "mig":
                yield _mig(_load(task), task)
            case "compute mode":
                yield _compute_mode(_load(task), task)
            case "test":
                yield from _test(task)
    except WrongResult as wrong:
        yield {"wrong": str(wrong)}
    except KernelCrashed as crash:
        yield {"trouble": str(crash), "has_crashed": True}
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
