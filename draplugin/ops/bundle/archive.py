"""What goes into a bundle, and its .tar.gz, which only its owner can read, and which is there whole or not at all."""

import io
import json
import os
import shutil
import stat
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self
from urllib.parse import quote

from draplugin.errors import Problem


@dataclass(frozen=True)
class File:
    # Its directories and its name, which may come from the cluster.
    path: tuple[str, ...]
    text: str

    @classmethod
    def of_json(cls, path: tuple[str, ...], body: object) -> Self:
        return cls(path, json.dumps(body, indent=2) + "\n")


@dataclass(frozen=True)
class Gap:
    """Something that could not be collected."""

    what: str
    why: str

    def __str__(self) -> str:
        return f"{self.what}: {self.why}"


Part = File | Gap


def check_target(target: Path, *, overwrite: bool) -> None:
    with _explaining(target), suppress(FileNotFoundError):
        if not stat.S_ISREG(target.lstat().st_mode):
            raise Problem(f"{target} is there, and is not a plain file: give -o another name")
        if not overwrite:
            raise FileExistsError


def write_archive(target: Path, directory: str, files: Iterable[File], *, overwrite: bool) -> None:
    """It unpacks into `directory`. Each file is written as it arrives, so a fleet's logs need not fit in memory."""
    check_target(target, overwrite=overwrite)
    # This file has no name, so nothing is left of it even if the process is killed.
    with _explaining(target), tempfile.TemporaryFile(dir=target.parent) as unnamed:
        with tarfile.open(f"{directory}.tar", "w:gz", unnamed, compresslevel=6) as archive:
            for file in files:
                data = file.text.encode(errors="backslashreplace")
                member = tarfile.TarInfo("/".join(map(_safe_name, (directory, *file.path))))
                member.size, member.mtime, member.mode = len(data), int(time.time()), 0o600
                archive.addfile(member, io.BytesIO(data))
        _publish(unnamed, target, overwrite=overwrite)


def _safe_name(name: str) -> str:
    """One step of a path, whatever is in it."""
    quoted = quote(name, safe="", errors="backslashreplace")
    return quoted if quoted.strip(".") else f"_{quoted}"


def _publish(content: IO[bytes], target: Path, *, overwrite: bool) -> None:
    descriptor, scratch = tempfile.mkstemp(dir=target.parent, prefix=".draplugin-bundle-")
    try:
        with open(descriptor, "wb") as copy:
            content.seek(0)
            shutil.copyfileobj(content, copy)
            copy.flush()
            os.fsync(descriptor)
        if not overwrite:
            # Another file may have got the name meanwhile. Not every file system has the links that would do this.
            target.touch(0o600, exist_ok=False)
        os.replace(scratch, target)
    finally:
        Path(scratch).unlink(missing_ok=True)


@contextmanager
def _explaining(target: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise Problem(f"{target} exists: give -o another name, or --force to replace it") from error
    except OSError as error:
        raise Problem(f"cannot write {target} ({error.strerror}): check -o") from error
