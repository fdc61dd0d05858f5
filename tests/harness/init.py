"""The first process of a test node. It walls the node in, and keeps its daemons running.

It runs in new mount, network, PID, UTS and cgroup namespaces, with no route out. Killing it ends everything.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from tests.harness import cgroups

# The kubelet sets these for the whole machine, so it is given copies.
SYSCTLS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
)
DEVICES = "null zero full random urandom tty ptmx kmsg net fd stdin stdout stderr".split()  # noqa: SIM905


def sh(line, *paths):
    subprocess.run([*shlex.split(line), *paths], check=True)


def wall_in(home, name):
    Path("/proc/sys/kernel/hostname").write_text(name)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    sh("ip link set lo up")
    sh("mount -t tmpfs tmpfs /run")
    mount_dev()
    sh("mount --rbind", home / "var", "/var")
    mount_cgroups()
    # A user namespace may mount /proc only while there is one with nothing mounted over its files.
    sh("mount --mkdir -t proc proc /run/proc")
    for sysctl in SYSCTLS:
        copy = Path("/run", sysctl.replace("/", "."))
        copy.write_text(Path("/proc/sys", sysctl).read_text())
        sh("mount --bind", copy, f"/proc/sys/{sysctl}")
    sh("mount --bind", home / "boot_id", "/proc/sys/kernel/random/boot_id")
    # Kernel modules are the whole machine's.
    if (modprobe := Path("/sbin/modprobe")).exists():
        sh("mount --bind /bin/false", modprobe)
    sh("mount --make-rshared /")


def mount_dev():
    """One of its own, so that a device node that is made on the node does not appear on the machine."""
    (new := Path("/run/dev")).mkdir()
    sh("mount -t tmpfs -o mode=755 tmpfs", new)
    sh("cp --archive", *filter(os.path.lexists, (f"/dev/{name}" for name in DEVICES)), new)
    sh("mkdir", new / "pts", new / "shm")
    sh("mount --move", new, "/dev")
    sh("mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts")
    sh("mount -t tmpfs tmpfs /dev/shm")


def mount_cgroups():
    """Again, from inside the namespace, so that the cluster's own cgroups appear as the root."""
    unified, kinds = cgroups.is_unified(), [kind for kind, _ in cgroups.hierarchies() if kind]
    sh("umount --lazy", cgroups.ROOT)
    if unified:
        sh("mount -t cgroup2 cgroup2", cgroups.ROOT)
        (leaf := cgroups.ROOT / "daemons").mkdir(exist_ok=True)
        (leaf / "cgroup.procs").write_text("0")
        for controller in (cgroups.ROOT / "cgroup.controllers").read_text().split():
            (cgroups.ROOT / "cgroup.subtree_control").write_text(f"+{controller}")
        return
    sh("mount -t tmpfs tmpfs", cgroups.ROOT)
    for kind in kinds:
        (directory := cgroups.ROOT / kind.removeprefix("name=")).mkdir()
        sh(f"mount -t cgroup -o {'none,' if kind.startswith('name=') else ''}{kind} cgroup", directory)
        for alias in kind.split(",") if "," in kind else []:
            (cgroups.ROOT / alias).symlink_to(kind)


def supervise(home):
    """Start each daemon that is not running, unless a test has switched it off. Reap every orphan."""
    names, running = list(json.loads((home / "daemons.json").read_text())), {}
    while True:
        for name in names:
            if name not in running.values() and not (home / f"{name}.off").exists():
                command = json.loads((home / "daemons.json").read_text())[name]
                log = (
                    os.POSIX_SPAWN_OPEN,
                    1,
                    home / f"{name}.log",
                    os.O_WRONLY | os.O_CREAT | os.O_APPEND,
                    0o644,
                )
                pid = os.posix_spawnp(command[0], command, os.environ, file_actions=[log, (os.POSIX_SPAWN_DUP2, 1, 2)])
                running[pid] = name
                (home / f"{name}.pid").write_text(str(pid))
        time.sleep(0.1)
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            if name := running.pop(pid, None):
                (home / f"{name}.pid").unlink()


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("This must be the first process of its own namespaces.")
    os.chdir(sys.argv[1])
    wall_in(Path.cwd(), sys.argv[2])
    supervise(Path.cwd())
