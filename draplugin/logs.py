"""Logging, one line per event. Names and errors come from the cluster, so control characters in them are escaped."""

import atexit
import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

_BACKLOG_LINES = 10_000
_MOST_CHARACTERS = 4000
# The writer waits this long, so that the call that logged a line is answered first.
_GATHER_SECONDS = 0.05
_STDERR = 2


def printable(text: str) -> str:
    """Spell out line breaks and terminal escapes."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class JsonLine(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "process": self._process,
            "message": record.getMessage()[:_MOST_CHARACTERS],
        }
        # A Claim among the arguments adds its name and UID as fields.
        for argument in record.args or ():
            entry |= getattr(argument, "log_fields", {})
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _NeverWaits(logging.Handler):
    """Drops lines rather than wait for a disk or a container runtime, since an unprepare must never wait."""

    def __init__(self, formatter: logging.Formatter, write: Callable[[bytes], object]) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self._sink = write
        self._backlog: deque[logging.LogRecord] = deque(maxlen=_BACKLOG_LINES)
        self._news = threading.Event()
        self._finished = False
        self._writer = threading.Thread(target=self._write, name="logs", daemon=True)
        self._writer.start()
        atexit.register(self._finish)

    def emit(self, record: logging.LogRecord) -> None:
        self._backlog.append(record)
        if not self._news.is_set():
            self._news.set()

    def _write(self) -> None:
        while self._news.wait():
            time.sleep(_GATHER_SECONDS)
            self._news.clear()
            finished = self._finished
            if lines := [self._line(self._backlog.popleft()) + "\n" for _ in range(len(self._backlog))]:
                with suppress(Exception):  # There is nowhere left to report it, and this thread must go on.
                    self._sink("".join(lines).encode(errors="replace"))
            if finished:
                return

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return self.format(record)
        except Exception as error:
            message = f"cannot format the log line of {record.pathname}:{record.lineno} ({type(error).__name__})"
            return self.format(logging.makeLogRecord({"msg": message, "levelname": "ERROR"}))

    def _finish(self) -> None:
        self._finished = True
        self._news.set()
        self._writer.join(timeout=1)


def _to_stderr(lines: bytes) -> None:
    while lines:
        lines = lines[os.write(_STDERR, lines) :]


def configure(process: str, *, as_json: bool = False) -> None:
    formatter = JsonLine(process) if as_json else _OneLine("%(asctime)s %(levelname)s %(message)s")
    if not logging.root.handlers:
        logging.basicConfig(level=logging.INFO, handlers=[_NeverWaits(formatter, _to_stderr)])
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # No line shows them.
    logging.getLogger("urllib3").setLevel(logging.ERROR)


def show_from(level: str) -> None:
    """For standard error. A line with a reason code is shown at any level, since `doctor` and `why` read those."""
    least = logging.getLevelNamesMapping()[level.upper()]
    # Only our own, since a library's debug lines may have tokens in them.
    logging.getLogger(__package__).setLevel(min(logging.INFO, least))
    for handler in logging.root.handlers:
        if isinstance(handler, _NeverWaits) and not handler.name:
            handler.filters = [lambda record: record.levelno >= least or "[reason=" in f"{record.msg}{record.args}"]


def also_write(process: str, write: Callable[[bytes], object]) -> None:
    handler = _NeverWaits(JsonLine(process), write)
    handler.name = process
    handler.setLevel(logging.INFO)
    logging.root.addHandler(handler)


class ChangeLogger:
    """Logs a state when it changes, so that a loop can report on every round and still be quiet at rest."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._last: str | None = None

    def say(self, message: str | None, level: int = logging.WARNING, *, traceback: bool = False) -> None:
        if message and message != self._last:
            self._log.log(level, "%s", message, exc_info=traceback)
        self._last = message
