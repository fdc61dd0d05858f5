"""Reads the kubelet's own checkpoint, to learn which unprepares it still owes us.

That includes claims whose prepare never reached us. The format is the kubelet's private one, so every
caller needs an answer for when it cannot be read.
"""

import json
from contextlib import suppress
from dataclasses import dataclass

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import Claim, Grant
from draplugin.errors import Problem
from draplugin.paths import NodePaths


@dataclass(frozen=True)
class Entry:
    claim: Claim
    # Empty until a prepare has succeeded.
    grants: tuple[Grant, ...]
    pod_uids: tuple[str, ...]


def read_ledger(paths: NodePaths) -> dict[str, Entry] | None:
    """Our driver's claims by UID; None if the kubelet's file is missing or not understood."""
    try:
        claims = json.loads(json.loads(paths.ledger.read_bytes())["Data"])
        if claims.get("kind") != "DRACheckpoint" or not claims["apiVersion"].endswith("/v1"):
            return None
        return {
            info["ClaimUID"]: Entry(
                Claim(info["ClaimUID"], info["Namespace"], info["ClaimName"]),
                tuple(
                    Grant(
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


def owed_claims(paths: NodePaths, checkpoint: Checkpoint) -> list[Claim]:
    """The claims for which a release is still to come."""
    ledger = read_ledger(paths)
    if ledger is None:
        return [Claim(uid) for uid in sorted(checkpoint.holds.uids())]
    return [entry.claim for entry in ledger.values()]


def restore_hold(paths: NodePaths, checkpoint: Checkpoint, uid: str) -> bool:
    """For a claim with no hold: whether the hold was lost rather than released. If so, it is made again.

    A release takes the claim's spec too, and the kubelet then stops listing the claim.
    """
    if not (checkpoint.specs.has(uid) and (entry := (read_ledger(paths) or {}).get(uid)) and entry.grants):
        return False
    with suppress(Problem):
        checkpoint.hold(uid)
    if checkpoint.specs.has(uid):
        return True
    checkpoint.release(uid)  # A release was between its two steps.
    return False
