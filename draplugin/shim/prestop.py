"""The preStop hook: asks the pod's main process to drain, and watches over it until it has gone.

A terminating pod gets no probes. So if the process freezes, the hook serves releases in its place, and then
kills it. The pod must share its PID namespace: nothing inside a container can kill that container's PID 1.
"""

import logging
import os
import signal
import socket
import struct
from contextlib import closing, suppress

from draplugin.claims.folder import Folder
from draplugin.kubelet.client import is_listening
from draplugin.kubelet.intercom import Caller
from draplugin.kubelet.siblings import Flag, Member, living_members
from draplugin.shim.endpoint import NodeSettings
from draplugin.shim.shim import serve_until_drained
from draplugin.timing import wait_until

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("3i")


def drain_this_pod(settings: NodeSettings) -> None:
    members = living_members(Folder(settings.paths.run))
    ours = {member: pid for member in members if (pid := _visible_pid(member))}
    if not ours:
        log.info("nothing to drain: no driver or shim is running here")
    for member, pid in ours.items():
        member.watch()
        _signal(pid, signal.SIGTERM)
    for member, pid in ours.items():
        if not _leaves_by_itself(member):
            log.warning("%s is frozen, so the hook drains in its place", member.name)
            serve_until_drained(settings)
            if member.has(Flag.ALIVE):
                _signal(pid, signal.SIGKILL)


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
        os.kill(pid, number)
