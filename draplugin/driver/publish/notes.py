"""The annotations of a node's first slice, which tell `status` and `why` what its devices cannot."""

import itertools
import json
from collections.abc import Iterable

from draplugin.cluster.events import timestamp
from draplugin.cluster.types import JsonObject, ResourceSlice
from draplugin.driver.reports import NodeNote
from draplugin.driver.snapshot import NodeSnapshot, describe_mps
from draplugin.health.model import Health
from draplugin.names import GPUS_ANNOTATION

# A slice's annotations may have 256 KiB together, and a node 64 GPUs.
_MOST_TEXT_BYTES = 1000
_MOST_TROUBLES = 32


def node_note(snapshot: NodeSnapshot) -> str:
    scan = snapshot.scan
    note = NodeNote(troubles=list(scan.troubles), cdiHook=scan.hook, whyNoCdiHook=scan.why_no_hook)
    note["unusable"], note["passedOver"] = snapshot.unusable(), scan.passed_over_count
    if snapshot.node_group:
        note["nodeGroup"] = snapshot.node_group
    if snapshot.mps_troubles:
        note["mpsTroubles"] = describe_mps(snapshot.mps_troubles)
    return encoded(note)


def encoded(note: object) -> str:
    return json.dumps(_clipped(note))


def _clipped(note: object) -> object:
    """Some of its texts are what people have typed. The node has them whole."""
    if isinstance(note, dict):
        return {key: _clipped(value) for key, value in note.items()}
    if isinstance(note, list | tuple):
        return list(map(_clipped, note[:_MOST_TROUBLES]))
    if not isinstance(note, str) or len(json.dumps(note)) <= _MOST_TEXT_BYTES:
        return note
    sizes = itertools.accumulate(len(json.dumps(character)) - 2 for character in note)
    return note[: sum(size <= _MOST_TEXT_BYTES for size in sizes)] + "..."


class NoteTimes:
    """Adds since when each GPU has had its health and its cordon.

    A time is set only when that changes, so it costs no write of its own. A new driver takes the times from the slices.
    """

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
