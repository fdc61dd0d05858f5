"""How the drivers and shims of one node know of each other, with no API server.

Each process keeps files named `<role>-<id>.<what>` in the run directory: a socket, and a lock for each
flag. A lock shows that the process lives; only a ping shows that it is not frozen.
"""

import fcntl
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from draplugin.claims.folder import Folder
from draplugin.kubelet.intercom import Caller
from draplugin.kubelet.locks import is_locked, try_lock
from draplugin.timing import wait_until

_MEMBER_FILE = re.compile(r"((?:driver|shim)-[0-9a-f]{8})\.\w+")


class Role(StrEnum):
    DRIVER = "driver"
    SHIM = "shim"


class Flag(StrEnum):
    ALIVE = "alive"
    # It serves, and will not exit before it has seen to it that someone else does.
    STAYING = "staying"
    # A driver that has found its GPUs and reached the API server.
    FIT = "fit"
    # The one driver that prepares and publishes.
    ACTIVE = "active"
    # A driver whose token the API server refuses. It can neither prepare nor withdraw its slices.
    UNAUTHORIZED = "unauthorized"
    # It was told to stop, and will once that is safe.
    DRAINING = "draining"
    # A preStop hook that serves for a frozen process. It ends with that one's container, so nobody may leave it alone.
    IN_HOOK = "hook"
    # Its preStop hook is running. This one is raised by the hook, and falls when the hook exits.
    WATCHED = "watched"


@dataclass(frozen=True, order=True)
class Member:
    born: int
    name: str
    folder: Folder

    @property
    def role(self) -> Role:
        return Role(self.name.partition("-")[0])

    @property
    def socket(self) -> Path:
        return self.folder.path / f"{self.name}.sock"

    def has(self, flag: Flag) -> bool:
        return is_locked(self.folder, f"{self.name}.{flag}")

    def watch(self) -> None:
        with suppress(FileNotFoundError):
            fcntl.flock(self.folder.open(f"{self.name}.{Flag.WATCHED}"), fcntl.LOCK_SH)

    def wait_while(self, flag: Flag) -> None:
        is_locked(self.folder, f"{self.name}.{flag}", wait=True)


def living_members(folder: Folder) -> list[Member]:
    """Oldest first."""
    members = []
    for name in folder.names(suffix=f".{Flag.ALIVE}"):
        file = f"{name}.{Flag.ALIVE}"
        if _MEMBER_FILE.fullmatch(file) and is_locked(folder, file) and (status := folder.stat(file)):
            members.append(Member(status.st_mtime_ns, name, folder))
    return sorted(members)


class Siblings:
    """This process's entry among the members, and its connections to the others."""

    def __init__(self, folder: Folder, role: Role) -> None:
        self._folder = folder
        name = f"{role}-{os.urandom(4).hex()}"
        # Locked before it is visible, or a sibling could take it for a dead process's.
        self._locks = {Flag.ALIVE: self._create(f".{name}")}
        self.set(Flag.ALIVE, True)
        folder.rename(f".{name}", f"{name}.{Flag.ALIVE}")
        self._locks |= {flag: self._create(f"{name}.{flag}") for flag in Flag if flag != Flag.ALIVE}
        self.me = Member(os.fstat(self._locks[Flag.ALIVE]).st_mtime_ns, name, folder)
        self._callers: dict[Member, Caller] = {}
        self._active_driver: Member | None = None
        self._callers_lock = threading.Lock()

    def _create(self, name: str) -> int:
        return self._folder.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def set(self, flag: Flag, raised: bool) -> None:
        fcntl.flock(self._locks[flag], fcntl.LOCK_EX if raised else fcntl.LOCK_UN)

    def everyone(self) -> list[Member]:
        return living_members(self._folder)

    def others(self) -> list[Member]:
        return [member for member in self.everyone() if member != self.me]

    def staying(self) -> list[Member]:
        return [member for member in self.others() if member.has(Flag.STAYING)]

    def active_driver(self) -> Member | None:
        driver = self._active_driver
        if not (driver and driver.has(Flag.ACTIVE)):
            driver = self._active_driver = next((each for each in self.everyone() if each.has(Flag.ACTIVE)), None)
        return driver

    def caller(self, member: Member) -> Caller:
        with self._callers_lock:
            if member not in self._callers:
                self._callers[member] = Caller(member.socket)
            return self._callers[member]

    def answers(self, member: Member) -> bool:
        return self.caller(member).answers()

    def hang_up(self, member: Member) -> None:
        with self._callers_lock:
            caller = self._callers.pop(member, None)
        if caller:
            caller.close()

    def bury_the_dead(self) -> None:
        # Files first: whoever has one at that moment already shows as alive below.
        files = [match for name in self._folder.names() if (match := _MEMBER_FILE.fullmatch(name))]
        known = list(self._callers)
        living = {member.name for member in self.everyone()}
        for member in known:
            if member.name not in living:
                self.hang_up(member)
        for file in files:
            if file[1] not in living:
                with suppress(OSError):
                    self._folder.remove(file[0])

    def leave(self) -> None:
        for flag in reversed(Flag):
            self.set(flag, False)
        self.bury_the_dead()
        # Our exit ends the container, and the kubelet would report a hook that died with it as failed.
        wait_until(lambda: try_lock(self._locks[Flag.WATCHED]), seconds=5)
