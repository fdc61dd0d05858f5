"""Starts NVML workers and reads their answers. A hung call cannot be cancelled, but a process can be abandoned."""

import json
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from draplugin.errors import Busy, Problem
from draplugin.gpu.fork_server import WORKER_COMMAND, ForkedWorker, ForkServer
from draplugin.gpu.model import ComputeMode, Event, Failure, Gpu, InstanceMemory, Inventory, MigState, Reading, Usage

# Without persistence mode, NVML needs a few seconds for each GPU.
DEADLINE_SECONDS = 60
_CHECK_SECONDS = 10

Wanted = Callable[[], bool]
Evidence = dict[str, Reading] | dict[str, Event]


class WorkerUnresponsive(Problem):
    """The worker hangs or has died, which says nothing of what GPUs there are."""


class ProgramFailed(Problem):
    """A program, such as nvidia-smi, has failed and changed nothing."""

    def __init__(self, message: str, output: str = "", status: int | None = None) -> None:
        super().__init__(message)
        # None if it could not be started.
        self.status = status
        self.output = output


@dataclass(frozen=True)
class Memory:
    """What is in use on a GPU, as read between two polls. The fields are as in `Usage`."""

    read_at: float = 0
    memory_used_bytes: int | None = None
    instances: tuple[InstanceMemory, ...] = ()
    # The PID, the bytes and the MIG instance of each process that NVML lists.
    processes: tuple[tuple[int, int, int], ...] = ()


@dataclass(frozen=True)
class Outcome:
    """Of a GPU's test."""

    # Whether the small kernel, which comes first, gave the right results.
    has_computed: bool = False
    # The bytes that it copies in a second. Set only if the whole test has passed.
    speed: float = 0
    # What the GPU got wrong, or else why the test could not run to its end.
    wrong: str = ""
    trouble: str = ""
    # Whether that trouble is a kernel that crashed.
    has_crashed: bool = False


