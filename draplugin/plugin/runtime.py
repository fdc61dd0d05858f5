"""Puts together what the driver and the shim both run: each can be the kubelet's plugin, and each drains."""

import os
import time
from contextlib import closing, suppress

from draplugin.claims.cdi import remove_hooks
from draplugin.claims.checkpoint import Checkpoint
from draplugin.kubelet.checkpoint import pending_unprepares
from draplugin.kubelet.services import end_idle_threads
from draplugin.logs import also_write
from draplugin.loops import Loop, in_turn, why_failing
from draplugin.plugin.drain import DrainHooks, drain
from draplugin.plugin.election import Election
from draplugin.plugin.peers import Flag, Peers, Role
from draplugin.plugin.placeholder import Placeholder
from draplugin.plugin.rpc import PeerClient, PeerHandler, PeerServer
from draplugin.plugin.service import PluginService
from draplugin.plugin.settings import NodeSettings
from draplugin.plugin.watchdog import MountedDirectories, Watchdog, is_in_pod
from draplugin.storage import clock
from draplugin.storage.journal import Journal
from draplugin.storage.safe_dir import SafeDir

_REGISTRATION_SECONDS = 10


class PluginRuntime:
    """Its owner calls `listen`, starts `loops`, and at the end calls `drain` and then `close`."""

    def __init__(self, *, settings: NodeSettings, role: Role) -> None:
        self._paths = paths = settings.paths
        paths.create()
        clock.join(SafeDir(paths.state))
        also_write(role, Journal(SafeDir(paths.state)).append)
        self.checkpoint = Checkpoint(paths)
        self.peers = Peers(SafeDir(paths.run), role)
        self.service = PluginService(checkpoint=self.checkpoint, peers=self.peers, patience=settings.patience)
        self.election = Election(paths=paths, peers=self.peers, plugin=self.service, patience=settings.patience)
        self._started = time.monotonic()
        self._was_registered = False
        self._is_draining = False
        self._patience = settings.patience
        self._hook_dir = settings.hook_dir
        optional = [path for path in (self._hook_dir and self._hook_dir.parent, paths.device_plugins) if path]
        self._mounts = MountedDirectories(
            paths.registry, paths.cdi_dir, paths.state, paths.state.parent, *filter(os.path.isdir, optional)
        )
        self._claims_directory = self.checkpoint.folder.descriptor()

        placeholder = Placeholder(
            paths=paths, name=self.peers.me.name, patience=settings.patience, is_leader=self.election.is_leader
        )
        upkeep = [self._finish_unprepares, end_idle_threads, placeholder.step]
        if is_in_pod() and settings.probe_port is not None:
            upkeep.append(Watchdog(self.why_unreachable, self.why_not_alive, self.will_be_restarted).step)
        self._upkeep_loop = Loop("checking on this process", in_turn(*upkeep), longest_retry=3)
        self.loops = [self.election.loop, self.service.health_relay.loop, self._upkeep_loop]

    def listen(self, handler: PeerHandler) -> None:
        """Answer the node's other drivers and shims, and let them count on this process."""
        self._server = PeerServer(self.peers.me.socket, handler)
        self.peers.set(Flag.STAYING, True)

    def _finish_unprepares(self) -> float:
        self.checkpoint.finish_unprepares()
        return 3

    def will_be_restarted(self) -> bool:
        """The kubelet does not restart the container of a pod that is being deleted."""
        return not (self._is_draining or self.peers.me.has(Flag.WATCHED))

    def why_not_alive(self) -> str | None:
        """For the liveness probe, so it reports only what a restart cures."""
        if trouble := self.why_unreachable():
            return trouble
        with closing(PeerClient(self.peers.me.socket)) as myself:
            answers = myself.answers() and self.election.server_answers()
        return None if answers else "calls are not being answered"

    def why_unreachable(self) -> str | None:
        if not (socket := self.peers.me.socket).exists():
            return f"{socket} was removed"
        return self._why_claims_are_gone() or self._mounts.why_stale()

    def _why_claims_are_gone(self) -> str | None:
        """Making the directory again would not do, since the active driver's lock is on the old one."""
        return None if os.fstat(self._claims_directory).st_nlink else f"{self._paths.claims} was removed"

    def why_not_working(self) -> str | None:
        """For the readiness probe: what keeps going wrong, whether or not a restart would cure it."""
        return self._why_claims_are_gone() or self._mounts.why_stale() or why_failing(self._patience)

    def why_not_registered(self) -> str | None:
        """None from the first registration on. A later one takes only seconds, and should not make readiness flap."""
        self._was_registered = self._was_registered or self.election.links.is_confirmed()
        if self._was_registered:
            return None
        if not self.registration_is_overdue():
            return "waiting for the kubelet to register the driver"
        return (
            f"no kubelet has answered in {self._paths.registry}: check that --kubelet-dir (chart value "
            "kubeletDir) is the kubelet's --root-dir, and that the kubelet has DynamicResourceAllocation on"
        )

    def registration_is_overdue(self) -> bool:
        return not self._was_registered and time.monotonic() - self._started >= _REGISTRATION_SECONDS

    def drain(self, hooks: DrainHooks) -> None:
        self._is_draining = True
        self.peers.set(Flag.DRAINING, True)
        drain(peers=self.peers, election=self.election, checkpoint=self.checkpoint, hooks=hooks)
        self.election.stop()

    def unprepare_leftovers(self) -> None:
        """For the node's last process: unprepare the claims that have a hold, but that the kubelet does not list."""
        with suppress(OSError):
            # Holds are read first, since the kubelet lists a claim before it sends the prepare that makes one.
            held = self.checkpoint.holds.uids()
            for uid in held - {claim.uid for claim in pending_unprepares(self.checkpoint)}:
                self.checkpoint.unprepare(uid)

    def remove_hooks(self) -> None:
        """For the node's last process. The next driver copies the hook there again."""
        with suppress(OSError):
            remove_hooks(self._hook_dir or self._paths.hooks, but=self.checkpoint.specs.hook_paths())

    def close(self) -> None:
        self._upkeep_loop.stop()
        self._server.stop_listening()
        self.peers.leave()
