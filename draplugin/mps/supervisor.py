"""The process of the MPS pod. It runs a control daemon for each request that the driver has left on the node's disk.

The daemons outlive a crash of this process, but not their container. So a pod that is told to stop stays until the
claims of its own daemons have ended, while its successor takes the new ones.
"""

import logging
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from draplugin.errors import Problem
from draplugin.logs import ChangeLogger
from draplugin.loops import Loop, why_failing
from draplugin.mps import closed_door
from draplugin.mps.clean_up import CleanUp
from draplugin.mps.control import ControlDaemon, remove_shm
from draplugin.mps.daemon_dir import DaemonDir, Request, Status, daemon_dirs
from draplugin.paths import NodePaths, unwritable
from draplugin.timing import wait_until

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_CHECK_SECONDS = 5
_START_SECONDS = 10
_RESTART_SECONDS = 2
_UNDO_SECONDS = 60
_STALLED_SECONDS = 60
_MOST_DAEMONS = 256


class Supervisor:
    def __init__(self, *, paths: NodePaths, shm: Path, shm_bytes: int, pod: str, clean_up: CleanUp) -> None:
        self._paths = paths
        self._shm = shm
        self._shm_bytes = shm_bytes
        self._pod = pod
        self._clean_up = clean_up
        self._is_draining = False
        self._children: dict[DaemonDir, subprocess.Popen[bytes]] = {}
        # By directory: when to set the limits again, or to start the daemon again.
        self._due: dict[DaemonDir, float] = {}
        # Each daemon has a thread to itself, so that one that hangs holds up no other.
        self._threads = ThreadPoolExecutor(_MOST_DAEMONS, "daemon")
        self._under_way: dict[DaemonDir, Future[None]] = {}
        self._last_round = time.monotonic()
        self._loop = Loop("supervising MPS control daemons", self._step)
        _make_private(shm)

    def run(self, wait_for_stop: Callable[[], object] | None) -> None:
        """Supervise until told to stop, then drain. With None, only drain."""
        self._is_draining = wait_for_stop is None
        self._loop.start()
        self._clean_up.loop.start()
        if wait_for_stop:
            wait_for_stop()
        self._is_draining = True
        # A daemon may be starting just now.
        began = time.monotonic()
        wait_until(lambda: self._last_round > began, _STALLED_SECONDS)
        wait(self._under_way.copy().values(), _STALLED_SECONDS)
        waiting = ChangeLogger(log)
        while ours := [home for home in daemon_dirs(self._paths.mps) if home.status().pod == self._pod]:
            claims = sorted({str(request.claim) for home in ours if (request := home.request())})
            waiting.say(f"staying until these claims have ended: {', '.join(claims)}", logging.INFO)
            time.sleep(1)
        wait_until(self._clean_up.is_done, _UNDO_SECONDS, interval=_ROUND_SECONDS)
        self._clean_up.loop.stop()
        self._loop.stop()
        log.info("leaving: no MPS control daemon runs in this pod")

    def will_be_restarted(self) -> bool:
        return not self._is_draining

    def why_not_ready(self) -> str | None:
        if time.monotonic() > self._last_round + _STALLED_SECONDS:
            return "the supervisor has stalled"
        return why_failing(_CHECK_SECONDS)

    def _step(self) -> float:
        # These are listed first, since each is made after its daemon's directory.
        shm_names, homes = os.listdir(self._shm), daemon_dirs(self._paths.mps)
        for name in set(shm_names) - {home.path.name for home in homes}:
            remove_shm(self._shm / name)
        for home, child in self._children.copy().items():
            if child.poll() is not None and home not in homes:
                del self._children[home]
        finished = [self._under_way.pop(home) for home, each in self._under_way.copy().items() if each.done()]
        for home in self._due.copy().keys() - {*homes, *self._under_way}:
            del self._due[home]
        for home in homes:
            if home not in self._under_way:
                self._under_way[home] = self._threads.submit(self._look_after, home)
        self._last_round = time.monotonic()
        for each in finished:
            each.result()
        return _ROUND_SECONDS

    def _look_after(self, home: DaemonDir) -> None:
        with home.locked() as is_locked:
            if is_locked and (request := home.request()):
                self._converge(ControlDaemon(home, self._shm / home.path.name, self._shm_bytes), request)

    def _converge(self, daemon: ControlDaemon, request: Request) -> None:
        home, status = daemon.home, daemon.home.status()
        is_ours, is_due = status.pod == self._pod, time.monotonic() > self._due.get(home, 0)
        # Its containers can remove that, and no new CUDA process would find the daemon.
        has_lost_socket = status.limits is not None and not daemon.is_listening()
        try:
            if request.has_ended:
                daemon.stop()
                remove_shm(daemon.shm)
                home.remove()
                log.info("stopped the MPS control daemon of claim %s", request.claim)
            elif daemon.has_died() or has_lost_socket or status.settings != request.settings:
                if (is_ours or not self._is_draining) and (is_due or status.limits is not None):
                    self._start(daemon, request, status)
            elif is_ours and is_due:
                self._check(daemon, request, status)
        except (Problem, OSError) as problem:
            if str(problem) != status.trouble:
                log.warning("the MPS control daemon of claim %s does not work: %s", request.claim, problem)
            home.write_status(replace(home.status(), trouble=str(problem)))

    def _start(self, daemon: ControlDaemon, request: Request, before: Status) -> None:
        # A reboot empties /dev/shm.
        deaths = before.deaths if daemon.shm.exists() else 0
        if daemon.shm.exists() and before.limits is not None and before.settings == request.settings:
            log.warning(
                "the MPS control daemon of claim %s has died; it last said %r", request.claim, daemon.last_output()
            )
            deaths += 1
        self._due.pop(daemon.home, None)
        daemon.stop()
        daemon.home.write_status(status := Status(self._pod, request.settings, None, before.trouble, deaths))
        self._children[daemon.home] = daemon.start(request)
        wait_until(lambda: daemon.is_listening() or daemon.has_died(), _START_SECONDS, interval=0.005)
        if daemon.has_died():
            closed_door.close(daemon.home)
            self._due[daemon.home] = time.monotonic() + _RESTART_SECONDS
            hint = "; this NVIDIA driver may be too old for multiUser" if request.settings.multi_user else ""
            raise Problem(f"it exited at once, saying {daemon.last_output()!r}{hint}")
        self._check(daemon, request, status)
        log.info("started an MPS control daemon for claim %s, on %s", request.claim, ", ".join(request.devices))

    def _check(self, daemon: ControlDaemon, request: Request, status: Status) -> None:
        """A daemon that does not answer is left running, since its server may still be at work."""
        self._due[daemon.home] = time.monotonic() + _CHECK_SECONDS
        # A container can change the limits, and reading them would not always show that, since the daemon rounds.
        limits = daemon.set_limits(request.settings)
        daemon.home.write_status(replace(status, limits=limits, trouble=""))
        daemon.trim_output()


def _make_private(directory: Path) -> None:
    """It is in /dev/shm, where any user of the host could have made it first."""
    try:
        directory.mkdir(exist_ok=True)
        if directory.is_symlink() or directory.stat().st_uid != os.geteuid():
            raise Problem(f"{directory} is a link, or belongs to another user: remove it")
        directory.chmod(0o700)
    except OSError as error:
        raise unwritable(directory, error, "--mps-shm-dir") from error
