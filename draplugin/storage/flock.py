"""File locks. They show that a process is alive, since the kernel drops them when it dies, and they need no disk space.

Python opens every descriptor close-on-exec, so no child process keeps a lock alive.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import wait_until


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(folder: SafeDir, name: str, *, wait: bool = False, shared: bool = False) -> bool:
    """Whether some process has this file locked, alone or `shared`. With `wait`, return only once none has."""
    try:
        descriptor = folder.open(name)
    except FileNotFoundError:
        return False
    try:
        if wait:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return not try_lock(descriptor, fcntl.LOCK_EX if shared else fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def try_lock_dir(folder: SafeDir) -> int | None:
    """A descriptor that keeps the lock until it is closed; None if another process has the lock."""
    descriptor = folder.descriptor()
    if try_lock(descriptor):
        return descriptor
    os.close(descriptor)
    return None


@contextmanager
def dir_lock(folder: SafeDir) -> Iterator[None]:
    """Exclude other processes. After 2 s it goes on without the lock, since the holder may be frozen for ever."""
    descriptor = folder.descriptor()
    try:
        wait_until(lambda: try_lock(descriptor), seconds=2, interval=0.005)
        yield
    finally:
        os.close(descriptor)
