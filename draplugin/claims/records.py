"""A record says which devices a claim was given. Only the active driver writes one."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from draplugin.claims.model import AllocatedDevice, Claim, is_uid
from draplugin.storage.checksummed import FORMAT, Damaged, field, verify_checksum, with_checksum
from draplugin.storage.safe_dir import SafeDir

_SUFFIX = ".json"
_SET_ASIDE = ".damaged"
# In place of a hold's stamp, in a record that was rebuilt from what else the node knows.
REBUILT = 0
# Fields of an AllocatedDevice that are stored only when set, and their keys.
_OPTIONAL = {"share": "share", "time_slice": "timeSlice", "memory": "memory", "shares": "shares", "mps": "mps"}
_OPTIONAL |= {"gpu_direct": "gpuDirect"}


@dataclass(frozen=True)
class Record:
    claim: Claim
    allocated_devices: tuple[AllocatedDevice, ...]
    boot_id: str
    # The stamp of the hold that this was written under.
    hold: int
    # The file as it was read, so that a rewrite keeps what a newer version added.
    stored: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    format: int = dataclasses.field(default=FORMAT, compare=False)
    # Says where the metadata files go: what its pod calls a claim that was made from a template, and empty for any
    # other claim. With None there are no such files.
    pod_claim_name: str | None = None

    @property
    def devices(self) -> set[str]:
        return {allocated.device for allocated in self.allocated_devices}

    @property
    def held_devices(self) -> list[AllocatedDevice]:
        """All but those with admin access, which keep nothing from another claim."""
        return [allocated for allocated in self.allocated_devices if not allocated.admin_access]


def encode(record: Record) -> bytes:
    stored_devices = {(entry["request"], entry["name"]): entry for entry in record.stored.get("devices", [])}
    devices = [
        stored_devices.get((allocated.request, allocated.device), {})
        | {"request": allocated.request, "name": allocated.device, "adminAccess": allocated.admin_access}
        | {key: value for name, key in _OPTIONAL.items() if (value := getattr(allocated, name))}
        for allocated in record.allocated_devices
    ]
    body = vars(record.claim) | {
        "bootID": record.boot_id,
        "hold": record.hold,
        "devices": devices,
    }
    if record.pod_claim_name is not None:
        body["podClaimName"] = record.pod_claim_name
    return with_checksum(record.stored | body, record.format)


def decode(stored: bytes) -> Record:
    body, version = verify_checksum(stored)
    claim = Claim(field(body, "uid", str), field(body, "namespace", str), field(body, "name", str))
    allocated_devices = tuple(map(_allocated, field(body, "devices", list)))
    boot_id, hold = field(body, "bootID", str), field(body, "hold", int)
    pod_claim_name = field(body, "podClaimName", str) if "podClaimName" in body else None
    return Record(claim, allocated_devices, boot_id, hold, body, version, pod_claim_name)


def _allocated(entry: Any) -> AllocatedDevice:
    allocated = AllocatedDevice(
        field(entry, "request", str), field(entry, "name", str), field(entry, "adminAccess", bool)
    )
    optional = {
        name: field(entry, key, type(getattr(allocated, name))) for name, key in _OPTIONAL.items() if key in entry
    }
    return dataclasses.replace(allocated, **optional)


@dataclass(frozen=True)
class Records:
    folder: SafeDir

    def write(self, record: Record) -> None:
        self.folder.write(record.claim.uid + _SUFFIX, encode(record), durable=True)

    def begin(self, record: Record) -> None:
        """For a claim that has none. It can be read at once, and is durable after `finish`."""
        self.folder.write(record.claim.uid + _SUFFIX, encode(record), durable="soon")

    def finish(self, record: Record) -> None:
        self.folder.sync(record.claim.uid + _SUFFIX)

    def read(self, uid: str) -> Record | None:
        try:
            record = decode(self.folder.read(uid + _SUFFIX))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Damaged(f"it cannot be read ({error.strerror})") from error
        if record.claim.uid != uid:
            raise Damaged("it describes another claim")
        return record

    def matches(self, record: Record) -> bool:
        try:
            return self.read(record.claim.uid) == record
        except Damaged:
            return False

    def set_aside(self, uid: str) -> None:
        """Keep a damaged record for whoever wants to look, for as long as its claim is held."""
        self.folder.rename(uid + _SUFFIX, uid + _SET_ASIDE)

    def uids(self) -> set[str]:
        return set(filter(is_uid, self.folder.names(suffix=_SUFFIX) + self.folder.names(suffix=_SET_ASIDE)))

    def remove(self, uid: str) -> None:
        self.folder.remove(uid + _SET_ASIDE)
        self.folder.remove(uid + _SUFFIX)
