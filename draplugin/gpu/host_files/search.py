"""Looks for files on the node, and notes each place that it relies on, so that a change there is noticed cheaply."""

import os
import stat
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from draplugin.gpu.host_files.root import Root

_ELF = b"\x7fELF"
# Of an ELF header, the bytes that give the word size and the processor.
_ELF_CLASS, _ELF_MACHINE = slice(4, 5), slice(18, 20)


class Search:
    """A candidate that cannot be used never ends a search: nodes collect leftovers of old drivers and containers."""

    def __init__(self) -> None:
        self.stamps: dict[str, tuple[int, ...]] = {}

    def rely_on(self, root: Root, path: str) -> None:
        local = str(root.local(path))
        self.stamps.setdefault(local, stamp(local))

    def first(self, root: Root, paths: Iterable[str], is_usable: Callable[[Path], object]) -> str | None:
        """The real path of the first that is there and can be used."""
        for found in filter(None, map(root.find, paths)):
            if is_usable(root.local(found)):
                self.rely_on(root, found)
                return found
        return None


def stamp(path: str) -> tuple[int, ...]:
    """Changes when the file is replaced, appears or goes."""
    try:
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and not status.st_size:
            return (hash(Path(path).read_bytes()),)  # A file of /proc shows a change only in what it says.
    except OSError:
        return ()
    # A device's times change with use.
    changed = 0 if stat.S_ISCHR(status.st_mode) else status.st_mtime_ns
    return status.st_dev, status.st_ino, status.st_rdev, changed


def has_content(file: Path) -> bool:
    """False for the empty files and directories that container runtimes leave behind as mount points."""
    return bool(_header(file))


def is_program(file: Path) -> bool:
    return has_content(file) and os.access(file, os.X_OK)


def is_elf(file: Path) -> bool:
    return _header(file).startswith(_ELF)


def may_load(library: Path) -> bool:
    """False for a library of another word size or processor, which a driver installs beside its own."""
    theirs, ours = _header(library), _header(Path(sys.executable))
    if not theirs.startswith(_ELF):
        return bool(theirs)
    return all(theirs[field] in (b"", ours[field]) for field in (_ELF_CLASS, _ELF_MACHINE))


def _header(file: Path) -> bytes:
    try:
        if not file.is_file():  # Opening a FIFO would hang.
            return b""
        with open(file, "rb") as opened:
            return opened.read(_ELF_MACHINE.stop)
    except OSError:
        return b""
