"""Keeps a device from a new claim while a container of its last one still runs.

A release is supposed to mean that none does. But once a minute the kubelet releases the claims of force-deleted
pods, whatever their containers are doing.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from draplugin.claims.model import Claim, is_uid
from draplugin.claims.records import Record
from draplugin.errors import Busy


class Stragglers:
    def __init__(self, kubelet_dir: Path, processes: Path) -> None:
        """`processes` is the host's /proc."""
        self._pods = kubelet_dir / "pods"
        self._processes = processes
        # By device, the last claim to have it to itself, and the UIDs of that claim's pods.
        self._last: dict[str, tuple[Claim, tuple[str, ...]]] = {}

    def note(self, record: Record, pod_uids: Iterable[str]) -> None:
        for grant in record.grants:
            if not (grant.admin_access or grant.share):
                self._last[grant.device] = (record.claim, tuple(filter(is_uid, pod_uids)))

    def check(self, claim: Claim, devices: Iterable[str]) -> None:
        for device in devices:
            last, pod_uids = self._last.get(device, (claim, ()))
            if last.uid != claim.uid:
                if any(map(self._runs, pod_uids)):
                    raise Busy(
                        f"{device} is still held by claim {last}: the kubelet has released it, but a container of "
                        "its force-deleted pod still runs"
                    )
                self._last.pop(device, None)

    def _runs(self, pod_uid: str) -> bool:
        """Each container has a file from its pod's directory mounted, for its termination message."""
        if not os.path.exists(self._pods / pod_uid):
            return False
        mark, seen = f"/pods/{pod_uid}/containers/".encode(), set()
        for process in self._processes.glob("[0-9]*"):
            with suppress(OSError):
                if (namespace := os.readlink(process / "ns/mnt")) not in seen:
                    if mark in (process / "mountinfo").read_bytes():
                        return True
                    seen.add(namespace)
        return False
