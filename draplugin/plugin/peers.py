"""How the drivers and shims of one node, the peers, know of each other with no API server.

Each process keeps files named `<role>-<id>.<what>` in the run directory: a socket, and one file per flag, which it
locks to set that flag. A lock shows that the process is alive. Only a ping shows that it is not frozen.
"""

import fcntl
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from draplugin.plugin.rpc import PeerClient
from draplugin.storage import clock
from draplugin.storage.flock import is_locked, try_lock
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import wait_until

_PEER_FILE = re.compile(r"((?:driver|shim)-[0-9a-f]{8})\.\w+")


class Role(StrEnum):
    DRIVER = "driver"
    SHIM = "shim"


class Flag(StrEnum):
    ALIVE = "alive"
    # It can be the leader, and will not exit until a peer has taken over or no claim is left.
    STAYING = "staying"
    # A driver that has found its GPUs and reached the API server.
    FIT = "fit"
    # The one driver that prepares and publishes.
    ACTIVE = "active"
    # A driver whose token the API server refuses. It can neither prepare nor withdraw its slices.
    UNAUTHORIZED = "unauthorized"
    # It was told to stop, and will once that is safe.
    DRAINING = "draining"
    # Set only by 0.1.0's preStop hook, as it answers for a frozen process. It dies with that, so none hands over to it.
    IN_HOOK = "hook"
    # Its preStop hook is running. The hook sets this flag, so it clears when the hook exits.
    WATCHED = "watched"


@dataclass(frozen=True, order=True)
class Peer:
    born: int
    name: str
    folder: SafeDir

    @property
    def role(self) -> Role:
        return Role(self.name.partition("-")[0])

    @property
    def socket(self) -> Path:
        return self.folder.path / f"{self.name}.sock"

    def has(self, flag: Flag) -> bool:
        # A kubelet that restarts runs the hook a second time.
        return is_locked(self.folder, f"{self.name}.{flag}", shared=flag == Flag.WATCHED)

    def watch(self) -> None:
        with suppress(FileNotFoundError):
            descriptor = self.folder.open(f"{self.name}.{Flag.WATCHED}")
            wait_until(lambda: try_lock(descriptor, fcntl.LOCK_SH), seconds=1)

    def wait_while(self, flag: Flag) -> None:
        is_locked(self.folder, f"{self.name}.{flag}", wait=True)


def living_peers(folder: SafeDir) -> list[Peer]:
    """Oldest first."""
    peers = []
    for name in folder.names(suffix=f".{Flag.ALIVE}"):
        file = f"{name}.{Flag.ALIVE}"
        if _PEER_FILE.fullmatch(file) and is_locked(folder, file) and (status := folder.stat(file)):
            peers.append(Peer(status.st_mtime_ns, name, folder))
    return sorted(peers)


class Peers:
    """This process's own flags, and its view of and connections to the other peers."""

    def __init__(self, folder: SafeDir, role: Role) -> None:
        self._folder = folder
        name = f"{role}-{os.urandom(4).hex()}"
        self._locks = {Flag.ALIVE: self._create_locked(name, Flag.ALIVE)}
        self._setting = threading.Lock()
        self._locks |= {flag: self._create(f"{name}.{flag}") for flag in Flag if flag != Flag.ALIVE}
        self.me = Peer(os.fstat(self._locks[Flag.ALIVE]).st_mtime_ns, name, folder)
        self._clients: dict[Peer, PeerClient] = {}
        self._active_driver: Peer | None = None
        self._clients_lock = threading.Lock()

    def _create(self, name: str) -> int:
        return self._folder.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def _create_locked(self, name: str, flag: Flag) -> int:
        """It gets its real name last, or a peer could remove it as a dead process's file."""
        descriptor = self._create(f".{name}")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.utime(descriptor, ns=(clock.now_ns(),) * 2)
        self._folder.rename(f".{name}", f"{name}.{flag}")
        return descriptor

    def set(self, flag: Flag, is_set: bool) -> None:
        with self._setting:
            if not is_set:
                fcntl.flock(self._locks[flag], fcntl.LOCK_UN)
            elif not wait_until(lambda: try_lock(self._locks[flag]), seconds=0.1, interval=0.001):
                # A peer reads a flag by locking it, and has frozen just then. It can keep the old file.
                old, self._locks[flag] = self._locks[flag], self._create_locked(self.me.name, flag)
                os.close(old)

    def all(self) -> list[Peer]:
        return living_peers(self._folder)

    def others(self) -> list[Peer]:
        return [peer for peer in self.all() if peer != self.me]

    def staying(self) -> list[Peer]:
        return [peer for peer in self.others() if peer.has(Flag.STAYING)]

    def active_driver(self) -> Peer | None:
        driver = self._active_driver
        if not (driver and driver.has(Flag.ACTIVE)):
            driver = self._active_driver = next((each for each in self.all() if each.has(Flag.ACTIVE)), None)
        return driver

    def client(self, peer: Peer) -> PeerClient:
        with self._clients_lock:
            if peer not in self._clients:
                self._clients[peer] = PeerClient(peer.socket)
            return self._clients[peer]

    def answers(self, peer: Peer) -> bool:
        return self.client(peer).answers()

    def disconnect(self, peer: Peer) -> None:
        with self._clients_lock:
            client = self._clients.pop(peer, None)
        if client:
            client.close()

    def remove_dead(self) -> None:
        # Files are listed first. A live process that owns one of them is then sure to be found alive below.
        files = [match for name in self._folder.names() if (match := _PEER_FILE.fullmatch(name))]
        known = list(self._clients)
        living = {peer.name for peer in self.all()}
        for peer in known:
            if peer.name not in living:
                self.disconnect(peer)
        for file in files:
            if file[1] not in living:
                with suppress(OSError):
                    self._folder.remove(file[0])

    def leave(self) -> None:
        for flag in reversed(Flag):
            self.set(flag, False)
        self.remove_dead()
        # Our exit ends the container, and the kubelet would report a hook that died with it as failed.
        wait_until(lambda: try_lock(self._locks[Flag.WATCHED]), seconds=5)
