"""Starts NVML workers by having a waiting process fork, which saves starting Python for each.

That process has the worker's modules imported and never loads NVML. So each worker is still a process of its own, which
loads the library anew and lets go of every GPU when it exits. The other end is in worker/forking.py.
"""

import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO

from draplugin.timing import wait_until

log = logging.getLogger(__name__)

WORKER_COMMAND = (sys.executable, "-P", "-m", "draplugin.gpu.worker")
_FORK_SECONDS = 10
_UNKNOWN_STATUS = 255


class ForkedWorker:
    """As much of `subprocess.Popen` as NvmlClient needs, for a process that is not our child."""

    def __init__(self, pid: int, control: socket.socket, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self.pid, self.stdin, self.stdout = pid, stdin, stdout
        # The fork server sends the exit status here.
        self._control = control
        # Unlike the number, this never comes to mean another process.
        self._proc = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, control.close)
        weakref.finalize(self, os.close, self._proc)

    @property
    def returncode(self) -> int | None:
        return self.poll()

    def poll(self) -> int | None:
        with suppress(OSError):
            if status := self._control.recv(16, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                return int(status)
        return None if self._lives() else _UNKNOWN_STATUS

    def wait(self, timeout: float) -> int | None:
        (reported := select.poll()).register(self._control, select.POLLIN)
        # It is readable at once if the fork server has died.
        if reported.poll(timeout * 1000):
            wait_until(lambda: self.poll() is not None, timeout)
        return self.poll()

    def kill(self) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _lives(self) -> bool:
        try:
            with open("stat", opener=partial(os.open, dir_fd=self._proc)) as file:
                fields = file.read().rpartition(")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return False
        state, threads = fields[0], int(fields[17])
        return state not in "ZX" or threads > 1


class ForkServer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def keep_running(self) -> None:
        """Start it unless it runs. It exits when this process does."""
        with self._lock:
            if self._running and self._running[0].poll() is None:
                return
            if self._running:
                self._running[1].close()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.settimeout(_FORK_SECONDS)
            with theirs:
                self._running = subprocess.Popen([*WORKER_COMMAND, "--fork-server"], stdin=theirs.fileno()), ours

    def fork(self, task: str) -> ForkedWorker | None:
        """None if the server does not run or does not answer. The task has then not been started."""
        if (running := self._running) is None or running[0].poll() is not None:
            return None
        server, requests = running
        try:
            return _fork(requests, task)
        except (OSError, ValueError) as error:
            log.warning("starting an NVML worker the slow way, since the fork server failed: %s", error)
            server.kill()
            return None


def _fork(requests: socket.socket, task: str) -> ForkedWorker:
    with ExitStack() as on_failure:
        with ExitStack() as theirs:
            control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
            on_failure.enter_context(control)
            theirs.enter_context(their_control)
            their_stdin, stdin = _pipe(theirs, on_failure)
            stdout, their_stdout = _pipe(on_failure, theirs)
            socket.send_fds(requests, [b"?"], [each.fileno() for each in (their_control, their_stdin, their_stdout)])
        control.settimeout(_FORK_SECONDS)
        worker = ForkedWorker(int(control.recv(16)), control, stdin, stdout)
        control.setblocking(True)
        # The task goes last, so that a worker whose process we do not know can never change a GPU.
        control.send(task.encode())
        on_failure.pop_all()
        return worker


def _pipe(reader_closes_with: ExitStack, writer_closes_with: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reader, writer = os.pipe()
    return (
        reader_closes_with.enter_context(os.fdopen(reader, "rb", 0)),
        writer_closes_with.enter_context(os.fdopen(writer, "wb", 0)),
    )
