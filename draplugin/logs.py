"""Logs of one line an event. Names and errors come from the cluster, so they are never trusted as markup."""

import atexit
import logging
import os
import queue
import threading
from contextlib import suppress

_BACKLOG_LINES = 10_000
_STDERR = 2


def printable(text: str) -> str:
    """Spell out line breaks and terminal escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class _NeverWaits(logging.Handler):
    """Drops lines rather than wait for a runtime that has stopped reading: a release waits behind nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_BACKLOG_LINES)
        self._writer = threading.Thread(target=self._write, name="logs", daemon=True)
        self._writer.start()
        atexit.register(self._finish)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):
                os.write(_STDERR, f"{line}\n".encode(errors="replace"))

    def _finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(timeout=1)


def configure() -> None:
    handler = _NeverWaits()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("urllib3").setLevel(logging.ERROR)


class Notice:
    """Logs a state when it changes, so that a loop can report on every round and still be quiet at rest."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._last: str | None = None

    def say(self, message: str | None, level: int = logging.WARNING, *, traceback: bool = False) -> None:
        if message and message != self._last:
            self._log.log(level, "%s", message, exc_info=traceback)
        self._last = message
