"""The time during which a driver is the active one.

Drivers overlap in a rollout, but only one prepares, sweeps and publishes, so locks on claims and GPUs can
stay inside a process. A term starts from what is on disk, and keeps nothing that the next one needs.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from draplugin.claims.folder import Folder
from draplugin.claims.model import Claim, DeviceHealth, Outcome
from draplugin.cluster.claims import Allocation, ClaimReader
from draplugin.cluster.features import Feature
from draplugin.cluster.notices import Notices
from draplugin.cluster.view import NodeView
from draplugin.driver.announce import Announcer
from draplugin.driver.board import Board, draw_board, for_the_kubelet
from draplugin.driver.catalog import gpu_of
from draplugin.driver.hardware import Hardware
from draplugin.driver.holders import Holders
from draplugin.driver.naming import Names
from draplugin.driver.offer import Sharing
from draplugin.driver.other_installs import held_by_other_installs
from draplugin.driver.prepare import Preparer
from draplugin.driver.publish import Publisher
from draplugin.driver.report import Reporter
from draplugin.driver.rivals import rival_of
from draplugin.driver.stragglers import Stragglers
from draplugin.driver.sweep import Sweeper
from draplugin.driver.taints import Taints
from draplugin.errors import NotActive, Problem
from draplugin.gpu.changer import Bystanders
from draplugin.gpu.scanner import Machine, Scanner
from draplugin.health.monitor import HealthSettings, Monitor
from draplugin.health.orders import Orders
from draplugin.kubelet.ledger import read_ledger, restore_hold
from draplugin.kubelet.server import repeating
from draplugin.shim.endpoint import Endpoint, NodeSettings
from draplugin.shim.relay import refuse
from draplugin.timing import Deadline, Loop

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workplace:
    """What a driver has, whether or not it is the active one."""

    settings: NodeSettings
    health: HealthSettings
    sharing: Sharing
    machine: Machine
    boot_id: str
    endpoint: Endpoint
    scanner: Scanner
    view: NodeView
    orders: Callable[[], Orders]


class Term:
    def __init__(self, place: Workplace) -> None:
        self._place = place
        settings, endpoint, scanner, view = place.settings, place.endpoint, place.scanner, place.view
        paths, node_name, state = settings.paths, settings.node_name, Folder(settings.paths.state)
        self._checkpoint = endpoint.checkpoint
        self.holders = holders = Holders(
            self._checkpoint, read_ledger(paths) or {}, partial(restore_hold, paths, self._checkpoint)
        )
        self._tidy()
        if shipped_hook := place.machine.shipped_hook:
            with suppress(OSError):
                shipped_hook.remove_unused(self._checkpoint.specs.hook_paths())
        self._names = Names(state)
        self._taints = Taints(paths.driver_name, place.health.evict)
        self._rival = partial(rival_of, paths.driver_name, endpoint.front, view)
        self._monitor = Monitor(
            place.health,
            place.machine,
            state,
            place.boot_id,
            lambda: (scanner.latest, place.orders()),
            self._tell,
            scanner.look_again,
        )
        bystanders = Bystanders(
            self._monitor.hands_off, partial(scanner.look_again, urgently=True), self._monitor.forget_instance
        )
        stragglers = Stragglers(paths.kubelet_dir, place.machine.processes, state)
        self.hardware = Hardware(place.machine, holders, bystanders, self._tell, stragglers.uses)
        self._held_elsewhere = held_by_other_installs(paths)
        self._left_over_shares = self._shares_from_an_earlier_setting()
        self._drawn: tuple[object, Board] | None = None
        self.publisher = Publisher(
            settings,
            view,
            self.board,
            place.sharing,
            self._taints,
            self._names,
            endpoint.front,
            endpoint.why_not_registered,
        )
        self.claims = ClaimReader(view.api, paths.driver_name, node_name)
        self._preparer = Preparer(
            self._checkpoint,
            holders,
            stragglers,
            self.hardware,
            node_name,
            place.boot_id,
            self.claims.allocation,
            scanner.fresh,
            self._names.catalog,
            self._rival,
            self._check_health,
            place.sharing.shares if isinstance(place.sharing.shares, int) else None,
            held_elsewhere=partial(held_by_other_installs, paths),
        )
        notices = Notices(view.api, paths.driver_name, node_name)
        self._loops = (
            self.publisher.loop,
            Reporter(state, self.board, place.machine.nvml_is_open).loop,
            Announcer(notices, view, holders, self.board, place.health.node_condition).loop,
            Sweeper(paths, self._preparer, lambda: scanner.latest).loop,
            Loop("undoing the changes of released claims", self._undo, longest_retry=5),
            Loop("looking for holders that the scheduler does not know of", self._look_for_holders),
        )
        self._calls = 0
        self._call_ended = threading.Condition()
        self._news = threading.Condition()
        self._monitor.start()
        for loop in self._loops:
            loop.start()

    def wake(self) -> None:
        self._monitor.loop.wake()
        self._tell()

    def _tell(self) -> None:
        for loop in self._loops:
            loop.wake()
        with self._news:
            self._news.notify_all()

    def board(self) -> Board | None:
        if (judgement := self._monitor.latest) is None:
            return None
        scan, drawn = judgement.scan, self._drawn
        dynamic_mig = self._place.sharing.dynamic_mig and Feature.COUNTERS not in self.publisher.missing_features
        facts = (
            self.hardware.changes(),
            self.hardware.stuck,
            self._rival(scan),
            self._place.view.failure,
            dynamic_mig,
            self._withheld(self._names.uuids(scan)),
        )
        if drawn is None or drawn[0] != (judgement, facts):
            board = draw_board(judgement, self._names.uuids(scan), self._names.catalog(scan), *facts)
            self._drawn = drawn = ((judgement, facts), board)
        return drawn[1]

    def _withheld(self, uuids: Mapping[str, str]) -> dict[str, str]:
        others = self._held_elsewhere
        withheld = {name: f"it is held by {others[uuid]}" for name, uuid in uuids.items() if uuid in others}
        why = "is still shared by claims from before consumableShares was turned off"
        return withheld | {name: f"{name} {why}" for name in self._left_over_shares}

    def _shares_from_an_earlier_setting(self) -> set[str]:
        """The scheduler overlooks the shares of a device that is no longer offered as shared."""
        if self._place.sharing.shares:
            return set()
        grants = (grant for record in self.holders.records() for grant in record.grants)
        return {grant.device for grant in grants if grant.share and not grant.admin_access}

    def _look_for_holders(self) -> float:
        found = held_by_other_installs(self._place.settings.paths), self._shares_from_an_earlier_setting()
        if found != (self._held_elsewhere, self._left_over_shares):
            self._held_elsewhere, self._left_over_shares = found
            self._tell()
        return 1 if any(found) else 10

    def _undo(self) -> float:
        scan = self._place.scanner.latest
        if scan and not self._place.orders().paused:
            self.hardware.undo_unwanted(scan, self._names.catalog(scan))
        return 0.5 if self.hardware.changes() else 60

    def health(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        def current() -> list[DeviceHealth] | None:
            if (board := self.board()) is None:
                return None
            # Of the many possible MIG instances, the kubelet cares only for those that a claim has.
            held = (board.find(name) for name in self.holders.devices() if gpu_of(name) != name)
            return [
                for_the_kubelet(each, self._place.settings.node_name) for each in (*board.gpus, *filter(None, held))
            ]

        return repeating(current, self._news, lambda: listening() and not self._preparer.closing.is_set())

    def _check_health(self, allocation: Allocation, deadline: Deadline) -> None:
        while (board := self.board()) is None:
            if not deadline.wait(0.02):
                raise Problem("the GPUs' health is not known yet: see whether nvidia-smi works on the node")
        self._taints.check(allocation, board)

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
        self._monitor.stop()
        self._tidy()

    def _tidy(self) -> None:
        with suppress(OSError):
            self._place.endpoint.restore_holds()
            self._checkpoint.tidy()
