"""Keeps a GPU that cannot make up its mind from flooding the API server."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from draplugin.health.model import REMAP_PENDING, STARTING, SUSPECT, Finding, Health

_BURST = 10
_SECONDS_PER_CHANGE = 20
# A change of nothing but the reason may use up only the rest, so that one that matters seldom waits.
_RESERVE = 7


@dataclass
class _Shown:
    verdict: Finding
    allowance: float
    counted_at: float


class Damper:
    """A verdict that takes a device out of service shows at once. Other changes come in a burst, and then slowly."""

    def __init__(self) -> None:
        self._shown: dict[str, _Shown] = {}

    def forget(self, key: str) -> None:
        self._shown.pop(key, None)

    def damped(self, verdicts: Mapping[str, Finding]) -> dict[str, Finding]:
        now = time.monotonic()
        self._shown = {key: self._shown.get(key) or _Shown(verdict, _BURST, now) for key, verdict in verdicts.items()}
        for key, shown in self._shown.items():
            shown.allowance = min(_BURST, shown.allowance + (now - shown.counted_at) / _SECONDS_PER_CHANGE)
            shown.counted_at, verdict = now, verdicts[key]
            is_acted_on = not {REMAP_PENDING, SUSPECT}.isdisjoint((verdict.code, shown.verdict.code))
            needed = 1 if is_acted_on or not verdict.health == shown.verdict.health == Health.DEGRADED else 1 + _RESERVE
            if verdict != shown.verdict and (shown.allowance >= needed or _gravity(verdict) > _gravity(shown.verdict)):
                shown.verdict, shown.allowance = verdict, max(0, shown.allowance - 1)
        return {key: shown.verdict for key, shown in self._shown.items()}


def _gravity(verdict: Finding) -> int:
    return 2 if verdict.health == Health.UNHEALTHY else int(verdict == STARTING)
