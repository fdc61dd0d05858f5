"""What we have changed on each GPU in this boot, in one file per GPU. A change is written here before it is made.

We undo only what is listed here. It is kept apart from the claims' records, since claims can share a change, and a
change can outlast its claim.
"""

import logging
from dataclasses import asdict, dataclass, replace

import msgspec

from draplugin.gpu.model import MigInstance, MigState
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir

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
    # The compute mode was DEFAULT, and we have set EXCLUSIVE_PROCESS for MPS.
    exclusive_process: bool = False
    # The other way round, for a claim that does not use MPS.
    default_compute_mode: bool = False

    def __bool__(self) -> bool:
        return bool(self.mig_mode or self.instances or self.time_slice or self.compute_mode)

    @property
    def compute_mode(self) -> bool:
        return self.exclusive_process or self.default_compute_mode

    def __str__(self) -> str:
        devices = (ours.device for ours in self.instances)
        settings = ["a time slice" if self.time_slice else "", "a compute mode" if self.compute_mode else ""]
        return ", ".join(filter(None, ["MIG mode" if self.mig_mode else "", *devices, *settings]))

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
    folder: SafeDir
    boot_id: str

    def uuids(self) -> list[str]:
        return self.folder.names(suffix=_SUFFIX)

    def version(self) -> int:
        status = self.folder.stat(".")
        return status.st_mtime_ns if status else 0

    def read(self, uuid: str) -> Changes:
        """A reboot undoes everything. What cannot be read counts as the admin's, and so is left alone."""
        body = ChecksummedFile(self.folder, uuid + _SUFFIX).read()
        if body.get("boot_id") != self.boot_id:
            return NO_CHANGES
        try:
            return msgspec.convert(body, Changes)
        except msgspec.ValidationError as error:
            log.warning("forgetting what was changed on %s, which cannot be read: %r", uuid, error)
            return NO_CHANGES

    def write(self, uuid: str, changes: Changes) -> None:
        file, fields = ChecksummedFile(self.folder, uuid + _SUFFIX), asdict(changes) | {"boot_id": self.boot_id}
        if file.read().keys() <= fields.keys() and not changes:
            self.folder.remove(uuid + _SUFFIX)
        else:
            self.folder.path.mkdir(0o700, exist_ok=True)
            file.update(**fields)
