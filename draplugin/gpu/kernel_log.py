"""Reads XIDs from the kernel's log, which unlike NVML also has those that came while nobody was listening."""

import logging
import math
import os
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from draplugin.gpu.model import Event, EventKind
from draplugin.logs import ChangeLogger

log = logging.getLogger(__name__)

# Priorities below 8 are the kernel's own, which user space cannot write.
_RECORD = re.compile(r"[0-7],(\d+),(\d+),[^;]*;((?:NVRM: |nvidia-nvswitch).*)")
_ADDRESS = r"([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})"
# It ends before the process's name, which the workload chooses. The kernel escapes any newline in that.
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}(?: GPU-I:(\d+)(?: GPU-CI:\d+)?)?\): (\d+),")
# The same fault as XID 79, in two wordings that can come without it.
_FALLEN_OFF = re.compile(rf"NVRM: (?:The NVIDIA )?GPU {_ADDRESS}\.0(?:: GPU has |\\x0aNVRM: .*)fallen off the bus")
# A name has 15 bytes at most, each of which the kernel may escape. One with a comma is cut short.
_PROCESS = re.compile(r" pid=(\d{1,7})\b(?:, name=([^,]{0,60}))?")
# Further lines repeat the number, with none of these words.
_SXID = re.compile(rf"nvidia-nvswitch\d+: SXid \(PCI:{_ADDRESS}\.\d\): (\d+), (Fatal|Non-fatal|Correctable)\b")
# In place of an address, since every GPU is wired to every NVSwitch.
NVSWITCHES = "nvswitch"
_MODULE_LOADED = "NVRM: loading NVIDIA UNIX "
_RECORD_BYTES = 8192


@dataclass(frozen=True)
class LoggedXid:
    seconds_after_boot: float
    pci_bus_id: str
    event: Event
    # The process that caused it, if the NVIDIA driver has told. Its name is the workload's choice.
    pid: int | None = None
    process: str = ""


@dataclass(frozen=True)
class Bookmark:
    """Where a driver has left off: records up to `sequence` have been read, and `backlog` was left of them."""

    boot_id: str = ""
    sequence: int = -1
    backlog: tuple[LoggedXid, ...] = ()


def _xid_in(text: str) -> tuple[str, Event] | None:
    if xid := _XID.match(text):
        return f"{xid[1]}.0", Event(EventKind.XID, int(xid[3]), int(xid[2]) if xid[2] else None)
    if fallen := _FALLEN_OFF.match(text):
        return f"{fallen[1]}.0", Event(EventKind.XID, 79)
    if sxid := _SXID.match(text):
        return NVSWITCHES, Event(EventKind.FATAL_SXID if sxid[3] == "Fatal" else EventKind.SXID, int(sxid[2]))
    return None


def _process_in(text: str) -> tuple[int, str] | None:
    process = (xid := _XID.match(text)) and _PROCESS.match(text, xid.end())
    return (int(process[1]), re.sub(r"[^ -~]", "?", process[2] or "")) if process else None


class KernelLog:
    """One thread at a time may use it."""

    def __init__(self, path: Path, bookmark: Bookmark) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._unfinished = b""
        self._trouble = ChangeLogger(log)
        self._boot_id = bookmark.boot_id
        self._position = bookmark.sequence
        # Each XID counts once for a GPU, however often it came, so a storm cannot make this grow.
        self._backlog = {(xid.pci_bus_id, xid.event): xid for xid in bookmark.backlog}

    @property
    def backlog(self) -> list[LoggedXid]:
        """Those that have been read and not taken, in the order in which each first came."""
        return list(self._backlog.values())

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def bookmark(self) -> Bookmark:
        return Bookmark(self._boot_id, self._position, tuple(self.backlog))

    def read(self) -> None:
        """Call this often even if nobody can take the XIDs yet, since the kernel overwrites its oldest records."""
        for record in filter(None, map(_RECORD.match, self._lines())):
            sequence, text = int(record[1]), record[3]
            if sequence <= self._position:
                continue
            if text.startswith(_MODULE_LOADED):
                self._backlog.clear()  # Every GPU has been started anew.
                self._position = sequence
            elif found := _xid_in(text):
                at, earlier = int(record[2]) / 1e6, self._backlog.get(found)
                # One error can take several lines, of which only some name the process.
                same = (earlier.pid, earlier.process) if earlier and at - earlier.seconds_after_boot < 1 else (None, "")
                self._backlog[found] = LoggedXid(at, *found, *(_process_in(text) or same))
                self._position = sequence

    def take(self, addresses: Container[str | None], *, before: float = math.inf) -> list[LoggedXid]:
        """Those of the GPUs at these PCI addresses. `before` is in seconds after the boot."""
        self.read()
        keys = [key for key, xid in self._backlog.items() if key[0] in addresses and xid.seconds_after_boot < before]
        return [self._backlog.pop(key) for key in keys]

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
