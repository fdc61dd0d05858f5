"""What we have changed on each GPU in this boot, one file a GPU. A change is written here before it is made.

This alone says what is ours to undo. It is kept apart from the claims' records, since claims can share a change,
and a change can outlast its claim.
"""

import logging
from dataclasses import asdict, dataclass, replace

from draplugin.claims.folder import Folder
from draplugin.claims.sealed import SealedFile
from draplugin.gpu.inventory import MigInstance, MigState

log = logging.getLogger(__name__)

_SUFFIX = ".json"


@dataclass(frozen=True)
class OurInstance:
    device: str
    profile: int
    start: int
    # The IDs of the GPU instance and of its compute instance; None until both exist.
    ids: tuple[int, int] | None = None

    def found_in(self, state: MigState) -> MigInstance | None:
        found = state.at(self.profile, self.start)
        return found if found and (self.ids is None or self.ids[0] == found.id) else None


@dataclass(frozen=True)
class Changes:
    mig_mode: bool = False
    instances: tuple[OurInstance, ...] = ()
    # As nvidia-smi numbers them; 0 is the default.
    time_slice: int = 0

    def __bool__(self) -> bool:
        return bool(self.mig_mode or self.instances or self.time_slice)

    def __str__(self) -> str:
        devices = (ours.device for ours in self.instances)
        return ", ".join(filter(None, ["MIG mode" * self.mig_mode, *devices, "a time slice" * bool(self.time_slice)]))

    def instance(self, device: str) -> OurInstance | None:
        return next((each for each in self.instances if each.device == device), None)

    def taken_from(self, state: MigState) -> MigState:
        """The GPU as its admin has set it up."""
        ours = [each.found_in(state) for each in self.instances]
        theirs = tuple(each for each in state.instances if each not in ours)
        return replace(state, enabled=state.enabled and (bool(theirs) or not self.mig_mode), instances=theirs)


NO_CHANGES = Changes()


@dataclass(frozen=True)
class ChangeLog:
    folder: Folder
    boot_id: str

    def uuids(self) -> list[str]:
        return self.folder.names(suffix=_SUFFIX)

    def version(self) -> int:
        status = self.folder.stat(".")
        return status.st_mtime_ns if status else 0

    def read(self, uuid: str) -> Changes:
        """A reboot undoes everything. What cannot be read counts as the admin's, and so is left alone."""
        body = SealedFile(self.folder, uuid + _SUFFIX).read()
        if body.get("boot_id") != self.boot_id:
            return NO_CHANGES
        try:
            instances = tuple(
                OurInstance(
                    str(each["device"]),
                    int(each["profile"]),
                    int(each["start"]),
                    (int(each["ids"][0]), int(each["ids"][1])) if each["ids"] else None,
                )
                for each in body["instances"]
            )
            return Changes(bool(body["mig_mode"]), instances, int(body["time_slice"]))
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            log.warning("forgetting what was changed on %s, which cannot be read: %r", uuid, error)
            return NO_CHANGES

    def write(self, uuid: str, changes: Changes) -> None:
        file, fields = SealedFile(self.folder, uuid + _SUFFIX), asdict(changes) | {"boot_id": self.boot_id}
        if file.read().keys() <= fields.keys() and not changes:
            self.folder.remove(uuid + _SUFFIX)
        else:
            self.folder.path.mkdir(0o700, exist_ok=True)
            file.update(**fields)
