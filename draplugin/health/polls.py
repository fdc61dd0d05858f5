"""Decides which of a GPU's readings count, and when it has gone without one for too long."""

import time
from dataclasses import dataclass

from draplugin.gpu.model import Failure, Reading

# How late a reading may be before its GPU's health is Unknown.
GRACE_SECONDS = 10
# A query fails now and then on a good GPU. So an error that names no fault counts only at this many polls in a row.
POLLS_TO_FAIL = 3
_SILENT = "NVML has stopped answering; see whether nvidia-smi works on the node"


@dataclass
class Polls:
    """Those of one GPU. The times are on the monotonic clock."""

    was_read: bool = False
    # When the last reading expires, and the reason to give for Unknown after that. None until one is expected.
    expires: float | None = None
    why_silent: str = _SILENT
    # When the last reading that counted ended.
    read_until: float = 0
    vague_failures: int = 0

    def note(self, reading: Reading, next_in: float) -> bool:
        """Returns whether it counts for the GPU's history."""
        self.was_read = True
        self.expect_in(next_in)
        is_vague = reading.failure not in (None, *Failure)
        self.vague_failures = self.vague_failures + 1 if is_vague else 0
        # Readings can arrive out of order, and an older one's lower counters would look like a reset.
        if reading.began <= self.read_until or 0 < self.vague_failures < POLLS_TO_FAIL:
            return False
        self.read_until = reading.ended
        return True

    def expect_in(self, seconds: float) -> None:
        self.expires, self.why_silent = time.monotonic() + seconds + GRACE_SECONDS, _SILENT

    def fall_silent(self, reason: str) -> None:
        self.expires, self.why_silent = 0, reason

    def start_anew(self) -> None:
        self.was_read, self.expires = False, None

    def silence(self, first_in: float) -> str | None:
        """Why there is no recent reading, if one is overdue. The wait for the first begins with this call."""
        if self.expires is None:
            self.expect_in(first_in)
        elif time.monotonic() > self.expires:
            return self.why_silent
        return None
