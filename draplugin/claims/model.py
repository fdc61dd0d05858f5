"""A claim as the kubelet names it, the devices that it is given, and our answers to the kubelet."""

import re
from dataclasses import dataclass

from draplugin.errors import Problem

_UID = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,127}")
_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"{_LABEL}(\.{_LABEL})*")


def is_uid(text: str) -> bool:
    """Whether this is safe as part of a file name and of a CDI device name."""
    return _UID.fullmatch(text) is not None


def is_object_name(text: str) -> bool:
    return len(text) <= 253 and _SUBDOMAIN.fullmatch(text) is not None


@dataclass(frozen=True)
class Claim:
    uid: str
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name} ({self.uid})" if self.name else self.uid

    @property
    def log_fields(self) -> dict[str, str]:
        return {"claim_uid": self.uid} | ({"claim": f"{self.namespace}/{self.name}"} if self.name else {})

    def check(self) -> None:
        if not is_uid(self.uid):
            raise Problem(
                f"{self.uid!r} is not a claim UID: send the ResourceClaim's metadata.uid, "
                "which has only letters, digits and '-'"
            )
        for field, value in (("namespace", self.namespace), ("name", self.name)):
            if not is_object_name(value):
                raise Problem(
                    f"{value!r} is not a claim {field}: send the ResourceClaim's metadata.{field}, "
                    "which has only lower-case letters, digits, '-' and '.'"
                )


@dataclass(frozen=True)
class AllocatedDevice:
    """One device that the scheduler allocated to one of a claim's requests."""

    request: str
    device: str
    admin_access: bool = False
    # The scheduler's ID for this share, if several claims may have the device.
    share: str = ""
    # As nvidia-smi numbers them; 0 is the default.
    time_slice: int = 0
    # What a share has booked of the device: bytes, and a count.
    memory: int = 0
    shares: int = 0
    # With MPS, its mpsConfig as JSON.
    mps: str = ""
    # The kinds of gpu/direct.py that come with it, with commas.
    gpu_direct: str = ""


@dataclass(frozen=True)
class PreparedDevice:
    requests: tuple[str, ...]
    pool: str
    device: str
    cdi_ids: tuple[str, ...]
    share: str = ""


@dataclass(frozen=True)
class PrepareResult:
    """The answer to one claim of a prepare."""

    devices: tuple[PreparedDevice, ...] = ()
    error: str = ""


@dataclass(frozen=True)
class DeviceHealth:
    pool: str
    device: str
    # None if it is unknown.
    healthy: bool | None
    message: str
