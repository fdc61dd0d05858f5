"""A hold is an empty file that says "the kubelet has asked to prepare this claim, and has not unprepared it".

It does not say that the prepare succeeded. Removing it is all that an unprepare has to do to free the claim's devices.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from draplugin.claims.model import is_uid
from draplugin.errors import Problem
from draplugin.storage import clock
from draplugin.storage.safe_dir import SafeDir

_SUFFIX = ".hold"


class Unprepared(Problem):
    def __init__(self) -> None:
        super().__init__("the claim was released while it was being prepared")


@dataclass(frozen=True)
class OpenHold:
    """One particular hold. It counts as gone even if the claim has been given a new hold since."""

    descriptor: int
    stamp: int

    def is_gone(self) -> bool:
        return os.fstat(self.descriptor).st_nlink == 0


@dataclass(frozen=True)
class Holds:
    folder: SafeDir

    def make(self, uid: str) -> None:
        try:
            hold = self.folder.open(uid + _SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return
        try:
            # The time distinguishes this hold from the claim's next one. The kernel's timestamps are too coarse.
            now = clock.now_ns()
            os.utime(hold, ns=(now, now))
        finally:
            os.close(hold)

    @contextmanager
    def opened(self, uid: str) -> Iterator[OpenHold]:
        try:
            descriptor = self.folder.open(uid + _SUFFIX)
        except FileNotFoundError:
            raise Unprepared from None
        try:
            yield OpenHold(descriptor, os.fstat(descriptor).st_mtime_ns)
        finally:
            os.close(descriptor)

    def stamp(self, uid: str) -> int | None:
        """When the hold was made, in nanoseconds on the steady clock; None if there is none."""
        status = self.folder.stat(uid + _SUFFIX)
        return status.st_mtime_ns if status else None

    def has(self, uid: str) -> bool:
        return self.stamp(uid) is not None

    def uids(self) -> set[str]:
        return set(filter(is_uid, self.folder.names(suffix=_SUFFIX)))

    def remove(self, uid: str) -> None:
        self.folder.remove(uid + _SUFFIX)
