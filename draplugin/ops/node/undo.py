"""Undoes our changes to the GPUs on a node that no longer has a driver to do so."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from draplugin.claims.checkpoint import Checkpoint
from draplugin.driver.devices import DeviceNames
from draplugin.driver.mps.daemons import MpsDaemons
from draplugin.driver.prepare.hardware import Hardware
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.prepare.reservations import Reservations
from draplugin.errors import Busy, Problem
from draplugin.gpu.configurator import ChangeHooks
from draplugin.gpu.scanner import Machine, scan
from draplugin.kubelet.checkpoint import pending_unprepares, read_kubelet_checkpoint, tidy
from draplugin.logs import ChangeLogger
from draplugin.mps.daemon_dir import daemon_dirs
from draplugin.paths import NodePaths
from draplugin.plugin.peers import Flag, Peer, Role, living_peers
from draplugin.storage.flock import try_lock_dir
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import wait_until

log = logging.getLogger(__name__)

_DECIDING_SECONDS = 5
_TRIES = 3


def undo_unprepared(paths: NodePaths, machine: Machine) -> list[str]:
    """A line for each GPU on which something of ours is left."""
    try:
        if not (machine.changes.uuids() or daemon_dirs(paths.mps)):
            return []
    except OSError as error:
        raise Problem(f"cannot read {paths.changes} ({error.strerror}): run this as root") from error
    with _in_place_of_a_driver(paths, machine) as (hardware, mps):
        mps.end_unprepared()
        if hardware.changes():
            if not (found := scan(machine, lambda: True)).gpus:
                raise Problem("; ".join(found.troubles))
            hardware.undo_unwanted(found, DeviceNames(SafeDir(paths.state)).catalog(found))
        return [
            f"Left on {uuid}, for a pod that still runs or a GPU that does not answer: {changes}"
            for uuid, changes in hardware.changes().items()
        ]


def end_unprepared_mps_daemons(paths: NodePaths, machine: Machine) -> None:
    with _in_place_of_a_driver(paths, machine) as (_, mps):
        mps.end_unprepared()


@contextmanager
def _in_place_of_a_driver(paths: NodePaths, machine: Machine) -> Iterator[tuple[Hardware, MpsDaemons]]:
    checkpoint = Checkpoint(paths)
    try:
        active_lock = try_lock_dir(checkpoint.folder)
    except OSError as error:
        raise Problem(f"cannot read {paths.claims} ({error.strerror}): run this as root") from error
    if active_lock is None:
        raise Busy("a driver is running on this node, and undoes the changes of unprepared claims by itself")
    try:
        # Holds are read first, since the kubelet lists a claim before it sends the prepare that makes one.
        held, kubelet_claims = checkpoint.holds.uids(), read_kubelet_checkpoint(paths)
        for uid in () if kubelet_claims is None else held - kubelet_claims.keys():
            checkpoint.unprepare(uid)  # Another vendor's plugin has unprepared it.
        orphans = OrphanContainers(paths.kubelet_dir, machine.processes, SafeDir(paths.state))
        reservations = Reservations(checkpoint, kubelet_claims or {})
        mps = MpsDaemons(paths=paths, reservations=reservations, orphans=orphans)
        yield Hardware(machine=machine, reservations=reservations, orphans=orphans, hooks=ChangeHooks(), mps=mps), mps
    finally:
        with suppress(OSError):
            tidy(checkpoint)
        os.close(active_lock)


def undo_after_last_claims(paths: NodePaths, machine: Machine, is_uninstalled: Callable[[], bool]) -> None:
    """For a driver that has left. If none will follow it, wait for the claims that have changes, and undo those.

    While a shim stays and the release is there, the driver is only making way, as for GPU Operator's upgrades.
    """

    def peers(role: Role) -> list[Peer]:
        return [peer for peer in living_peers(SafeDir(paths.run)) if peer.role == role]

    def is_needed() -> bool:
        # The MPS pod stays for its own claims, and puts their compute mode back.
        changes = (replace(machine.changes.read(uuid), exclusive_process=False) for uuid in machine.changes.uuids())
        return any(changes) and not peers(Role.DRIVER)

    def none_will_follow() -> bool:
        return all(shim.has(Flag.DRAINING) for shim in peers(Role.SHIM)) or is_uninstalled()

    if not wait_until(lambda: not is_needed() or none_will_follow(), _DECIDING_SECONDS, interval=0.5):
        return
    checkpoint, waiting = Checkpoint(paths), ChangeLogger(log)
    orphans = OrphanContainers(paths.kubelet_dir, machine.processes, SafeDir(paths.state))
    seen, tries = None, 0
    while is_needed():
        # The kubelet must list it too: a try that overlaps an unprepare can bring back that claim's hold.
        held = checkpoint.holds.uids() & {claim.uid for claim in pending_unprepares(checkpoint)}
        # Each try opens NVML, so it is made only when a claim or a container has ended.
        users = held | set(filter(orphans.has_claim, orphans.claim_uids() - held))
        seen, tries = users, tries if users == seen else 0
        if tries < _TRIES:
            try:
                left = undo_unprepared(paths, machine)
                waiting.say("; ".join(left), logging.INFO)
                tries = _TRIES
            except Busy:
                pass  # The shim or the MPS pod has the active lock for a moment.
            except Problem as problem:
                waiting.say(f"cannot undo the changes of unprepared claims: {problem}")
                tries += 1
        elif not users:
            return
        time.sleep(1)
