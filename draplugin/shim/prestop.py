"""The preStop hook: tells the pod's main process to drain, and watches it until it has exited.

A terminating pod gets no probes, so the hook is its liveness probe: it kills a process that freezes. The container's
first process, the chart's supervise.sh, then starts a stand-in, as it does after any crash.
"""

import logging
import math
import os
import signal
import socket
import struct
import time
from contextlib import closing, suppress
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
_FROZEN_SECONDS = 10
_KILL_SECONDS = 2
_STAND_IN_SECONDS = 30


def drain_this_pod(settings: NodeSettings, *, is_supervised: bool = False) -> None:
    """If it `is_supervised`, the process's parent is supervise.sh. Without that, a kill would end the pod."""
    killed: set[Peer] = set()

    def running() -> dict[Peer, int]:
        peers = set(living_peers(SafeDir(settings.paths.run))) - killed
        return {peer: pid for peer in peers if (pid := _visible_pid(peer))}

    if not (ours := running()):
        log.info("nothing to drain: no driver or shim is running here")
    while ours:
        for peer, pid in ours.items():
            peer.watch()
            if is_supervised:
                _signal(_parent_of(pid), signal.SIGTERM)
            _signal(pid, signal.SIGTERM)
        for peer, pid in ours.items():
            if not _leaves_by_itself(peer, _FROZEN_SECONDS if is_supervised else math.inf):
                _kill(peer, pid)
                killed.add(peer)
        # A process that ends normally waits for this hook to exit first. So one that has already gone has crashed.
        if killed.isdisjoint(ours) and not (is_supervised and _exit_within(_CRASH_SECONDS, *ours.values())):
            return
        wait_until(running, _STAND_IN_SECONDS, interval=0.1)
        ours = running()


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


def _kill(peer: Peer, pid: int) -> None:
    log.warning("%s is frozen, so a stand-in drains in its place", peer.name)
    _signal(pid, signal.SIGKILL)
    if not _exit_within(_KILL_SECONDS, pid):
        _signal(_parent_of(pid), signal.SIGUSR1)  # It is stuck in the kernel, so supervise.sh must not wait for it.


def _exit_within(seconds: float, *pids: int) -> bool:
    return wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in pids), seconds)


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


def _leaves_by_itself(peer: Peer, patience: float) -> bool:
    """False once it has not answered for `patience` seconds."""
    answered_at = time.monotonic()
    with closing(PeerClient(peer.socket)) as client:
        while not wait_until(lambda: not peer.has(Flag.ALIVE), seconds=2, interval=0.05):
            # One that no longer listens is in the last moments of an orderly exit.
            if client.answers() or not is_listening(peer.socket):
                answered_at = time.monotonic()
            elif time.monotonic() > answered_at + patience:
                return False
    return True


def _signal(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        if pid:  # To the kernel, 0 means our whole process group.
            os.kill(pid, number)
