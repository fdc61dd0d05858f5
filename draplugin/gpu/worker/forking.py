"""The fork server: it forks a worker for each request on its standard input, and never loads NVML itself.

A request is three descriptors: a control socket, and the worker's standard input and output. On the control socket the
server sends the worker's PID, the worker receives its task, and the server sends the exit status.
"""

import gc
import os
import select
import signal
import socket
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

_LONGEST_TASK = 1 << 17


def serve(work: Callable[[str], None]) -> None:
    """Return when the driver has gone."""
    requests, (exits, on_exit) = socket.socket(fileno=os.dup(0)), socket.socketpair()
    on_exit.setblocking(False)
    signal.set_wakeup_fd(on_exit.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    controls: dict[int, socket.socket] = {}
    gc.freeze()  # Or each worker's first collection would copy most of the memory that it shares with us.
    while True:
        ready = select.select([requests, exits], [], [])[0]
        if exits in ready:
            exits.recv(4096)
            while controls and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with controls.pop(ended[0]) as control:
                    _tell(control, os.waitstatus_to_exitcode(ended[1]))
        if requests in ready:
            if not (descriptors := socket.recv_fds(requests, 1, 3)[1]):
                signal.set_wakeup_fd(-1)  # Its socket closes now, and the workers are about to exit too.
                return
            control, pipes = socket.socket(fileno=descriptors[0]), descriptors[1:]
            if (pid := os.fork()) == 0:
                _be_the_worker(work, control, pipes, [requests, exits, on_exit, *controls.values()])
            for pipe in pipes:
                os.close(pipe)
            controls[pid] = control
            _tell(control, pid)


def _tell(control: socket.socket, number: int) -> None:
    with suppress(OSError):  # The driver may have lost interest.
        control.send(str(number).encode())


def _be_the_worker(
    work: Callable[[str], None], control: socket.socket, pipes: list[int], not_ours: Iterable[socket.socket]
) -> NoReturn:
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in not_ours:
            each.close()
        for standard, pipe in enumerate(pipes):
            os.dup2(pipe, standard)
            os.close(pipe)
        task = b""
        with control, suppress(ConnectionError):
            task = control.recv(_LONGEST_TASK)
        if task:
            work(task.decode())
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
