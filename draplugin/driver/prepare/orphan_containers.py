"""Keeps a device from a new claim, and from being undone, while a container of an unprepared claim still runs.

An unprepare is supposed to mean that none does. But once a minute the kubelet unprepares the claims of force-deleted
pods, whatever their containers are doing. It also unprepares a shared claim when one of its pods is deleted before it
has started (kubernetes#140212).
"""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from draplugin.claims.model import Claim, is_uid
from draplugin.claims.records import Record
from draplugin.driver.prepare.reservations import Capacity
from draplugin.errors import DeviceHeld
from draplugin.storage.safe_dir import SafeDir

_PRUNE_EVERY = 16
_FILE = "users.json"


@dataclass(frozen=True)
class _User:
    claim: Claim
    pod_uids: tuple[str, ...]
    is_share: bool
    # What its shares of the device have booked.
    memory: int = 0
    shares: int = 0


class OrphanContainers:
    def __init__(self, kubelet_dir: Path, processes: Path, folder: SafeDir | None = None) -> None:
        """`processes` is the host's /proc. In `folder`, what is known outlives a restart of the driver."""
        self._pods = kubelet_dir / "pods"
        self._processes = processes
        # By device and claim UID. Each inner dict is replaced and never changed, so any thread may read it.
        self._users = _load(folder) if folder else {}
        self._folder, self._saved = folder, dict(self._users)
        self._lock = threading.Lock()

    def save(self) -> None:
        """It is not synced, since a reboot ends every container."""
        if self._folder and (users := dict(self._users)) != self._saved:
            content = msgspec.json.encode(users)
            with suppress(OSError):
                self._folder.write(_FILE, content, durable=False)
                self._saved = users

    def note(self, record: Record, pod_uids: Iterable[str]) -> None:
        pods = tuple(pod_uids)
        for allocated in record.held_devices:
            with self._lock:
                earlier = self._users.get(allocated.device, {})
                # Pruning reads the disk, so it is done only when a shared device has collected many users.
                if len(earlier) >= _PRUNE_EVERY and len(earlier) % _PRUNE_EVERY == 0:
                    earlier = {uid: user for uid, user in earlier.items() if any(map(self.is_known, user.pod_uids))}
                same = [each for each in record.allocated_devices if each.device == allocated.device]
                booked = sum(each.memory for each in same), sum(each.shares for each in same)
                user = _User(record.claim, pods, bool(allocated.share), *booked)
                self._users[allocated.device] = earlier | {record.claim.uid: user}

    def check(self, claim: Claim, devices: Iterable[str]) -> None:
        for device in devices:
            for user in self._users.get(device, {}).values():
                if user.claim.uid != claim.uid and self._still_runs(device, user):
                    raise _held(device, user)

    def check_beside(self, device: str, room: Capacity, is_booked: Callable[[str], bool]) -> None:
        """For a new share. `room` is what is left of the device beside it and the claims that `is_booked` picks."""
        memory, shares = room
        for uid, user in self._users.get(device, {}).items():
            takes_room = user.memory or user.shares or not user.is_share
            if takes_room and not is_booked(uid) and self._still_runs(device, user):
                memory, shares = memory - user.memory, shares - user.shares
                if memory < 0 or shares < 0 or not user.is_share:
                    raise _held(f"too much of {device}" if user.is_share else device, user)

    def uses(self, device: str) -> bool:
        """For a device that no claim holds: whether a container still has it."""
        return any(self._still_runs(device, user) for user in self._users.get(device, {}).values())

    def uses_any(self, is_meant: Callable[[str], bool]) -> bool:
        """As `uses`, for all the devices that `is_meant` picks, also those that no longer exist."""
        return any(map(self.uses, filter(is_meant, list(self._users))))

    def claim_uids(self) -> set[str]:
        return {uid for users in list(self._users.values()) for uid in users}

    def has_claim(self, uid: str) -> bool:
        """For a claim that has no hold: whether a container of it still runs."""
        return any(self._still_runs(device, users[uid]) for device, users in dict(self._users).items() if uid in users)

    def _still_runs(self, device: str, user: _User) -> bool:
        if any(map(self.runs, user.pod_uids)):
            return True
        with self._lock:
            self._users[device] = {uid: other for uid, other in self._users[device].items() if other is not user}
        return False

    def is_known(self, pod_uid: str) -> bool:
        """Whether the kubelet still has the pod's directory."""
        return is_uid(pod_uid) and os.path.exists(self._pods / pod_uid)

    def runs(self, pod_uid: str) -> bool:
        """Each container has a file from its pod's directory mounted, for its termination message."""
        if not self.is_known(pod_uid):
            return False
        mark, seen = f"/pods/{pod_uid}/containers/".encode(), set()
        for process in self._processes.glob("[0-9]*"):
            with suppress(OSError):
                if (namespace := os.readlink(process / "ns/mnt")) not in seen:
                    if mark in (process / "mountinfo").read_bytes():
                        return True
                    seen.add(namespace)
        return False


def _held(what: str, user: _User) -> DeviceHeld:
    return DeviceHeld(
        f"{what} is still held by claim {user.claim}: the kubelet has unprepared it, but a container of its "
        "force-deleted pod still runs"
    )


def _load(folder: SafeDir) -> dict[str, dict[str, _User]]:
    try:
        return msgspec.json.decode(folder.read(_FILE), type=dict[str, dict[str, _User]])
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return {}
