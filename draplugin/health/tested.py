"""Each GPU's last thorough test, and the speed of its copies beside its own past. It outlasts reboots."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from draplugin.health.model import Finding, Health, degraded
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir

_SPEEDS_KEPT = 8
_SLOW_RATIO = 0.7
_RETRY_SECONDS = 3600


@dataclass(frozen=True)
class Tested:
    at: float = 0
    could_run: bool = True
    # In bytes a second: the last one, and those that were not slow.
    speed: float = 0
    usual_speeds: tuple[float, ...] = ()

    @property
    def slowness(self) -> Finding | None:
        # One earlier figure could be the odd one.
        if len(speeds := sorted(self.usual_speeds)) < 2:
            return None
        if self.speed >= _SLOW_RATIO * (usual := speeds[(len(speeds) - 1) // 2]):
            return None
        fault = f"it copies {self.speed / 1e9:.0f} GB/s, and used to copy {usual / 1e9:.0f}"
        return degraded("slow-copies", fault, "check its clocks, power limit and cooling")

    def after(self, now: float, *, could_run: bool, speed: float = 0) -> "Tested":
        tested = replace(self, at=now, could_run=could_run, speed=speed or self.speed)
        is_usual = speed and not tested.slowness
        return replace(tested, usual_speeds=(*self.usual_speeds, speed)[-_SPEEDS_KEPT:]) if is_usual else tested

    def is_due(self, now: float, interval: float | None, *, is_suspect: bool) -> bool:
        wait = interval or math.inf
        if is_suspect:
            wait = 0 if self.could_run else _RETRY_SECONDS
        elif self.slowness or (interval and not self.could_run):
            wait = min(wait, _RETRY_SECONDS)
        # A time in the future is from a clock that was wrong.
        return wait < math.inf and not self.at <= now < self.at + wait


def with_slowness(verdicts: Mapping[str, Finding], tested: Mapping[str, Tested]) -> dict[str, Finding]:
    """Any other finding says more."""
    slow = {uuid: slowness for uuid, each in tested.items() if (slowness := each.slowness)}
    return {
        key: slow.get(key, found) if found.health == Health.HEALTHY and not found.reason else found
        for key, found in verdicts.items()
    }


class TestedStore:
    def __init__(self, folder: SafeDir) -> None:
        self._file = ChecksummedFile(folder, "tests.json")
        # By UUID. It is replaced and never modified, so any thread may read it.
        self.latest: dict[str, Tested] = {}
        with suppress(msgspec.ValidationError):
            self.latest = msgspec.convert(self._file.read().get("gpus", {}), dict[str, Tested])

    def get(self, uuid: str) -> Tested:
        return self.latest.get(uuid) or Tested()

    def put(self, uuid: str, tested: Tested) -> None:
        self.latest = self.latest | {uuid: tested}
        with suppress(OSError):  # At worst, the next driver tests it again.
            self._file.update(gpus=msgspec.to_builtins(self.latest))
