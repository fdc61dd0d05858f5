"""Adds to the slice's annotation since when each GPU has had its health and its cordon.

A time is set only when that changes, so it costs no write of its own. A new driver takes the times from the slices.
"""

import json
from collections.abc import Iterable

from draplugin.cluster.events import timestamp
from draplugin.cluster.types import JsonObject, ResourceSlice
from draplugin.health.model import Health
from draplugin.names import GPUS_ANNOTATION


class NoteTimes:
    def __init__(self) -> None:
        self._last: dict[str, JsonObject] | None = None

    def added_to(self, annotation: str, observed: Iterable[ResourceSlice]) -> str:
        last, now = _published(observed) if self._last is None else self._last, timestamp()
        self._last = {name: _dated(note, last.get(name, {}), now) for name, note in json.loads(annotation).items()}
        return json.dumps(self._last)


def _dated(note: JsonObject, before: JsonObject, now: str) -> JsonObject:
    """What is already so when a GPU is first seen gets no time, unless it comes with one."""
    times = {}
    is_known = before.get("uuid") == note["uuid"]
    if note["health"] != Health.HEALTHY and is_known:
        is_same = before.get("health") == note["health"]
        times["since"] = (before.get("since") if is_same else None) or note.get("since") or (None if is_same else now)
    if note["cordon"] is not None and is_known:
        times["cordonSince"] = now if before.get("cordon") is None else before.get("cordonSince")
    return note | {key: time for key, time in times.items() if time}


def _published(slices: Iterable[ResourceSlice]) -> dict[str, JsonObject]:
    """Anyone who may edit a slice can put anything there."""
    for found in slices:
        try:
            notes = json.loads(found["metadata"]["annotations"][GPUS_ANNOTATION])
            return {name: dict(note) for name, note in notes.items()}
        except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
            continue
    return {}
