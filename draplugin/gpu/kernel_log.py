"""Reads XIDs from the kernel's log, which unlike NVML also has those that came while nobody was listening."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from draplugin.gpu.model import Event, EventKind
from draplugin.logs import ChangeLogger

log = logging.getLogger(__name__)

# Priorities below 8 are the kernel's own, which user space cannot write.
_RECORD = re.compile(r"[0-7],(\d+),(\d+),[^;]*;(NVRM: .*)")
# It ends before the process's name, which the workload chooses. The kernel escapes any newline in that.
_XID = re.compile(
    r"NVRM: Xid \((?:PCI:)?([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})(?: GPU-I:(\d+)(?: GPU-CI:\d+)?)?\): (\d+),"
)
_MODULE_LOADED = "NVRM: loading NVIDIA UNIX "
_RECORD_BYTES = 8192


@dataclass(frozen=True)
class LoggedXid:
    sequence: int
    seconds_after_boot: float
    pci_bus_id: str
    event: Event


class KernelLog:
    """One thread at a time may use it."""

    def __init__(self, path: Path, after: int) -> None:
        """Records up to the sequence number `after` have been dealt with."""
        self._path = path
        self._descriptor: int | None = None
        self._unfinished = b""
        self._trouble = ChangeLogger(log)
        self._after = after
        # Each XID counts once for a GPU, however often it came, so a storm cannot make this grow.
        self._backlog: dict[tuple[str, Event], LoggedXid] = {}

    def read(self) -> None:
        """Call this often even if nobody can take the XIDs yet, since the kernel overwrites its oldest records."""
        for record in filter(None, map(_RECORD.match, self._lines())):
            sequence, text = int(record[1]), record[3]
            if text.startswith(_MODULE_LOADED):
                self._backlog.clear()  # Every GPU has been started anew.
            elif sequence > self._after and (xid := _XID.match(text)):
                event = Event(EventKind.XID, int(xid[3]), int(xid[2]) if xid[2] else None)
                self._backlog[xid[1], event] = LoggedXid(sequence, int(record[2]) / 1e6, f"{xid[1]}.0", event)

    def take(self) -> list[LoggedXid]:
        """Those that have not been taken yet, in the order in which each first came."""
        self.read()
        xids, self._backlog = list(self._backlog.values()), {}
        return xids

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _lines(self) -> Iterator[str]:
        while chunk := self._next_chunk():
            *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
            yield from (line.decode(errors="replace") for line in lines)

    def _next_chunk(self) -> bytes:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            return os.read(self._descriptor, _RECORD_BYTES)
        except BlockingIOError:
            return b""
        except BrokenPipeError:
            self._trouble.say("the kernel has overwritten a part of its log before we read it")
            return b"\n"
        except OSError as error:
            self._trouble.say(f"cannot read {self._path} ({error.strerror}), so XIDs come only from NVML")
            return b""
