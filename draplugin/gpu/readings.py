"""What NVML says about a GPU's condition, before anyone judges it. None means that the GPU cannot say."""

from dataclasses import dataclass
from enum import StrEnum


class Failure(StrEnum):
    LOST = "lost"
    RESET_REQUIRED = "reset-required"
    # It may have failed, or have been given to another kernel driver.
    NOT_LISTED = "not-listed"
    # This process may not open the GPU, which may be in perfect health.
    NO_ACCESS = "no-access"


@dataclass(frozen=True)
class Reading:
    # On the monotonic clock. Two workers may read one GPU, and their answers can cross.
    began: float = 0
    ended: float = 0
    # Whether its XIDs are being listened for; None if that was not tried.
    has_events: bool | None = None
    # A `Failure`, or NVML's words for another. With one, the rest is empty.
    failure: str | None = None
    recovery_action: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retirement_pending: bool | None = None
    nvlinks_up: int | None = None
    fabric_state: int | None = None
    fabric_failed: bool | None = None
    fabric_summary: int | None = None
    slowdown_reasons: int | None = None
    # These two only grow, until the GPU is reset or, outside persistence mode, closed by its last user.
    uncorrected_errors: int | None = None
    energy: int | None = None
    is_persistent: bool = True
    # The IDs of its MIG instances; None outside MIG mode.
    mig_instances: list[int] | None = None


class EventKind(StrEnum):
    XID = "xid"
    DOUBLE_BIT_ERROR = "double-bit-error"
    ECC_STORM = "ecc-storm"
    # Not a fault in itself: the reading that follows says what has changed.
    STATE_CHANGED = "state-changed"
    MIG_CHANGED = "mig-changed"


@dataclass(frozen=True)
class Event:
    kind: str
    # The XID, for an event of that kind.
    number: int = 0
    # The MIG instance that it is attributed to.
    instance: int | None = None
