"""The system calls for mounts, which Python's standard library lacks."""

import ctypes
import os
from pathlib import Path

NOSUID, NODEV, REMOUNT, NOSYMFOLLOW, BIND, RECURSIVE, SLAVE = 0x2, 0x4, 0x20, 0x100, 0x1000, 0x4000, 0x80000
_CLONE_NEWNS, _DETACH = 0x20000, 0x2
_libc = ctypes.CDLL(None, use_errno=True)


def new_namespace() -> None:
    _check(_libc.unshare(_CLONE_NEWNS), "make a mount namespace")


def mount(source: Path | str, target: Path | str, flags: int, kind: str = "", options: str = "") -> None:
    arguments = (kind.encode() or None, ctypes.c_ulong(flags), options.encode() or None)
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), *arguments), f"mount {target}")


def unmount(target: Path) -> None:
    _check(_libc.umount2(os.fsencode(target), _DETACH), f"unmount {target}")


def _check(result: int, doing: str) -> None:
    if result:
        raise OSError(f"cannot {doing} ({os.strerror(ctypes.get_errno())}): run the pod privileged")
