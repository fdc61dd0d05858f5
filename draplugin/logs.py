"""Logs of one line an event. Names and errors come from the cluster, so they are never trusted as markup."""

import logging


def printable(text: str) -> str:
    """Spell out line breaks and terminal escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def configure() -> None:
    handler = logging.StreamHandler()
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
