"""The time during which a driver is the active one.

Drivers overlap in a rollout, but only one prepares, sweeps and publishes, so locks on claims and GPUs can
stay inside a process. A term starts from what is on disk, and keeps nothing that the next one needs.
"""

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from draplugin.claims.folder import Folder
from draplugin.claims.model import Claim, Outcome
from draplugin.cluster.claims import ClaimReader
from draplugin.cluster.view import NodeView
from draplugin.driver.holders import Holders
from draplugin.driver.naming import Names
from draplugin.driver.prepare import Preparer
from draplugin.driver.publish import Publisher
from draplugin.driver.sweep import Sweeper
from draplugin.errors import Problem
from draplugin.gpu.scanner import Scanner
from draplugin.kubelet.ledger import read_ledger
from draplugin.kubelet.server import NotActive
from draplugin.shim.endpoint import Endpoint, NodeSettings
from draplugin.shim.relay import refuse
from draplugin.timing import Deadline

log = logging.getLogger(__name__)


class Term:
    def __init__(
        self, settings: NodeSettings, endpoint: Endpoint, scanner: Scanner, view: NodeView, boot_id: str
    ) -> None:
        paths, self._checkpoint = settings.paths, endpoint.checkpoint
        holders = Holders(self._checkpoint, read_ledger(paths) or {})
        self._tidy()
        names = Names(Folder(paths.state))
        self.publisher = Publisher(settings, view, scanner, names, endpoint.front, endpoint.why_not_registered)
        self._preparer = Preparer(
            self._checkpoint,
            holders,
            settings.node_name,
            boot_id,
            ClaimReader(view.api, paths.driver_name, settings.node_name).allocation,
            scanner.fresh,
            names.of,
            self.publisher.rival,
        )
        self._loops = (self.publisher.loop, Sweeper(paths, self._preparer, lambda: scanner.latest).loop)
        self._calls = 0
        self._call_ended = threading.Condition()
        for loop in self._loops:
            loop.start()

    def wake(self) -> None:
        for loop in self._loops:
            loop.wake()

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, Outcome]:
        with self._call_ended:
            if self._preparer.closing.is_set():
                raise NotActive
            self._calls += 1
        try:
            return {claim.uid: self._outcome(claim, deadline) for claim in claims}
        finally:
            with self._call_ended:
                self._calls -= 1
                self._call_ended.notify()

    def _outcome(self, claim: Claim, deadline: Deadline) -> Outcome:
        try:
            return Outcome(self._preparer.prepare(claim, deadline))
        except NotActive:
            raise
        except Problem as problem:
            return refuse(claim, problem)
        except Exception as error:
            log.exception("preparing claim %s failed", claim)
            return Outcome(error=f"unexpected {error!r}: the driver's log has the details")

    def end(self) -> None:
        """Return once this term will write nothing more."""
        with self._call_ended:
            self._preparer.closing.set()
            self._call_ended.wait_for(lambda: self._calls == 0)
        for loop in self._loops:
            loop.stop()
        self._tidy()

    def _tidy(self) -> None:
        with suppress(OSError):
            self._checkpoint.tidy()
