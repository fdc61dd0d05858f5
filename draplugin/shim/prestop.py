"""The preStop hook: tells the pod's main process to drain, and watches it until it has exited.

A terminating pod gets no probes. So if the process freezes, the hook answers the kubelet in its place. If the process
recovers, the hook hands back to it. If it is still frozen after the last unprepare, the hook kills it.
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

from draplugin.kubelet.client import is_listening
from draplugin.plugin.peers import Flag, Peer, living_peers
from draplugin.plugin.rpc import PeerClient
from draplugin.plugin.settings import NodeSettings
from draplugin.shim.main import serve_until_drained
from draplugin.storage.safe_dir import SafeDir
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
        for peer, pid in ours.items():
            peer.watch()
            if is_supervised:
                _signal(_parent_of(pid), signal.SIGTERM)
            _signal(pid, signal.SIGTERM)
        for peer, pid in ours.items():
            _wait_for_exit(settings, peer, pid)
        # A process that ends normally waits for this hook to exit first. So one that has already gone has crashed.
        if not (is_supervised and wait_until(partial(_have_exited, ours.values()), _CRASH_SECONDS)):
            return
        wait_until(lambda: _in_this_pod(settings), _STAND_IN_SECONDS, interval=0.1)
        ours = _in_this_pod(settings)


def stand_in(settings: NodeSettings) -> None:
    """Drain in the place of a process that has crashed, unless a peer stays.

    As the newest shim it would take the kubelet from that peer, and withdraw slices that the next driver still wants.
    """
    for peer in living_peers(SafeDir(settings.paths.run)):
        with closing(PeerClient(peer.socket)) as client:
            if peer.has(Flag.STAYING) and not peer.has(Flag.IN_HOOK) and client.answers():
                log.info("no stand-in is needed, since %s stays to answer the kubelet", peer.name)
                return
    serve_until_drained(settings, metrics_port=settings.metrics_port)


def _wait_for_exit(settings: NodeSettings, peer: Peer, pid: int) -> None:
    while not _leaves_by_itself(peer):
        log.warning("%s is frozen, so the hook drains in its place", peer.name)
        serve_until_drained(settings, in_hook=True)
        # That call also returns when the process has recovered and become the leader again.
        with closing(PeerClient(peer.socket)) as client:
            if peer.has(Flag.ALIVE) and not client.answers():
                _signal(pid, signal.SIGKILL)
                return


def _in_this_pod(settings: NodeSettings) -> dict[Peer, int]:
    return {peer: pid for peer in living_peers(SafeDir(settings.paths.run)) if (pid := _visible_pid(peer))}


def _have_exited(pids: Iterable[int]) -> bool:
    return not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def _parent_of(pid: int) -> int:
    """0 if it has gone."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return 0


def _visible_pid(peer: Peer) -> int:
    """The kernel gives 0 for a process outside our PID namespace, which is to say in another pod."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(str(peer.socket))
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[0])
    return 0


def _leaves_by_itself(peer: Peer) -> bool:
    with closing(PeerClient(peer.socket)) as client:
        while not wait_until(lambda: not peer.has(Flag.ALIVE), seconds=2, interval=0.05):
            # One that no longer listens is in the last moments of an orderly exit.
            if not client.answers() and is_listening(peer.socket):
                return False
    return True


def _signal(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        if pid:  # To the kernel, 0 means our whole process group.
            os.kill(pid, number)
