"""What driver and shim have in common: each can stand in front of the kubelet, and each drains."""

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
from draplugin.kubelet.ledger import owed_claims
from draplugin.kubelet.siblings import Flag, Role, Siblings
from draplugin.logs import also_write
from draplugin.paths import NodePaths
from draplugin.shim.relay import Relay
from draplugin.timing import Deadline, Loop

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

    def start(self) -> None:
        self._server = Answerer(self.siblings.me.socket, *self._for_siblings)
        self.siblings.set(Flag.STAYING, True)
        self.front.start()
        self._releases.start()

    def _finish_releases(self) -> float:
        self.checkpoint.finish_releases()
        return 3

    def owed(self) -> list[Claim]:
        return owed_claims(self._paths, self.checkpoint)

    def why_not_alive(self) -> str | None:
        """Only what a restart cures."""
        me = self.siblings.me
        if not me.socket.exists():
            return f"{me.socket} was removed"
        return None if self.siblings.answers(me) and self.front.door_answers() else "calls are not being answered"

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
