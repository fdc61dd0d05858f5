"""File operations inside one directory that never follow a link.

The unprivileged shim and the privileged driver share directories. Going through here keeps a link planted
by one from making the other read, write or delete somewhere else.
"""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_MAX_FILE_BYTES = 4 << 20
_SCRATCH = ".new"


@dataclass(frozen=True)
class SafeDir:
    path: Path

    def descriptor(self) -> int:
        return os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)

    def _inside(self) -> "_Closing":
        return _Closing(self.descriptor())

    def names(self, prefix: str = "", suffix: str = "") -> list[str]:
        """What stands between `prefix` and `suffix`, for each file that has both."""
        with suppress(FileNotFoundError), self._inside() as directory:
            return [
                name.removeprefix(prefix).removesuffix(suffix)
                for name in os.listdir(directory)
                if name.startswith(prefix) and name.endswith(suffix)
            ]
        return []

    def open(self, name: str, flags: int = os.O_RDONLY, mode: int = 0o600) -> int:
        with self._inside() as directory:
            # Without O_NONBLOCK, a FIFO in a file's place would hang the caller.
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=directory)

    def stat(self, name: str) -> os.stat_result | None:
        with suppress(FileNotFoundError), self._inside() as directory:
            return os.stat(name, dir_fd=directory, follow_symlinks=False)
        return None

    def read(self, name: str) -> bytes:
        file = self.open(name)
        try:
            return os.read(file, min(os.fstat(file).st_size, _MAX_FILE_BYTES))
        finally:
            os.close(file)

    def write(self, name: str, content: bytes, *, durable: bool | Literal["soon"], mode: int = 0o600) -> None:
        """Replace a file, all or nothing. Each name may have only one writer at a time.

        With "soon" the disk starts on it, and the caller goes on and calls `sync` later. A loss of power before then
        can leave the file empty, so it must replace nothing that matters.
        """
        scratch, flags = name + _SCRATCH, os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with self._inside() as directory:
            try:
                try:
                    descriptor = os.open(scratch, flags, mode, dir_fd=directory)
                except FileExistsError:
                    os.unlink(scratch, dir_fd=directory)
                    descriptor = os.open(scratch, flags, mode, dir_fd=directory)
                with _Closing(descriptor):
                    while content:
                        content = content[os.write(descriptor, content) :]
                    if durable is True:
                        os.fsync(descriptor)
                    elif durable and sys.platform == "linux":
                        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)  # This starts the write-back.
                os.replace(scratch, name, src_dir_fd=directory, dst_dir_fd=directory)
            except OSError:
                with suppress(OSError):
                    os.unlink(scratch, dir_fd=directory)
                raise
            if durable is True:
                os.fsync(directory)

    def sync(self, name: str) -> None:
        with _Closing(self.open(name)) as file, self._inside() as directory:
            os.fsync(file)
            os.fsync(directory)

    def overwrite(self, name: str, content: bytes) -> None:
        """Replace the start of a file in place, which takes no free space and is not atomic."""
        with _Closing(self.open(name, os.O_WRONLY)) as file:
            while content:
                content = content[os.write(file, content) :]
            os.fsync(file)
        with suppress(OSError):
            os.utime(self.path, follow_symlinks=False)  # Readers watch the directory for changes.

    def remove_unfinished(self, prefix: str = "") -> None:
        """Remove what crashed writers left. Only safe while nobody writes."""
        for name in self.names(prefix, _SCRATCH):
            self.remove(prefix + name + _SCRATCH)

    def rename(self, old: str, new: str) -> None:
        with self._inside() as directory:
            os.replace(old, new, src_dir_fd=directory, dst_dir_fd=directory)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._inside() as directory:
            os.unlink(name, dir_fd=directory)

    def link(self, name: str, target: str) -> None:
        with self._inside() as directory:
            os.symlink(target, name, dir_fd=directory)

    def target(self, name: str) -> str | None:
        with suppress(OSError), self._inside() as directory:
            return os.readlink(name, dir_fd=directory)
        return None


class _Closing(int):
    """Closes a descriptor after a `with`. A prepare needs a dozen, and `contextmanager` would be slower."""

    def __enter__(self) -> int:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self)
