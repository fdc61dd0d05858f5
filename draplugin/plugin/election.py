"""Decides whether this process is the leader, the one that the kubelet talks to, and makes it so.

Of the peers that are staying and that answer a ping, the leader is the newest shim, or else the active driver. Only the
leader runs a PluginServer. Each process decides for itself to become the leader; none appoints another.
"""

import functools
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from draplugin.kubelet.client import is_listening
from draplugin.kubelet.other_plugins import OtherPlugins
from draplugin.kubelet.protocol import DRA_VERSIONS, HEALTH_VERSIONS, PLUGIN_TYPE, Plugin
from draplugin.kubelet.registration import Registration, RegistrationLinks
from draplugin.kubelet.server import PluginServer
from draplugin.kubelet.wire.registration_pb2 import PluginInfo
from draplugin.logs import ChangeLogger
from draplugin.loops import DirtyCheck, Loop, Signal
from draplugin.paths import NodePaths
from draplugin.plugin.peers import Flag, Peer, Peers, Role
from draplugin.storage.flock import dir_lock
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import Backoff

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1
_PING_EVERY_SECONDS = 10
# A former leader leaves this in run/ for the next.
_RECONNECT_FILE = "reconnect"
# The kubelet looks at its registry once a second.
KUBELET_NOTICES_SECONDS = 1.5


def _rank(peer: Peer) -> tuple[bool, bool, Peer]:
    return peer.role == Role.SHIM, peer.has(Flag.ACTIVE), peer


