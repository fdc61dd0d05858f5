"""Our checkpoint: each claim's hold, record and CDI spec. The unprepare that must always succeed is here."""

import logging
from contextlib import suppress

from draplugin.claims.cdi import MetadataFiles, Specs
from draplugin.claims.holds import Holds
from draplugin.claims.model import Claim, is_uid
from draplugin.claims.records import Records
from draplugin.paths import NodePaths, unwritable
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, paths: NodePaths) -> None:
        self.paths = paths
        self.folder = SafeDir(paths.claims)
        self.holds = Holds(self.folder)
        self.records = Records(self.folder)
        self.metadata = MetadataFiles(self.folder)
        # The operator may name the CDI directory through a link; it is followed once, here.
        self.specs = Specs(SafeDir(paths.cdi_dir.resolve()), paths.driver_name)
        # Unprepares that were answered although their files could not be removed, each with the stamp of its hold.
        self._unfinished: dict[str, int | None] = {}

    def hold(self, uid: str) -> None:
        try:
            if uid in self._unfinished:
                self._unlink(uid)
            self.holds.make(uid)
        except OSError as error:
            raise unwritable(self.folder.path, error, "--kubelet-dir") from error

    def unprepare(self, uid: str) -> None:
        """Remove a claim's hold and spec. It never fails and takes no lock. The claim may be unknown, or gone."""
        if not is_uid(uid):
            return  # No prepare accepts such a UID, so nothing is held under it.
        try:
            self._unlink(uid)
        except OSError as error:
            log.warning("claim %s is released, but its files will be removed later: %s", Claim(uid), error)
            self._unfinished[uid] = None
            with suppress(OSError):
                self._unfinished[uid] = self.holds.stamp(uid)

    def finish_unprepares(self) -> None:
        for uid, stamp in self._unfinished.copy().items():
            with suppress(OSError):
                if self.holds.stamp(uid) in (stamp, None):
                    self._unlink(uid)
                self._unfinished.pop(uid, None)

    def _unlink(self, uid: str) -> None:
        # The hold goes first: a prepare that writes the spec after this finds its hold gone, and rolls back.
        try:
            self.holds.remove(uid)
        finally:
            self.specs.remove(uid)
        # In between, the claim looked like one that has lost its hold, and `restore_hold` may have made another.
        self.holds.remove(uid)
        self._unfinished.pop(uid, None)

    def forget(self, uid: str) -> None:
        """Remove a claim's files but its hold. It needs the active lock, and the claim's lock if prepares can run."""
        self.specs.remove(uid)
        self.metadata.remove(uid)
        self.records.remove(uid)

    def unheld(self) -> set[str]:
        """Claims that have left some file behind."""
        return (self.records.uids() | self.specs.uids() | self.metadata.uids()) - self.holds.uids()

    def tidy(self) -> None:
        """Remove the files of claims with no hold. The caller must have the active lock, and run no prepare."""
        self.folder.remove_unfinished()
        self.specs.remove_unfinished()
        for uid in self.unheld():
            self.forget(uid)
