"""The node's steady clock: Unix time that no step of the wall clock moves.

Verdicts, waits and holds outlive a process, and so cannot use a clock of its own. This one is the time since the boot,
plus the wall time at which the first of our processes took that boot to have begun.
"""

import time
from contextlib import suppress
from pathlib import Path

from draplugin.storage.safe_dir import SafeDir

_PREFIX = "clock-"


def _since_boot() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic_ns()


_booted_at = time.time_ns() - _since_boot()


def join(folder: SafeDir, *, may_start: bool = True) -> None:
    """Agree with the node's other processes. They share a link, which is made atomically and needs no free space."""
    global _booted_at
    with suppress(OSError, ValueError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        if may_start:
            with suppress(FileExistsError):
                folder.link(_PREFIX + boot_id, str(_booted_at))
        _booted_at = int(folder.target(_PREFIX + boot_id) or "")
        for earlier in set(folder.names(_PREFIX)) - {boot_id} if may_start else ():
            folder.remove(_PREFIX + earlier)


def now_ns() -> int:
    return _booted_at + _since_boot()


def now() -> float:
    return now_ns() / 1e9


def after_boot(seconds: float) -> float:
    return _booted_at / 1e9 + seconds


def behind_wall() -> int:
    """The seconds to add to a time, before it is shown beside those of other machines."""
    return round(time.time() - now())