class Election:
    def __init__(self, *, paths: NodePaths, peers: Peers, plugin: Plugin, patience: float) -> None:
        self._paths = paths
        self._peers = peers
        self._plugin = plugin
        self._patience = patience
        self.links = RegistrationLinks(paths)
        self._other_plugins = OtherPlugins(paths)
        # The socket of another vendor's plugin under our driver name. It stays set while that plugin restarts.
        self.other_plugin: Path | None = None
        self.other_plugin_changed = Signal()
        self._other_plugin_seen_at = 0.0
        self._server: PluginServer | None = None
        self._server_numbers = itertools.cycle(range(0x1000))
        self._closing: list[threading.Thread] = []
        # Peers that outrank us. A thread waits for each to stop staying, and then wakes the loop.
        self._watched: set[Peer] = set()
        self._deregistered = False
        self._retry_at: float | None = None
        self._retry_delays = Backoff(60, first=4)
        self._lock = threading.Lock()
        self._state_log = ChangeLogger(log)
        self._dirty = DirtyCheck(_PING_EVERY_SECONDS, paths.registry, paths.run)
        self.loop = Loop("electing the kubelet's plugin", self._step, longest_retry=2)

    def is_leader(self) -> bool:
        registration, server = self.links.current(), self._server
        return bool(registration and server and registration.server == server.path.name)

    def wait_for_decision(self) -> None:
        """Return once any round that has begun is over. It may make this process the leader."""
        with self._lock:
            return

    def server_answers(self) -> bool:
        return (server := self._server) is None or server.answers()

    def find_other_plugin(self) -> Path | None:
        """Look now, for callers who cannot rely on `other_plugin`, which may be a second old."""
        before = self.other_plugin
        if found := self._other_plugins.find():
            self._other_plugin_seen_at, self.other_plugin = time.monotonic(), found
        elif time.monotonic() - self._other_plugin_seen_at > self._patience:
            self.other_plugin = None
        if self.other_plugin != before:
            self.other_plugin_changed.notify()
        return self.other_plugin

    def has_yielded(self) -> bool:
        """Whether another plugin answers the kubelet, at this moment, in our place."""
        other_plugin = self.other_plugin
        return other_plugin is not None and is_listening(other_plugin) and self.links.current() is None

    def deregister(self) -> None:
        """The server keeps running, for the calls that the kubelet makes before it notices."""
        with self._lock:
            self._deregistered = True
            self.links.deregister(unnoticed=self.other_plugin is not None)
            with suppress(OSError):
                SafeDir(self._paths.run).remove(_RECONNECT_FILE)

    def resume(self) -> None:
        self._deregistered = False
        self._decide_again()

    def stop(self) -> None:
        """Return once every call in flight has been answered."""
        self.loop.stop()
        self._close_server()
        for closing in self._closing:
            closing.join()

    def info(self) -> PluginInfo:
        registration = self.links.current()
        return PluginInfo(
            type=PLUGIN_TYPE,
            name=self._paths.driver_name,
            endpoint=str(self.links.endpoint(registration.id)) if registration else "",
            supported_versions=[*DRA_VERSIONS, *HEALTH_VERSIONS],
        )

    def registered(self, error: str | None) -> None:
        if error is not None:
            # Kubelets before 1.36 do not try again by themselves.
            log.warning("the kubelet refused the registration, which will be made again: %s", error)
            self._retry_at = time.monotonic() + self._retry_delays.next()
        elif registration := self.links.current():
            log.info("registered with the kubelet as %s", self._paths.driver_name)
            self._retry_at = None
            self.links.confirm(registration.id)

    def _decide_again(self) -> None:
        self._dirty.mark()
        self.loop.wake()

    def _step(self) -> float:
        if not (self._dirty.is_dirty() or self.other_plugin or self._retry_at):
            return _ROUND_SECONDS
        with self._lock:
            if other_plugin := self.find_other_plugin():
                self._step_aside(other_plugin)
            elif not self._deregistered:
                self._state_log.say(None)
                self._contend()
        self._peers.remove_dead()
        self._dirty.done()
        return _ROUND_SECONDS

    def _step_aside(self, other_plugin: Path) -> None:
        self._state_log.say(f"stepping aside: another plugin serves {self._paths.driver_name} at {other_plugin}")
        if self.is_leader():
            time.sleep(KUBELET_NOTICES_SECONDS)  # We go on answering until the kubelet has found the other plugin.
        self.links.deregister(unnoticed=True)
        self._close_server()

    def _contend(self) -> None:
        if self.is_leader():
            if self._retry_at and time.monotonic() > self._retry_at:
                self._become_leader(self.links.current(), register_anew=True)
            elif SafeDir(self._paths.run).stat(_RECONNECT_FILE):
                self._make_kubelet_reconnect()
            return
        self._close_server()
        if not self._peers.me.has(Flag.STAYING):
            return
        registration = self.links.current()
        answers = functools.cache(self._peers.answers)
        my_rank = _rank(self._peers.me)
        for peer in self._peers.staying():
            if _rank(peer) > my_rank and answers(peer):
                self._watch(peer)
                return
        self._become_leader(registration, register_anew=not self._kubelet_will_follow(registration, answers))

    def _kubelet_will_follow(self, registration: Registration | None, answers: Callable[[Peer], bool]) -> bool:
        """Whether replacing the link is enough, with no new registration.

        It is not when the kubelet is connected to a frozen process, or has been backing off from a dead one.
        """
        if registration is None:
            return False
        owner = registration.server.partition(".")[0]
        living = next((peer for peer in self._peers.others() if peer.name == owner), None)
        if living and answers(living):
            return True
        # A dying process may close its sockets a moment before its locks.
        died_just_now = any(peer.name == owner and not peer.has(Flag.ALIVE) for peer in self._watched)
        return died_just_now and self.links.is_confirmed()

    def _watch(self, peer: Peer) -> None:
        def wake_when_it_leaves() -> None:
            peer.wait_while(Flag.STAYING)
            self._decide_again()

        if peer not in self._watched:
            self._watched = {peer for peer in self._watched if peer.has(Flag.ALIVE)} | {peer}
            threading.Thread(target=wake_when_it_leaves, daemon=True).start()

    def _become_leader(self, seen: Registration | None, *, register_anew: bool) -> None:
        with dir_lock(SafeDir(self._paths.run)):
            if self.links.current() != seen:
                self._decide_again()  # A peer was quicker, so decide again.
                return
            self._close_server()
            self._server = self._new_server()
            name = self._server.path.name
            if seen and not register_anew:
                self.links.point_at(seen.id, name)
                log.info("took over the kubelet from %s", seen.server.partition(".")[0])
            else:
                self._retry_at = None
                self.links.register(name)
                log.info("asking the kubelet to register %s", self._paths.driver_name)

    def _make_kubelet_reconnect(self) -> None:
        """After a handover in which its two connections overlapped, the kubelet believes that it has none."""
        with dir_lock(run := SafeDir(self._paths.run)):
            run.remove(_RECONNECT_FILE)
            if (old := self._server) and (registration := self.links.current()) and self.is_leader():
                self._server = self._new_server()
                self.links.point_at(registration.id, self._server.path.name)
                self._close(old)
                log.info("had the kubelet connect again, since a call overlapped the last handover")

    def _ask_for_reconnect(self) -> None:
        with suppress(OSError):
            if self.links.current():
                os.close(SafeDir(self._paths.run).open(_RECONNECT_FILE, os.O_WRONLY | os.O_CREAT))

    def _new_server(self) -> PluginServer:
        name = f"{self._peers.me.name}.{next(self._server_numbers):x}"
        return PluginServer(self._paths.run / name, self._plugin, self)

    def _close_server(self) -> None:
        if server := self._server:
            self._server = None
            self._close(server)

    def _close(self, server: PluginServer) -> None:
        self._closing = [*filter(threading.Thread.is_alive, self._closing), server.close(self._ask_for_reconnect)]
