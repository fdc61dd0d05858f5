"""Grades NVML's events. An XID's grade follows the first action that NVIDIA's catalogue gives for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from draplugin.gpu.model import Event, EventKind
from draplugin.health.model import Finding, degraded, unhealthy


class Grade(StrEnum):
    IGNORE = "ignore"
    DEGRADED = "degraded"
    UNHEALTHY = "unhealthy"


_APPLICATIONS_FAULT = (
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 75, 76, 77, 80, 88, 89, 94, 139),
    *(xid for first, last in ((68, 72), (82, 86), (96, 105), (126, 135)) for xid in range(first, last + 1)),
)
_NO_ACTION = (37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161)
# 45 follows another error, and 154 says that the recovery action, which is polled, has changed.
SIDE_EFFECTS = (45, 154)
_RESET = (46, 48, 62, 64, 74, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158)
NEED_A_REBOOT = (79, 151)
# Only some of these are fatal, and those also set a recovery action.
_NVLINK = (*range(144, 151), 159)
# The catalogue says to reset after 109, but one bad workload can raise it.
# Where a reset is needed, the polled recovery action asks for one.
_WORTH_A_LOOK = (54, 78, 109, 142, *range(162, 173))

# Usually a program's fault, and sometimes the GPU's.
PROGRAM_ERRORS = (13, 31)
# These SXids stop a whole NVSwitch. Other fatal ones may concern one link, whose GPU then has an XID of its own.
_SWITCH_IS_DOWN = (10003, 12020, 22003, 22011, *range(23001, 23018))

_GRADES = (
    dict.fromkeys((*_APPLICATIONS_FAULT, *_NO_ACTION, *SIDE_EFFECTS), Grade.IGNORE)
    | dict.fromkeys((*_NVLINK, *_WORTH_A_LOOK), Grade.DEGRADED)
    | dict.fromkeys((*_RESET, *NEED_A_REBOOT), Grade.UNHEALTHY)
)
_MEANINGS = dict.fromkeys((74, *_NVLINK), "NVLink error") | {
    46: "stopped processing",
    48: "double-bit memory error",
    54: "auxiliary power is not connected",
    62: "an internal controller halted",
    64: "bad memory could not be retired",
    79: "fell off the bus",
    95: "a memory error was not contained",
    109: "a context switch timed out",
    119: "its system processor (GSP) timed out",
    120: "its system processor (GSP) failed",
    140: "a memory error could not be recovered from",
    143: "failed to initialise",
}


@dataclass(frozen=True)
class XidPolicy:
    overrides: Mapping[int, Grade] = field(default_factory=dict)
    unknown: Grade = Grade.DEGRADED

    def judge(self, event: Event) -> Finding | None:
        if event.kind == EventKind.ECC_STORM:
            return degraded("ecc-storm", "a storm of corrected memory errors", "run 'dcgmi diag' when it is idle")
        if event.kind == EventKind.DOUBLE_BIT_ERROR:
            # If it harms more than one application, XID 48 or 95 says so.
            return degraded("ecc", "a double-bit memory error", "cordon the GPU and reset it")
        if event.kind == EventKind.FATAL_SXID and event.number in _SWITCH_IS_DOWN:
            fault = f"SXid {event.number}: an NVSwitch has failed"
            return unhealthy("nvswitch", fault, "reboot the node", needs_reboot=True)
        if event.kind == EventKind.FATAL_SXID:
            fault = f"SXid {event.number}: a fatal error in an NVSwitch, which may concern this GPU"
            return degraded("nvswitch", fault, "see Fabric Manager's log")
        return self._xid(event.number, event.instance is not None) if event.kind == EventKind.XID else None

    def regraded(self, finding: Finding, *, in_instance: bool) -> Finding | None:
        """What a stored finding would be today."""
        kind, _, number = finding.code.partition("-")
        if kind != "xid" or not number.isdecimal():
            return finding
        today = self._xid(int(number), in_instance)
        return finding if today and today.health == finding.health else today

    def _xid(self, xid: int, in_instance: bool) -> Finding | None:
        grade = self.overrides.get(xid) or _GRADES.get(xid, self.unknown)
        what = f"XID {xid}: {_MEANINGS[xid]}" if xid in _MEANINGS else f"XID {xid}"
        if grade == Grade.UNHEALTHY:
            reset = "make this MIG instance anew, or cordon the GPU and reset it" if in_instance else "reset the GPU"
            return unhealthy(f"xid-{xid}", what, "reboot the node" if xid in NEED_A_REBOOT else reset)
        return degraded(f"xid-{xid}", what, "see the kernel's log") if grade == Grade.DEGRADED else None
