"""Does a driver's undoing once, on a node that no longer has a driver."""

import os

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.folder import Folder
from draplugin.driver.hardware import Hardware
from draplugin.driver.holders import Holders
from draplugin.driver.naming import Names
from draplugin.driver.stragglers import Stragglers
from draplugin.errors import Problem
from draplugin.gpu.changer import Bystanders
from draplugin.gpu.scanner import Machine, scan
from draplugin.kubelet.ledger import read_ledger
from draplugin.kubelet.locks import lock_folder
from draplugin.paths import NodePaths


def undo_released(paths: NodePaths, machine: Machine) -> list[str]:
    """A line for each GPU on which something of ours is left."""
    try:
        if not machine.changes.uuids():
            return []
        checkpoint = Checkpoint(paths)
        active_lock = lock_folder(checkpoint.folder)
    except OSError as error:
        raise Problem(f"cannot read {paths.changes} ({error.strerror}): run this as root") from error
    if active_lock is None:
        raise Problem("a driver is running on this node, and undoes the changes of released claims by itself")
    try:
        # Holds first: the kubelet lists a claim before it asks for it.
        held, ledger = checkpoint.holds.uids(), read_ledger(paths)
        for uid in () if ledger is None else held - ledger.keys():
            checkpoint.release(uid)  # Another vendor's plugin has unprepared it.
        stragglers = Stragglers(paths.kubelet_dir, machine.processes, Folder(paths.state))
        hardware = Hardware(machine, Holders(checkpoint, ledger or {}), Bystanders(), lambda: None, stragglers.uses)
        if hardware.changes():
            if not (found := scan(machine, lambda: True)).gpus:
                raise Problem("; ".join(found.troubles))
            hardware.undo_unwanted(found, Names(Folder(paths.state)).catalog(found))
        return [
            f"Left on {uuid}, for a pod that still runs or a GPU that does not answer: {changes}"
            for uuid, changes in hardware.changes().items()
        ]
    finally:
        os.close(active_lock)
