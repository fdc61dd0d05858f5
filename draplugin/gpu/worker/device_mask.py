"""Hides GPUs from this process.

NVML opens every GPU that it can when it starts, and an open GPU can neither be reset nor change its MIG mode. With its
flag for not opening GPUs, NVML finds none at all. But it does skip a device node that it may not open.
"""

import ctypes
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

_CLONE_NEWNS = 0x20000
_MS_NODEV, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x4, 0x20, 0x1000, 0x4000, 0x80000


@contextmanager
def only_minors(minors: Collection[int], directory: Path = Path("/dev")) -> Iterator[None]:
    """Mounts the other GPUs' nodes over themselves with `nodev`, in a mount namespace of this thread's own."""
    libc = ctypes.CDLL(None, use_errno=True)
    wanted = {f"nvidia{minor}" for minor in minors}
    others = [bytes(node) for node in directory.glob("nvidia[0-9]*") if node.name not in wanted]

    def check(status: int) -> None:
        if status:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def mount(source: bytes | None, target: bytes, flags: int) -> None:
        check(libc.mount(source, target, None, ctypes.c_ulong(flags), None))

    if others:
        check(libc.unshare(_CLONE_NEWNS))
        # Our mounts must reach nobody, while the host's unmounts must still reach us.
        mount(None, b"/", _MS_REC | _MS_SLAVE)
    hidden = []
    try:
        for node in others:
            mount(node, node, _MS_BIND)
            hidden.append(node)
            mount(None, node, _MS_REMOUNT | _MS_BIND | _MS_NODEV)
        yield
    finally:
        for node in hidden:
            libc.umount(node)
