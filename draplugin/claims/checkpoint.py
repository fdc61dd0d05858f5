"""Holds, records and specs together, and the release that must always succeed."""

import logging
from contextlib import suppress

from draplugin.claims.cdi import Specs
from draplugin.claims.folder import Folder
from draplugin.claims.holds import Holds
from draplugin.claims.model import Claim, is_uid
from draplugin.claims.records import Records
from draplugin.paths import NodePaths, unwritable

log = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, paths: NodePaths) -> None:
        self.folder = Folder(paths.claims)
        self.holds = Holds(self.folder)
        self.records = Records(self.folder)
        # The operator may name the CDI directory through a link; it is followed once, here.
        self.specs = Specs(Folder(paths.cdi_dir.resolve()), paths.driver_name)
        # Releases that were answered but are not on disk yet, each with the stamp of its hold.
        self._unfinished: dict[str, int | None] = {}

    def hold(self, uid: str) -> None:
        try:
            if uid in self._unfinished:
                self._unlink(uid)
            self.holds.make(uid)
        except OSError as error:
            raise unwritable(self.folder.path, error, "--kubelet-dir") from error

    def release(self, uid: str) -> None:
        """Give a claim back. Never fails, takes no lock, and may come twice or for an unknown claim."""
        if not is_uid(uid):
            return  # No prepare accepts such a UID, so nothing is held under it.
        try:
            self._unlink(uid)
        except OSError as error:
            log.warning("claim %s is released, but its files will be removed later: %s", Claim(uid), error)
            self._unfinished[uid] = None
            with suppress(OSError):
                self._unfinished[uid] = self.holds.stamp(uid)

    def finish_releases(self) -> None:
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
        self._unfinished.pop(uid, None)

    def forget(self, uid: str) -> None:
        """Remove the spec and record of a claim. Only for whoever has the active lock."""
        self.specs.remove(uid)
        self.records.remove(uid)

    def unheld(self) -> set[str]:
        """Claims that have left a record or a spec behind."""
        return (self.records.uids() | self.specs.uids()) - self.holds.uids()

    def tidy(self) -> None:
        """Remove all that belongs to no held claim. Only with the active lock, and no prepare running."""
        self.folder.remove_unfinished()
        self.specs.remove_unfinished()
        for uid in self.unheld():
            self.forget(uid)
