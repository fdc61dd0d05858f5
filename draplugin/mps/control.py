"""Starts, sets up and stops one nvidia-cuda-mps-control."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draplugin.errors import Problem
from draplugin.gpu import mounts
from draplugin.mps import closed_door
from draplugin.mps.daemon_dir import CONTROL, PID_FILE, PIPE_DIRECTORY, DaemonDir, DaemonSettings, Request
from draplugin.storage.flock import try_lock
from draplugin.timing import wait_until

_OUTPUT = "output.log"
_MOST_OUTPUT_BYTES = 1 << 20
_ANSWER_SECONDS = 10
_QUIT_SECONDS = 3
_TRIES = 8
_RETRY_SECONDS = 0.05
_MIB_PER_UNIT = {"M": 1, "G": 1 << 10, "T": 1 << 20}


@dataclass(frozen=True)
class ControlDaemon:
    home: DaemonDir
    shm: Path
    shm_bytes: int

    def start(self, request: Request) -> subprocess.Popen[bytes]:
        self._lay_out(request)
        lock = self.home.folder.open(PID_FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        try:
            # Whoever asks whether the daemon runs has this lock for a moment.
            if not wait_until(lambda: try_lock(lock), 1):
                raise Problem("an earlier daemon is still running")
            (self.home.path / _OUTPUT).unlink(missing_ok=True)
            with (self.home.path / _OUTPUT).open("ab") as output:
                return subprocess.Popen(
                    [sys.executable, "-P", "-m", "draplugin.mps.launch", self.shm],
                    cwd=self.home.path,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)

    def _lay_out(self, request: Request) -> None:
        """Running containers have the pipe and shm directories mounted, so those two are never made anew."""
        self._mount_shm()
        for directory in (self.home.pipes, self.home.path / "log"):
            directory.mkdir(exist_ok=True)
            directory.chmod(0o1777)
        for stale in self.home.pipes.iterdir():
            with suppress(OSError):
                if stale != self.home.control_socket:
                    stale.unlink()
        closed_door.close(self.home)
        for name in ("bin", "lib", "dev"):
            shutil.rmtree(self.home.path / name, ignore_errors=True)
            (self.home.path / name).mkdir()
        for name, target in request.files.items():
            (self.home.path / name).symlink_to(target)

    def _mount_shm(self) -> None:
        """A tmpfs of its own bounds it. A directory that containers can write to may be in use, and stays."""
        self.shm.mkdir(0o700, exist_ok=True)
        if not self.shm.stat().st_mode & stat.S_ISVTX:
            mounts.mount("tmpfs", self.shm, mounts.NOSUID | mounts.NODEV, "tmpfs", f"size={self.shm_bytes},mode=1777")

    def has_died(self) -> bool:
        """Also if a server that it started is still there."""
        if not self.home.is_running():
            return True
        if not (pid := self._pid()):
            return False
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
        except (FileNotFoundError, ProcessLookupError):
            return True

    def is_listening(self) -> bool:
        return os.path.lexists(self.home.control_socket) and not closed_door.is_closed(self.home)

    def set_limits(self, settings: DaemonSettings) -> tuple[str, ...]:
        """Returns what the daemon then reports, since it says nothing when it ignores a command."""
        return tuple(self._set_limit(name, value) for name, value in _limits(settings).items())

    def _set_limit(self, name: str, value: str) -> str:
        """The daemon drops a command when another client connects, as one in a container may at any time."""
        for attempt in range(_TRIES):
            time.sleep(attempt * _RETRY_SECONDS)
            self._ask(f"set_default_{name} {value}")
            if _confirms(answer := self._ask(f"get_default_{name}"), value):
                return answer
        raise Problem(f"its {name} should be {value}, and asked for that it says {answer[-200:]!r}")

    def stop(self) -> None:
        if not self.has_died():
            with suppress(Problem):
                self._ask("quit", _QUIT_SECONDS)
                wait_until(lambda: not self.home.is_running(), _QUIT_SECONDS)
        # While the lock is held, some process of the group is alive, and so the number has not been used again.
        if self.home.is_running() and (pid := self._pid()):
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        if not wait_until(lambda: not self.home.is_running(), _QUIT_SECONDS):
            raise Problem("its MPS server does not exit: see whether nvidia-smi works on the node")

    def last_output(self) -> str:
        with suppress(OSError, IndexError):
            return (self.home.path / _OUTPUT).read_text(errors="replace").strip().splitlines()[-1]
        return "nothing"

    def trim_output(self) -> None:
        if (status := self.home.folder.stat(_OUTPUT)) and status.st_size > _MOST_OUTPUT_BYTES:
            os.truncate(self.home.path / _OUTPUT, 0)

    def _pid(self) -> int:
        """0 in the first moments of a start."""
        return int(self.home.folder.read(PID_FILE) or 0)

    def _ask(self, command: str, seconds: float = _ANSWER_SECONDS) -> str:
        try:
            done = subprocess.run(
                [self.home.path / CONTROL],
                # By way of the daemon's own mount, since that path is short enough for a socket, and follows no link.
                env={"PATH": os.defpath, "CUDA_MPS_PIPE_DIRECTORY": f"/proc/{self._pid()}/root{PIPE_DIRECTORY}"},
                input=f"{command}\n",
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=seconds,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Problem(f"it did not answer in {seconds:g} s") from None
        except OSError as error:
            raise Problem(f"nvidia-cuda-mps-control cannot be run ({error.strerror})") from error
        return done.stdout.strip()


def remove_shm(directory: Path) -> None:
    with suppress(OSError):
        mounts.unmount(directory)
    shutil.rmtree(directory, ignore_errors=True)


def _limits(settings: DaemonSettings) -> dict[str, str]:
    """Devices go by number. The daemon silently ignores a UUID that it cannot look up."""
    memory = {f"device_pinned_mem_limit {n}": f"{mib}M" for n, mib in enumerate(settings.memory_limits) if mib}
    return {"active_thread_percentage": f"{settings.thread_percentage or 100}"} | memory


def _confirms(answer: str, value: str) -> bool:
    """The daemon reports memory in its largest unit, rounded down: 1536M comes back as 1G."""
    try:
        if not value.endswith("M"):
            return float(answer) == int(value)
        return int(answer[:-1]) == int(value[:-1]) // _MIB_PER_UNIT[answer[-1]]
    except (ValueError, LookupError):
        return False
