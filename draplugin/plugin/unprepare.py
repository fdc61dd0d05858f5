"""Answers the kubelet's unprepare. It needs only the claim's UID, takes no lock, and never fails.

Whichever process the kubelet talks to does this itself, be it the shim or the driver. It only removes two files. The
active driver notices that later, and then frees the claim's devices and undoes any changes to its GPUs.
"""

import logging

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import Claim
from draplugin.plugin.stats import CallStats

log = logging.getLogger(__name__)


def unprepare(claim: Claim, *, checkpoint: Checkpoint, stats: CallStats) -> None:
    with stats.timing("unprepare"):
        checkpoint.unprepare(claim.uid)
    stats.add("unprepare", "ok")
    log.info("released claim %s", claim)
