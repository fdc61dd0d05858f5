"""A log of bounded size, as lines of JSON, to which several processes may append. It outlives their pods."""

import fcntl
import json
import os
from contextlib import suppress
from dataclasses import dataclass

from draplugin.storage.safe_dir import SafeDir


@dataclass(frozen=True)
class Journal:
    folder: SafeDir
    # For each of its two files.
    limit: int = 2 << 20
    name: str = "journal"
    durable: bool = False

    @property
    def _current(self) -> str:
        return f"{self.name}.jsonl"

    @property
    def _previous(self) -> str:
        return f"{self.name}.1.jsonl"

    def append(self, lines: bytes) -> None:
        file = self.folder.open(self._current, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        try:
            size = os.fstat(file).st_size
            is_cut = size and os.pread(file, 1, size - 1) != b"\n"
            os.write(file, b"\n" + lines if is_cut else lines)
            if self.durable:
                os.fsync(file)
            if size + len(lines) > self.limit:
                # Of two processes that find it full, only one may rotate it.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if (current := self.folder.stat(self._current)) and os.path.samestat(current, os.fstat(file)):
                    self.folder.rename(self._current, self._previous)
        finally:
            os.close(file)

    def entries(self) -> list[dict[str, str]]:
        """In the order of writing. A line that a crash or a full disk has cut is left out."""
        entries = []
        for name in (self._previous, self._current):
            with suppress(FileNotFoundError):
                for line in self.folder.read(name).splitlines():
                    with suppress(ValueError, AttributeError, RecursionError):
                        entries.append({key: str(value) for key, value in json.loads(line).items()})
        return entries
