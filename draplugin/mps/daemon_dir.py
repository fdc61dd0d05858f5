"""The directory of one MPS control daemon, through which the driver and the supervisor in the MPS pod talk.

Only the holder of the active lock writes the request, and only a supervisor the status. The two may be of different
versions, so a later version only adds fields.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from draplugin.claims.model import Claim
from draplugin.storage.flock import is_locked, try_lock_dir
from draplugin.storage.safe_dir import SafeDir

# Where a daemon and its clients both have its sockets. NVIDIA's default is under /tmp, which scripts like to empty.
PIPE_DIRECTORY = "/dev/nvidia-mps"
# Has the daemon's PID. The daemon and its servers inherit a lock on it, which so lasts until the last has exited.
PID_FILE = "pid"
# Both the daemon and its command-line client.
CONTROL = "bin/nvidia-cuda-mps-control"
_REQUEST, _STATUS = "request.json", "status.json"

_Content = TypeVar("_Content")


@dataclass(frozen=True)
class DaemonSettings:
    """A change in any of these takes a new daemon."""

    # Of GPUs or MIG instances, in the order in which the daemon numbers them.
    uuids: tuple[str, ...]
    # For each of those, the limit of each client process in MiB. Here and in the next, 0 is no limit.
    memory_limits: tuple[int, ...]
    thread_percentage: int = 0
    multi_user: bool = False
    # Each one's path, major and minor.
    device_nodes: tuple[tuple[str, int, int], ...] = ()


@dataclass(frozen=True)
class Request:
    claim: Claim
    devices: tuple[str, ...]
    # The UUIDs of the GPUs that those are on.
    gpus: tuple[str, ...]
    is_share: bool
    settings: DaemonSettings
    # The NVIDIA driver's programs and libraries: their paths, by names such as lib/libcuda.so.1.
    files: dict[str, str] = field(default_factory=dict)
    # The claim has been unprepared, and none of its containers runs.
    has_ended: bool = False

    @classmethod
    def unknown(cls, claim: Claim) -> Self:
        return cls(claim, (), (), False, DaemonSettings((), ()))


@dataclass(frozen=True)
class Status:
    # The pod in whose container the daemon runs.
    pod: str = ""
    settings: DaemonSettings | None = None
    # What the daemon answered when its limits were read back; None until they are in force.
    limits: tuple[str, ...] | None = None
    trouble: str = ""
    # How often it has died in this boot.
    deaths: int = 0


@dataclass(frozen=True)
class DaemonDir:
    # It is named <claim UID>.<number>.
    path: Path

    @property
    def folder(self) -> SafeDir:
        return SafeDir(self.path)

    @property
    def uid(self) -> str:
        return self.path.name.partition(".")[0]

    @property
    def pipes(self) -> Path:
        return self.path / "pipe"

    @property
    def control_socket(self) -> Path:
        return self.pipes / "control"

    def request(self) -> Request | None:
        return self._read(_REQUEST, Request)

    def write_request(self, request: Request) -> None:
        self.path.parent.mkdir(0o700, exist_ok=True)
        # A server runs as its clients' user, and is started from here.
        self.path.mkdir(0o755, exist_ok=True)
        self.folder.write(_REQUEST, msgspec.json.encode(request), durable=True)

    def status(self) -> Status:
        return self._read(_STATUS, Status) or Status()

    def write_status(self, status: Status) -> None:
        if status != self.status():
            self.folder.write(_STATUS, msgspec.json.encode(status), durable=False)

    def is_running(self) -> bool:
        """Whether the daemon, or a server that it started, is alive."""
        return is_locked(self.folder, PID_FILE)

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """For starting, stopping or removing a daemon. False if another process is doing so, or has removed it."""
        try:
            descriptor = try_lock_dir(self.folder)
        except FileNotFoundError:
            descriptor = None
        try:
            yield descriptor is not None
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _read(self, name: str, kind: type[_Content]) -> _Content | None:
        try:
            return msgspec.json.decode(self.folder.read(name), type=kind)
        except (FileNotFoundError, msgspec.DecodeError):
            return None


def daemon_dirs(parent: Path) -> list[DaemonDir]:
    return [DaemonDir(parent / name) for name in sorted(SafeDir(parent).names())]
