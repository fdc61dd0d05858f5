"""Asks the node's MPS pod for control daemons, and tells it when a claim no longer needs them.

An unprepare only removes the claim's hold, so the daemon's end follows later, in the background.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.driver.devices import Catalog
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.prepare.reservations import Reservations
from draplugin.errors import Busy, DeviceHeld
from draplugin.loops import Signal
from draplugin.mps.daemon_dir import DaemonDir, Request, daemon_dirs
from draplugin.paths import NodePaths, unwritable

_NO_POD = "see whether the node's MPS pod is running"


class MpsDaemons:
    """A claim's requests change only under that claim's lock."""

    def __init__(
        self, *, paths: NodePaths, reservations: Reservations, orphans: OrphanContainers, is_enabled: bool = True
    ) -> None:
        self._is_enabled = is_enabled
        self._paths = paths
        self._reservations = reservations
        self._orphans = orphans
        self._requests: dict[DaemonDir, Request] = {}
        self.changed = Signal()
        for home in daemon_dirs(paths.mps):
            # One with no request was left by a crash, or has been damaged. It ends when its claim does.
            self._requests[home] = home.request() or Request.unknown(Claim(home.uid))

    def requests(self) -> dict[DaemonDir, Request]:
        return dict(self._requests)

    def uses(self, device: str) -> bool:
        return any(device in request.devices for request in self.requests().values())

    def check_free(self, claim: Claim, allocated: AllocatedDevice, catalog: Catalog) -> None:
        """An earlier claim's MPS server keeps its memory, and the whole GPU if that is in exclusive mode."""
        for request in self.requests().values():
            is_beside = request.claim.uid == claim.uid or (request.is_share and allocated.share)
            if not is_beside and (
                devices := {allocated.device, *catalog.overlapping(allocated.device)} & {*request.devices}
            ):
                self.changed.notify()
                raise DeviceHeld(
                    f"{min(devices)} is still held by claim {request.claim}: its MPS control daemon has not stopped; "
                    + _NO_POD
                )

    def ensure(self, uid: str, wanted: Mapping[DaemonDir, Request]) -> None:
        """Raises Busy until these daemons run with their limits in force."""
        self._end(home for home in self._homes_of(uid) if home not in wanted)
        for home, request in wanted.items():
            if (earlier := self._requests.get(home)) and earlier.has_ended and not self._remove(home):
                raise Busy(f"the claim's earlier MPS control daemon has not stopped: {_NO_POD}")
            if home.request() != request:
                self._write(home, request)
        for home, request in wanted.items():
            if trouble := self.why_not_working(home, request):
                raise Busy(trouble)

    def why_not_working(self, home: DaemonDir, request: Request) -> str | None:
        status = home.status()
        if status.trouble:
            return f"the MPS control daemon does not work: {status.trouble}"
        if home.is_running() and status.settings == request.settings and status.limits is not None:
            return None
        fix = _NO_POD if self._is_enabled else "MPS has been turned off on this node, so turn it on or delete the pod"
        return f"the MPS control daemon is not running: {fix}"

    def end(self, uid: str) -> None:
        self._end(self._homes_of(uid))

    def end_unprepared(self) -> None:
        for uid in {home.uid for home in self.requests()}:
            with suppress(Busy), self._reservations.claim_lock(uid, 0):
                if not (self._reservations.is_prepared(uid) or self._orphans.has_claim(uid)):
                    self.end(uid)
                for home in self._homes_of(uid):
                    if self._requests[home].has_ended:
                        self._remove(home)

    def _homes_of(self, uid: str) -> list[DaemonDir]:
        return [home for home in self.requests() if home.uid == uid]

    def _end(self, homes: Iterable[DaemonDir]) -> None:
        for home in list(homes):
            if not (request := self._requests[home]).has_ended:
                self._write(home, replace(request, has_ended=True))

    def _remove(self, home: DaemonDir) -> bool:
        """True once the daemon has gone. The MPS pod removes its files too, but that pod may be what has gone."""
        with home.locked() as is_locked:
            if is_locked and not home.is_running():
                home.remove()
        if home.path.exists():
            return False
        del self._requests[home]
        return True

    def _write(self, home: DaemonDir, request: Request) -> None:
        try:
            home.write_request(request)
        except OSError as error:
            raise unwritable(self._paths.mps, error, "--kubelet-dir") from error
        self._requests[home] = request
        self.changed.notify()
