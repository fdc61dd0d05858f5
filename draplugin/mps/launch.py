"""Becomes a control daemon, in a mount namespace of its own, whose mounts therefore end with it.

python -m draplugin.mps.launch SHM_DIRECTORY, in the daemon's directory
"""

import os
import stat
import sys
from pathlib import Path

from draplugin.gpu.mounts import BIND, NOSYMFOLLOW, RECURSIVE, REMOUNT, SLAVE, mount, new_namespace
from draplugin.mps.daemon_dir import CONTROL, PID_FILE, PIPE_DIRECTORY, DaemonDir

# Where the daemon has its directory. A server runs as its clients' user, who may not enter the kubelet's.
_HOME = Path("/mnt")
_BASIC_NODES = (("/dev/null", 1, 3), ("/dev/zero", 1, 5), ("/dev/random", 1, 8), ("/dev/urandom", 1, 9))


def _share_with_containers(source: Path, target: Path) -> None:
    """They can write there, so the daemon, which is root, follows no link in it (from Linux 5.10 on)."""
    target.mkdir(exist_ok=True)
    mount(source, target, BIND)
    mount("", target, REMOUNT | BIND | NOSYMFOLLOW)


def main(shm: str) -> None:
    Path(PID_FILE).write_text(str(os.getpid()))
    request = DaemonDir(Path.cwd()).request()
    assert request
    new_namespace()
    # As a slave, the namespace does not keep other pods' volumes mounted after they have gone.
    mount("", "/", RECURSIVE | SLAVE)
    mount(".", _HOME, BIND)

    # The container's own /dev lacks the nodes that were made after it started, and has those of other claims' GPUs.
    mount("tmpfs", _HOME / "dev", 0, "tmpfs")
    for path, major, minor in (*_BASIC_NODES, *request.settings.device_nodes):
        node = _HOME / path.lstrip("/")
        node.parent.mkdir(exist_ok=True)
        os.mknod(node, stat.S_IFCHR, os.makedev(major, minor))
        node.chmod(0o666)
    _share_with_containers(Path(shm), _HOME / "dev/shm")
    mount(_HOME / "dev", "/dev", BIND | RECURSIVE)
    _share_with_containers(_HOME / "pipe", Path(PIPE_DIRECTORY))

    environment = {
        "PATH": f"{_HOME}/bin:/usr/bin:/bin",
        "LD_LIBRARY_PATH": f"{_HOME}/lib",
        "CUDA_VISIBLE_DEVICES": ",".join(request.settings.uuids),
        "CUDA_MPS_PIPE_DIRECTORY": PIPE_DIRECTORY,
        "CUDA_MPS_LOG_DIRECTORY": f"{_HOME}/log",
    }
    # These hold from its first moment, before the supervisor has set them and read them back.
    if percentage := request.settings.thread_percentage:
        environment["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(percentage)
    if limits := [f"{device}={mib}M" for device, mib in enumerate(request.settings.memory_limits) if mib]:
        environment["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = ",".join(limits)
    Path(PIPE_DIRECTORY, "control").unlink(missing_ok=True)
    program = str(_HOME / CONTROL)
    os.execve(program, [program, "-f", *(["-M"] if request.settings.multi_user else [])], environment)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
