"""A record says which devices a claim was given. Only the active driver writes one."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from draplugin.claims.folder import Folder
from draplugin.claims.model import Claim, Grant, is_uid
from draplugin.claims.sealed import FORMAT, Damaged, field, seal, unseal

_SUFFIX = ".json"
_SET_ASIDE = ".damaged"
# In place of a hold's stamp, in a record that was rebuilt from what else the node knows.
PIECED_TOGETHER = 0
# Fields of a grant that are stored only when set, and their keys.
_OPTIONAL = {"share": "share", "time_slice": "timeSlice", "memory": "memory", "shares": "shares"}


@dataclass(frozen=True)
class Record:
    claim: Claim
    grants: tuple[Grant, ...]
    boot_id: str
    # The stamp of the hold that this was written under.
    hold: int
    # The file as it was read, so that a rewrite keeps what a newer release added.
    stored: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    format: int = dataclasses.field(default=FORMAT, compare=False)

    @property
    def devices(self) -> set[str]:
        return {grant.device for grant in self.grants}


def encode(record: Record) -> bytes:
    stored_devices = {(entry["request"], entry["name"]): entry for entry in record.stored.get("devices", [])}
    devices = [
        stored_devices.get((grant.request, grant.device), {})
        | {"request": grant.request, "name": grant.device, "adminAccess": grant.admin_access}
        | {key: value for name, key in _OPTIONAL.items() if (value := getattr(grant, name))}
        for grant in record.grants
    ]
    body = vars(record.claim) | {
        "bootID": record.boot_id,
        "hold": record.hold,
        "devices": devices,
    }
    return seal(record.stored | body, record.format)


def decode(stored: bytes) -> Record:
    body, version = unseal(stored)
    claim = Claim(field(body, "uid", str), field(body, "namespace", str), field(body, "name", str))
    grants = tuple(map(_grant, field(body, "devices", list)))
    return Record(claim, grants, field(body, "bootID", str), field(body, "hold", int), body, version)


def _grant(entry: Any) -> Grant:
    grant = Grant(field(entry, "request", str), field(entry, "name", str), field(entry, "adminAccess", bool))
    optional = {name: field(entry, key, type(getattr(grant, name))) for name, key in _OPTIONAL.items() if key in entry}
    return dataclasses.replace(grant, **optional)


@dataclass(frozen=True)
class Records:
    folder: Folder

    def write(self, record: Record) -> None:
        self.folder.write(record.claim.uid + _SUFFIX, encode(record), durable=True)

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
