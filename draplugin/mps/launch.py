"""Becomes a control daemon, in a mount namespace of its own, whose mounts therefore end with it.

python -m draplugin.mps.launch SHM_DIRECTORY, in the daemon's directory
"""

import ctypes
import os
import stat
import sys
from pathlib import Path

from draplugin.mps.daemon_dir import CONTROL, PID_FILE, PIPE_DIRECTORY, DaemonDir

# Where the daemon has its directory. A server runs as its clients' user, who may not enter the kubelet's.
_HOME = Path("/mnt")
_BASIC_NODES = (("/dev/null", 1, 3), ("/dev/zero", 1, 5), ("/dev/random", 1, 8), ("/dev/urandom", 1, 9))
_CLONE_NEWNS = 0x20000
_REMOUNT, _NOSYMFOLLOW, _BIND, _RECURSIVE, _SLAVE = 0x20, 0x100, 0x1000, 0x4000, 0x80000

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, doing: str) -> None:
    if result:
        sys.exit(f"cannot {doing} ({os.strerror(ctypes.get_errno())}): run the MPS pod privileged")


def _mount(source: Path | str, target: Path | str, flags: int, kind: bytes | None = None) -> None:
    result = _libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)
    _check(result, f"mount {target}")


def _share_with_containers(source: Path, target: Path) -> None:
    """They can write there, so the daemon, which is root, follows no link in it (from Linux 5.10 on)."""
    target.mkdir(exist_ok=True)
    _mount(source, target, _BIND)
    _mount("", target, _REMOUNT | _BIND | _NOSYMFOLLOW)


def main(shm: str) -> None:
    Path(PID_FILE).write_text(str(os.getpid()))
    request = DaemonDir(Path.cwd()).request()
    assert request
    _check(_libc.unshare(_CLONE_NEWNS), "make a mount namespace")
    # As a slave, the namespace does not keep other pods' volumes mounted after they have gone.
    _mount("", "/", _RECURSIVE | _SLAVE)
    _mount(".", _HOME, _BIND)

    # The container's own /dev lacks the nodes that were made after it started, and has those of other claims' GPUs.
    _mount("tmpfs", _HOME / "dev", 0, b"tmpfs")
    for path, major, minor in (*_BASIC_NODES, *request.settings.device_nodes):
        node = _HOME / path.lstrip("/")
        node.parent.mkdir(exist_ok=True)
        os.mknod(node, stat.S_IFCHR, os.makedev(major, minor))
        node.chmod(0o666)
    _share_with_containers(Path(shm), _HOME / "dev/shm")
    _mount(_HOME / "dev", "/dev", _BIND | _RECURSIVE)
    _share_with_containers(_HOME / "pipe", Path(PIPE_DIRECTORY))

    environment = {
        "PATH": f"{_HOME}/bin:/usr/bin:/bin",
        "LD_LIBRARY_PATH": f"{_HOME}/lib",
        "CUDA_VISIBLE_DEVICES": ",".join(request.settings.uuids),
        "CUDA_MPS_PIPE_DIRECTORY": PIPE_DIRECTORY,
        "CUDA_MPS_LOG_DIRECTORY": f"{_HOME}/log",
    }
    program = str(_HOME / CONTROL)
    os.execve(program, [program, "-f", *["-M"] * request.settings.multi_user], environment)


if __name__ == "__main__":
    main(*sys.argv[1:])
