"""The order of the GPUs in the slices. The scheduler takes the first that are free, so this chooses them.

One order has to serve requests of any size, and cannot suit them all: one GPU should be the spare half of a pair, and
two should be a whole pair. A poor set costs far more than a broken pair, so the best set comes first, unless the node
seems to get only claims for one GPU.
"""

import itertools
import threading
from collections import deque
from collections.abc import Mapping, Sequence

from draplugin.claims.records import Record
from draplugin.cluster.slices import devices_of, is_labelled_ours
from draplugin.driver.devices import gpu_of
from draplugin.driver.observer import NodeObserver
from draplugin.driver.snapshot import NodeSnapshot
from draplugin.driver.state import NodeState
from draplugin.gpu.closeness import closeness
from draplugin.gpu.scanner import Scan
from draplugin.health.model import Health
from draplugin.loops import UNTIL_WOKEN, Signal

# A node seems so if it has had this many claims at least, and all of the latest were for one GPU.
_LEAST_SINGLES, _REMEMBERED = 3, 8
_USUAL_COUNTS = (2, 4, 8)

Scores = Mapping[str, Mapping[str, int]]


def improved(order: Sequence[str], free: Sequence[str], scores: Scores, *, for_singles: bool) -> tuple[str, ...]:
    """The same order unless another gives the next claim better GPUs, since a change costs a write."""

    def pull(gpu: str, others: Sequence[str]) -> int:
        return sum(scores[gpu][other] for other in others)

    def worth(gpus: Sequence[str]) -> list[int]:
        if for_singles:
            return [-pull(gpu, free) for gpu in gpus[:1]]
        return [sum(pull(gpu, gpus[:count]) for gpu in gpus[:count]) for count in _USUAL_COUNTS]

    def next_pair(pair: tuple[str, str]) -> tuple[int, int]:
        return scores[pair[0]][pair[1]] + sum(pull(gpu, best) for gpu in pair), sum(pull(gpu, rest) for gpu in pair)

    best: list[str] = []
    while len(rest := [gpu for gpu in free if gpu not in best]) > 1:
        if for_singles:
            best.append(min(rest, key=lambda gpu: pull(gpu, rest)))
        else:
            best += max(itertools.combinations(rest, 2), key=next_pair)
    if worth(best := best + rest) <= worth([gpu for gpu in order if gpu in free]):
        return tuple(order)
    # The others keep their natural order, in which neighbours that are released together stay together.
    return (*best, *(gpu for gpu in scores if gpu not in free))


class GpuOrder:
    def __init__(self, state: NodeState, observer: NodeObserver) -> None:
        self._state = state
        self._observer = observer
        self._lock = threading.Lock()
        self._scan: Scan | None = None
        # Empty if the order makes no difference.
        self._scores: Scores = {}
        self._order: tuple[str, ...] = ()
        self._made_for: object = None
        self._counts: deque[int] = deque(maxlen=_REMEMBERED)
        self._counted: set[str] = set()
        self.changed = Signal()

    @property
    def follows_claims(self) -> bool:
        return bool(self._scores)

    def step(self) -> float:
        if self.follows_claims and (snapshot := self._observer.snapshot()):
            before = self._order
            if self.of(snapshot) != before:
                self.changed.notify()
        return UNTIL_WOKEN

    def of(self, snapshot: NodeSnapshot) -> tuple[str, ...]:
        """Empty if all GPUs are equally close."""
        with self._lock:
            if snapshot.scan is not self._scan:
                self._scan, self._scores, self._made_for = snapshot.scan, self._scores_of(snapshot), None
                known = dict.fromkeys((*(self._order or self._published()), *self._scores))
                self._order = tuple(name for name in known if name in self._scores)
            if self._scores:
                wanted = free, for_singles = self._free(snapshot), self._has_only_singles()
                if wanted != self._made_for:
                    self._order = improved(self._order, free, self._scores, for_singles=for_singles)
                    self._made_for = wanted
            return self._order

    def _scores_of(self, snapshot: NodeSnapshot) -> Scores:
        gpus = {name: usable for name, usable in snapshot.catalog.gpus.items() if not usable.gpu.mig.enabled}
        # Shares leave their GPU on offer, and through an NVSwitch any two GPUs are as close as any others.
        if self._state.context.sharing.shares or any(usable.gpu.has_nvswitch for usable in gpus.values()):
            return {}
        scores = {a: {b: closeness(gpus[a], gpus[b]) if a != b else 0 for b in gpus} for a in gpus}
        return scores if len({scores[a][b] for a, b in itertools.combinations(gpus, 2)}) > 1 else {}

    def _published(self) -> list[str]:
        """So that a new driver has nothing to write."""
        slices = filter(is_labelled_ours, self._state.context.cache.slices)
        return [device["name"] for found in slices for device in devices_of(found)]

    def _held(self) -> list[Record]:
        return [each for each in self._state.reservations.records() if self._state.checkpoint.holds.has(each.claim.uid)]

    def _free(self, snapshot: NodeSnapshot) -> list[str]:
        devices = (held.device for record in self._held() for held in record.held_devices)
        taken = set(map(gpu_of, (*devices, *snapshot.withheld)))
        return [
            gpu.name
            for gpu in snapshot.gpus
            if gpu.name in self._scores.keys() - taken and gpu.verdict.health == Health.HEALTHY and gpu.cordon is None
        ]

    def _has_only_singles(self) -> bool:
        records = {record.claim.uid: record for record in self._state.reservations.records()}
        for record in (record for uid, record in records.items() if uid not in self._counted):
            if count := len({held.device for held in record.held_devices}):
                self._counts.append(count)
        self._counted = set(records)
        return len(self._counts) >= _LEAST_SINGLES and max(self._counts) == 1