class NvmlClient:
    """One caller, and so at most one worker, at a time. A worker is ended as soon as it is no longer `wanted`."""

    def __init__(
        self, fake_hardware: Path | None, deadline: float = DEADLINE_SECONDS, fork_server: ForkServer | None = None
    ) -> None:
        self._fork_server = fork_server
        self._fake_hardware = fake_hardware
        self._deadline = deadline
        self._worker: subprocess.Popen[bytes] | ForkedWorker | None = None
        self._excused: object = None
        self._minors: Collection[int] = ()
        self._flushed = threading.Event()
        self._wakeup: socket.socket | None = None
        # By UUID, the answers to `ask_for_memory`.
        self.memory: dict[str, Memory] = {}

    def reconsider(self) -> None:
        """Make the thread that reads the worker's answers check at once whether it is still `wanted`."""
        with suppress(OSError):
            if wakeup := self._wakeup:
                wakeup.send(b"?")

    def flush(self, seconds: float) -> None:
        """Wait, for so long at most, until `watch` has handed on every event that its worker has had by now."""
        self._flushed.clear()
        if self._tell_worker(b"?"):
            self._flushed.wait(seconds)

    def ask_for_memory(self) -> None:
        """Of the GPUs that `watch` is listening to. It does not wait."""
        self._tell_worker(b"m")

    def _tell_worker(self, request: bytes) -> bool:
        with suppress(OSError, ValueError):  # It has just ended.
            if self._worker and self._worker.stdin:
                self._worker.stdin.write(request)
                return True
        return False

    def is_running(self) -> bool:
        return self._worker is not None and self._worker.poll() is None

    def has_open(self, device_node: str) -> bool:
        """Whether the worker has this file of /dev open, as far as this system tells."""
        return self._worker is not None and process_has_open(Path(f"/proc/{self._worker.pid}"), device_node)

    def may_have_open(self, gpu: Gpu) -> bool:
        """A worker that is starting has yet to open its GPUs, and one that is exiting no longer shows them."""
        return self.is_running() and (gpu.minor in self._minors or self.has_open(f"nvidia{gpu.minor}"))

    def excuse(self) -> None:
        """The worker may be stuck on a GPU that the next one will not touch, so that one can start all the same."""
        self._excused = self._worker

    def inventory(
        self, library: Path, wanted: Wanted = lambda: True, minors: Collection[int] | None = None
    ) -> Inventory:
        """With `minors`, the other GPUs are hidden from NVML."""
        task = {"job": "list", "minors": None if minors is None else sorted(minors)}
        for answer in list(self._answers(task, library, 0, wanted)):
            return msgspec.convert(answer, Inventory)
        raise Problem("the search for GPUs was called off")

    def watch(
        self,
        library: Path,
        gpus: Sequence[Gpu],
        seconds: float,
        wanted: Wanted,
        *,
        with_usage: bool = True,
        libcuda: Path | None = None,
    ) -> Iterator[Evidence]:
        """Evidence by UUID: readings every so many seconds, and events. With 0, one set of readings.

        Without `libcuda`, the readings of GPUs from before Hopper say nothing of the fabric.
        """
        switched = [gpu.uuid for gpu in gpus if gpu.has_nvswitch and libcuda]
        task = _task("watch", gpus, seconds=seconds, usage=with_usage, switched=switched, libcuda=str(libcuda))
        task["stall_seconds"] = self._deadline / 2
        with closing(self._answers(task, library, seconds, wanted)) as answers:
            for answer in answers:
                if "flushed" in answer:
                    self._flushed.set()
                elif "memory" in answer:
                    self.memory[answer["uuid"]] = msgspec.convert(answer["memory"], Memory)
                elif "event" in answer:
                    yield {answer["uuid"]: Event(**answer["event"])}
                else:
                    readings = {uuid: _reading(fields) for uuid, fields in answer["readings"].items()}
                    yield readings
                    # The worker is still in a call for the usage, and would hang as it shuts NVML down.
                    is_complete = all(reading.usage or reading.failure for reading in readings.values())
                    if with_usage and not seconds and not is_complete:
                        return

    def read(self, library: Path, gpu: Gpu, libcuda: Path | None = None) -> Reading:
        for evidence in list(self.watch(library, [gpu], 0, lambda: True, with_usage=False, libcuda=libcuda)):
            if isinstance(reading := evidence[gpu.uuid], Reading):
                return reading
        return Reading(failure=Failure.NOT_LISTED)

    def mig(self, library: Path, gpu: Gpu, change: str = "", *arguments: object) -> tuple[MigState, int]:
        """Make one of the worker's changes, or none. The answer is the GPU's MIG set-up and its minor."""
        answer = self._answer(_task("mig", [gpu], change=change, arguments=arguments), library)
        return msgspec.convert(answer["mig"], MigState), answer["minor"]

    def compute_mode(self, library: Path, gpu: Gpu, new: ComputeMode | None = None) -> ComputeMode:
        """The GPU's compute mode, after setting it if a `new` one is given."""
        return ComputeMode(self._answer(_task("compute mode", [gpu], new=new), library)["compute_mode"])

    def set_time_slice(self, library: Path, nvidia_smi: Path, gpu: Gpu, level: int) -> None:
        """NVML has no public call for this, so here nvidia-smi is the worker."""
        command = [str(nvidia_smi), "compute-policy", "-i", gpu.uuid, "--set-timeslice", str(level)]
        self.run_program("nvidia-smi", command, os.environ | {"LD_PRELOAD": str(library)})

    def nvidia_smi(self, library: Path, nvidia_smi: Path, arguments: list[str], *, patience: float = 1) -> None:
        """It may take `patience` times as long as any other call."""
        if self._fake_hardware:
            command = [sys.executable, "-P", "-m", "draplugin.gpu.fake.nvidia_smi", str(self._fake_hardware)]
            environment = dict(os.environ)
        else:
            command, environment = [str(nvidia_smi)], os.environ | {"LD_PRELOAD": str(library)}
        self.run_program("nvidia-smi", [*command, *arguments], environment, patience * self._deadline)

    def test(self, cuda_libraries: Iterable[Path], uuid: str, visible: str, wanted: Wanted = lambda: True) -> Outcome:
        """`visible` is the UUID of this GPU or of one of its MIG instances."""
        task = {"job": "test", "visible": visible, "on_gpu": uuid, "cuda_libraries": list(map(str, cuda_libraries))}
        told: dict[str, Any] = {}
        try:
            for answer in self._answers(task, Path(), 0, wanted):
                told |= answer
        except (Problem, OSError) as problem:
            told["trouble"] = str(problem)
        return Outcome(**told)

    def run_program(
        self, name: str, command: list[str], environment: dict[str, str], seconds: float | None = None
    ) -> str:
        """The output of a program that calls into the kernel module, and so can hang as NVML does."""
        self.check_not_stuck()
        seconds = seconds or self._deadline
        try:
            self._worker = worker = subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise ProgramFailed(f"cannot run {command[0]} ({error.strerror})") from error
        try:
            output = worker.communicate(timeout=seconds)[0].decode(errors="replace").strip()
        except subprocess.TimeoutExpired:
            worker.kill()
            _status(worker)
            raise Problem(f"{name} did not answer in {seconds:g} s") from None
        if worker.returncode:
            raise ProgramFailed(
                f"{name} ended with status {worker.returncode}: {output[-300:]}", output, worker.returncode
            )
        return output

    def check_not_stuck(self) -> None:
        if self._worker and self._worker is not self._excused and self.is_running():
            raise WorkerUnresponsive(f"NVML worker {self._worker.pid} is stuck in the kernel: reboot the node")

    def _answer(self, task: dict[str, Any], library: Path) -> Any:
        if not (answers := list(self._answers(task, library, 0, lambda: True))):
            raise Problem("the NVML worker ended without an answer: see the driver's log")
        return answers[0]

    def _answers(self, task: dict[str, Any], library: Path, pause: float, wanted: Wanted) -> Generator[Any, None, None]:
        self.check_not_stuck()
        task = task | {"library": str(library), "fake": str(self._fake_hardware or "")}
        self._minors = task.get("minors") or ()
        self._worker = worker = self._start(json.dumps(task))
        assert worker.stdin
        assert worker.stdout
        with closing(worker.stdin), closing(worker.stdout):
            try:
                for answer in map(json.loads, self._lines(worker.stdout.fileno(), pause, wanted)):
                    if "problem" in answer:
                        raise (Busy if answer.get("busy") else Problem)(answer["problem"])
                    yield answer
                if wanted() and _status(worker):
                    raise WorkerUnresponsive(
                        f"the NVML worker died with status {worker.returncode}: see the driver's log"
                    )
            finally:
                worker.kill()
                _status(worker)

    def _start(self, task: str) -> subprocess.Popen[bytes] | ForkedWorker:
        forked = self._fork_server.fork(task) if self._fork_server else None
        return forked or subprocess.Popen(
            [*WORKER_COMMAND, task], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def _lines(self, pipe: int, pause: float, wanted: Wanted) -> Iterator[bytes]:
        unfinished, last_heard = b"", time.monotonic()
        wakeup, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        with selectors.DefaultSelector() as selector, wakeup, self._wakeup:
            selector.register(pipe, selectors.EVENT_READ)
            selector.register(wakeup, selectors.EVENT_READ)
            while wanted():
                if (patience := last_heard + pause + self._deadline - time.monotonic()) < 0 and not selector.select(0):
                    raise WorkerUnresponsive(
                        f"NVML did not answer in {self._deadline:g} s: see if nvidia-smi works on the node"
                    )
                for ready, _ in selector.select(min(patience, _CHECK_SECONDS)):
                    if not (chunk := os.read(ready.fd, 1 << 16)):
                        return
                    if ready.fd == pipe:
                        *lines, unfinished = (unfinished + chunk).split(b"\n")
                        yield from lines
                        last_heard = time.monotonic()


def process_has_open(process: Path, device_node: str) -> bool:
    """`process` is a directory of /proc."""
    with suppress(OSError):
        for descriptor in (process / "fd").iterdir():
            with suppress(OSError):  # It has just closed this one, and may still have the others.
                if descriptor.readlink().name == device_node:
                    return True
    return False


def _reading(fields: dict[str, Any]) -> Reading:
    usage = fields.pop("usage")
    return Reading(**fields, usage=usage and msgspec.convert(usage, Usage))


def _task(job: str, gpus: Sequence[Gpu], **details: object) -> dict[str, Any]:
    bus_ids = {gpu.uuid: gpu.pci_bus_id for gpu in gpus}
    return {"job": job, "gpus": bus_ids, "minors": [gpu.minor for gpu in gpus], **details}


def _status(worker: subprocess.Popen[bytes] | ForkedWorker) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return worker.wait(timeout=2)
    return None
