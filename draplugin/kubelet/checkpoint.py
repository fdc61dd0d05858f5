"""Reads the kubelet's own checkpoint, dra_manager_state, to learn which claims it has yet to unprepare.

That includes claims whose prepare never reached us. The format is internal to the kubelet, so every caller must cope
with a file that cannot be read.
"""

import json
from contextlib import suppress
from dataclasses import dataclass

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.errors import Problem
from draplugin.paths import NodePaths


@dataclass(frozen=True)
class KubeletClaim:
    claim: Claim
    # Empty until a prepare has succeeded.
    allocated_devices: tuple[AllocatedDevice, ...]
    pod_uids: tuple[str, ...]


def read_kubelet_checkpoint(paths: NodePaths) -> dict[str, KubeletClaim] | None:
    """Our driver's claims by UID; None if the kubelet's file is missing or not understood."""
    try:
        claims = json.loads(json.loads(paths.kubelet_checkpoint.read_bytes())["Data"])
        if claims.get("kind") != "DRACheckpoint" or not claims["apiVersion"].endswith("/v1"):
            return None
        return {
            info["ClaimUID"]: KubeletClaim(
                Claim(info["ClaimUID"], info["Namespace"], info["ClaimName"]),
                tuple(
                    AllocatedDevice(
                        (device.get("RequestNames") or [""])[0], device["DeviceName"], share=device.get("ShareID") or ""
                    )
                    for device in info["DriverState"][paths.driver_name].get("Devices") or []
                ),
                tuple(sorted(info.get("PodUIDs") or ())),
            )
            for info in claims["ClaimInfoStateList"] or []
            if paths.driver_name in (info["DriverState"] or {})
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def pending_unprepares(checkpoint: Checkpoint) -> list[Claim]:
    """The claims that the kubelet has yet to unprepare. If its checkpoint cannot be read, those that have a hold."""
    kubelet_claims = read_kubelet_checkpoint(checkpoint.paths)
    if kubelet_claims is None:
        return [Claim(uid) for uid in sorted(checkpoint.holds.uids())]
    return [entry.claim for entry in kubelet_claims.values()]


def is_still_prepared(checkpoint: Checkpoint, uid: str) -> bool:
    """For a claim with no hold, which someone may have deleted.

    An unprepare removes the claim's spec too, and the kubelet then stops listing the claim. So a claim that still has
    both was not unprepared.
    """
    entry = (read_kubelet_checkpoint(checkpoint.paths) or {}).get(uid) if checkpoint.specs.has(uid) else None
    return bool(entry and entry.allocated_devices)


def restore_hold(checkpoint: Checkpoint, uid: str) -> bool:
    """Make the hold again of a claim that is still prepared. Returns whether it is."""
    if not is_still_prepared(checkpoint, uid):
        return False
    with suppress(Problem):
        checkpoint.hold(uid)
    if checkpoint.specs.has(uid):
        return True
    checkpoint.unprepare(uid)  # An unprepare had removed the hold, and not yet the spec.
    return False


def tidy(checkpoint: Checkpoint) -> None:
    """Remove the files of unprepared claims. Call it before giving up the active lock: this may be its last holder."""
    for uid in checkpoint.unheld():
        restore_hold(checkpoint, uid)
    checkpoint.tidy()
