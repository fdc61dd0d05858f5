"""The preStop hook: asks the pod's main process to drain, and watches over it until it has gone.

A terminating pod gets no probes. So if the process freezes, the hook serves releases in its place, until it
recovers or nothing is left to do. In the second case the hook kills it.
"""

import logging
import os
import signal
import socket
import struct
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from draplugin.claims.folder import Folder
from draplugin.kubelet.client import is_listening
from draplugin.kubelet.intercom import Caller
from draplugin.kubelet.siblings import Flag, Member, living_members
from draplugin.shim.endpoint import NodeSettings
from draplugin.shim.shim import serve_until_drained
from draplugin.timing import wait_until

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("3i")
_CRASH_SECONDS = 0.3
_STAND_IN_SECONDS = 30


def drain_this_pod(settings: NodeSettings, *, is_supervised: bool = False) -> None:
    """If it `is_supervised`, the process's parent is the chart's supervise.sh, which replaces one that crashes."""
    ours = _in_this_pod(settings)
    if not ours:
        log.info("nothing to drain: no driver or shim is running here")
    while ours:
        for member, pid in ours.items():
            member.watch()
            if is_supervised:
                _signal(_parent_of(pid), signal.SIGTERM)
            _signal(pid, signal.SIGTERM)
        for member, pid in ours.items():
            _see_out(settings, member, pid)
        # One that leaves in order waits for this hook to exit first.
        if not (is_supervised and wait_until(partial(_have_exited, ours.values()), _CRASH_SECONDS)):
            return
        wait_until(lambda: _in_this_pod(settings), _STAND_IN_SECONDS, interval=0.1)
        ours = _in_this_pod(settings)


def _see_out(settings: NodeSettings, member: Member, pid: int) -> None:
    while not _leaves_by_itself(member):
        log.warning("%s is frozen, so the hook drains in its place", member.name)
        serve_until_drained(settings, in_hook=True)
        # That also ends when the process has recovered and taken the duty back.
        with closing(Caller(member.socket)) as caller:
            if member.has(Flag.ALIVE) and not caller.answers():
                _signal(pid, signal.SIGKILL)
                return


def _in_this_pod(settings: NodeSettings) -> dict[Member, int]:
    return {member: pid for member in living_members(Folder(settings.paths.run)) if (pid := _visible_pid(member))}


def _have_exited(pids: Iterable[int]) -> bool:
    return not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def _parent_of(pid: int) -> int:
    """0 if it has gone."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return 0


def _visible_pid(member: Member) -> int:
    """The kernel gives 0 for a process outside our PID namespace, which is to say in another pod."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(str(member.socket))
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[0])
    return 0


def _leaves_by_itself(member: Member) -> bool:
    with closing(Caller(member.socket)) as caller:
        while not wait_until(lambda: not member.has(Flag.ALIVE), seconds=2, interval=0.05):
            # One that no longer listens is in the last moments of an orderly exit.
            if not caller.answers() and is_listening(member.socket):
                return False
    return True


def _signal(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        if pid:  # To the kernel, 0 means our whole process group.
            os.kill(pid, number)
