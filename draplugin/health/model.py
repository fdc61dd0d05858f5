"""The grades of a GPU's health, and a finding: a grade with its reason."""

from dataclasses import dataclass
from enum import StrEnum


class Health(StrEnum):
    HEALTHY = "Healthy"
    # Usable, and worth a look.
    DEGRADED = "Degraded"
    UNHEALTHY = "Unhealthy"
    UNKNOWN = "Unknown"

    @property
    def is_usable(self) -> bool | None:
        """For the kubelet and for conditions, which know only yes, no and unknown (None)."""
        return None if self == Health.UNKNOWN else self != Health.UNHEALTHY

    def is_worse_than(self, other: "Health") -> bool:
        best_first = (Health.HEALTHY, Health.DEGRADED, Health.UNKNOWN, Health.UNHEALTHY)
        return best_first.index(self) > best_first.index(other)


@dataclass(frozen=True)
class Finding:
    health: Health
    # Short, and fit to be a taint's value.
    code: str
    reason: str
    # Whether the cure is a reset or a reboot, which an open handle would block.
    needs_reset: bool = False
    needs_reboot: bool = False
    # The reason without its advice. It is empty in what an earlier release has stored.
    fault: str = ""

    @property
    def without_advice(self) -> str:
        return self.fault or self.reason


class Cure(StrEnum):
    """Mildest first."""

    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"


@dataclass(frozen=True)
class Outage:
    """A fault that is still there. A GPU that has been repaired, and is only settling, is Unhealthy with none."""

    since: float
    # None if the cause is outside the GPU, as with Fabric Manager.
    cure: Cure | None
    # Whether an event, such as an XID, reported it. What only polling has found may pass by itself.
    is_from_event: bool
    # Whether the GPU runs nothing more.
    is_dead: bool


@dataclass(frozen=True)
class Identity:
    """What a vendor asks for when a GPU is returned. It is remembered, since a lost GPU no longer tells it."""

    product: str | None = None
    pci_bus_id: str | None = None
    serial: str | None = None


def unhealthy(code: str, fault: str, advice: str, *, needs_reset: bool = True, needs_reboot: bool = False) -> Finding:
    return Finding(Health.UNHEALTHY, code, f"{fault}; {advice}", needs_reset, needs_reboot, fault)


def degraded(code: str, fault: str, advice: str) -> Finding:
    return Finding(Health.DEGRADED, code, f"{fault}; {advice}", fault=fault)


# The codes of Degraded verdicts that the driver acts on once the GPU is free.
REMAP_PENDING = "remap-pending"
SUSPECT = "suspect"

# Not a fault: a GPU joins its fabric some time after each boot or reset, and CUDA fails until it has.
STARTING = Finding(Health.HEALTHY, "starting", "not offered until it has joined its NVLink fabric")
# Not a fault either: the operator has asked for the reset of a GPU that had none.
RESETTING = Finding(Health.HEALTHY, "resetting", "not offered while it is being reset")
