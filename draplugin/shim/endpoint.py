"""What driver and shim have in common: each can stand in front of the kubelet, and each drains."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.folder import Folder
from draplugin.claims.journal import Journal
from draplugin.claims.model import Claim, Outcome
from draplugin.errors import NotActive
from draplugin.kubelet.drain import Leaver, drain
from draplugin.kubelet.front import Front
from draplugin.kubelet.intercom import Answerer, Health, Prepare
from draplugin.kubelet.ledger import owed_claims, restore_hold
from draplugin.kubelet.siblings import Flag, Role, Siblings
from draplugin.logs import also_write
from draplugin.paths import NodePaths
from draplugin.shim.relay import Relay
from draplugin.shim.watchdog import MountedDirectory, Watchdog
from draplugin.timing import Deadline, Loop, why_failing

_REGISTRATION_SECONDS = 10


@dataclass(frozen=True)
class NodeSettings:
    node_name: str
    paths: NodePaths
    kubeconfig: Path | None = None
    probe_port: int | None = None
    metrics_port: int | None = None
    # How long a plugin may be away before it counts as gone rather than as restarting.
    patience: float = 20


def _never_prepares(claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, Outcome]:
    raise NotActive


class Endpoint:
    def __init__(
        self,
        settings: NodeSettings,
        role: Role,
        prepare: Prepare = _never_prepares,
        health: Health = lambda listening: iter(()),
        why_no_driver: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._paths = paths = settings.paths
        paths.create()
        also_write(role, Journal(Folder(paths.state)).append)
        self.checkpoint = Checkpoint(paths)
        self.siblings = Siblings(Folder(paths.run), role)
        relay = Relay(self.checkpoint, self.siblings, why_no_driver, settings.patience)
        self.tally = relay.tally
        self.front = Front(paths, self.siblings, relay, settings.patience)
        self._for_siblings = (prepare, health)
        self._releases = Loop("finishing releases", self._finish_releases)
        self._started = time.monotonic()
        self._was_registered = False
        self._is_draining = False
        self._patience = settings.patience
        self._registry = MountedDirectory(paths.registry)
        self._is_in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and settings.probe_port is not None

    def start(self) -> None:
        self._server = Answerer(self.siblings.me.socket, *self._for_siblings)
        self.siblings.set(Flag.STAYING, True)
        self.front.start()
        self._releases.start()
        if self._is_in_pod:
            Watchdog(
                quick_check=self._why_cut_off, full_check=self.why_not_alive, may_exit=self._is_restarted
            ).loop.start()

    def _is_restarted(self) -> bool:
        """The kubelet does not restart the container of a pod that is being deleted."""
        return not (self._is_draining or self.siblings.me.has(Flag.WATCHED))

    def _finish_releases(self) -> float:
        self.checkpoint.finish_releases()
        return 3

    def owed(self) -> list[Claim]:
        return owed_claims(self._paths, self.checkpoint)

    def why_not_alive(self) -> str | None:
        """Only what a restart cures."""
        if trouble := self._why_cut_off():
            return trouble
        answers = self.siblings.answers(self.siblings.me) and self.front.door_answers()
        return None if answers else "calls are not being answered"

    def _why_cut_off(self) -> str | None:
        socket = self.siblings.me.socket
        return self._registry.why_stale() if socket.exists() else f"{socket} was removed"

    def why_not_working(self) -> str | None:
        """For readiness: what keeps going wrong, whether or not a restart would cure it."""
        return self._registry.why_stale() or why_failing(self._patience)

    def restore_holds(self) -> None:
        """Call before removing what no hold accounts for."""
        for uid in self.checkpoint.unheld():
            restore_hold(self._paths, self.checkpoint, uid)

    def why_not_registered(self) -> str | None:
        """None from the first registration on: a later one is over in seconds, and nothing should flap."""
        self._was_registered = self._was_registered or self.front.links.is_confirmed()
        if self._was_registered:
            return None
        if time.monotonic() - self._started < _REGISTRATION_SECONDS:
            return "waiting for the kubelet to register the driver"
        return (
            f"no kubelet has answered in {self._paths.registry}: check that --kubelet-dir (chart value "
            "kubeletDir) is the kubelet's --root-dir, and that the kubelet has DynamicResourceAllocation on"
        )

    def drain(self, leaver: Leaver) -> None:
        self._is_draining = True
        self.siblings.set(Flag.DRAINING, True)
        drain(self.siblings, self.front, self.owed, leaver)
        self.front.stop()

    def release_the_rest(self) -> None:
        """For the last one out: give back what is held, but for which no release will come."""
        with suppress(OSError):
            # Holds first: the kubelet lists a claim before it sends the prepare that makes one.
            held = self.checkpoint.holds.uids()
            for uid in held - {claim.uid for claim in self.owed()}:
                self.checkpoint.release(uid)

    def close(self) -> None:
        self._releases.stop()
        self._server.stop_listening()
        self.siblings.leave()
