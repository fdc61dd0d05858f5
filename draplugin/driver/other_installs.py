"""The GPUs that pods hold through another install of draplugin on this node, under another driver name.

Its slices do not tell: it withdraws them when it gives way or is uninstalled, and its pods run on. Its checkpoint does.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.folder import Folder
from draplugin.claims.sealed import Damaged, SealedFile
from draplugin.driver.catalog import gpu_of
from draplugin.kubelet.ledger import read_ledger
from draplugin.paths import NodePaths


def held_by_other_installs(ours: NodePaths) -> dict[str, str]:
    """By GPU UUID, who holds it."""
    held: dict[str, str] = {}
    for name in Folder(ours.state.parents[1].resolve()).names():
        if name != ours.driver_name and (theirs := replace(ours, driver_name=name)).claims.is_dir():
            with suppress(OSError):
                held.update(_held(theirs))
    return held


def _held(paths: NodePaths) -> Iterator[tuple[str, str]]:
    checkpoint, ledger = Checkpoint(paths), read_ledger(paths)
    uuids = SealedFile(Folder(paths.state), "names.json").read().get("gpus")
    # A hold that the kubelet no longer lists was unprepared by some other plugin.
    for uid in checkpoint.holds.uids() if ledger is None else ledger.keys():
        record, entry = None, (ledger or {}).get(uid)
        with suppress(Damaged):
            record = checkpoint.records.read(uid)
        if holder := record or entry:
            for grant in holder.grants:
                if not grant.admin_access and isinstance(uuids, dict) and (uuid := uuids.get(gpu_of(grant.device))):
                    yield str(uuid), f"claim {holder.claim} of the driver {paths.driver_name}"
