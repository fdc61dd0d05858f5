"""Pod or GPU? XIDs 13 and 31 follow a faulty program from GPU to GPU, and stay with a faulty GPU."""

from collections.abc import Mapping
from dataclasses import replace

from draplugin.health.history import History
from draplugin.health.model import SUSPECT, degraded

_DAY = 24 * 3600
# A repeat is noted only this often, since each note is written to disk.
_REPEAT_SECONDS = 3600
_MOST_WORKLOADS = 16
# Two faulty programs in a day are common where people develop.
_WORKLOADS_TO_SUSPECT = 3
_SUSPICION = degraded(SUSPECT, "several unrelated workloads have had XID 13 or 31 on it", "it is tested when next free")


def gpus_of(workload: str, histories: Mapping[str, History], now: float) -> list[str]:
    """The UUIDs of those on which it has lately had a program error."""
    errors = {uuid: history.program_errors for uuid, history in histories.items()}
    return [uuid for uuid, times in errors.items() if workload in times and now - times[workload] < _DAY]


def after_program_error(histories: Mapping[str, History], uuid: str, workload: str, now: float) -> dict[str, History]:
    history = histories[uuid]
    # What a suspicion rests on does not expire.
    errors = {other: at for other, at in history.program_errors.items() if history.suspicion or now - at < _DAY}
    if workload not in errors or now - errors[workload] > _REPEAT_SECONDS:
        errors[workload] = now
    errors = dict(sorted(errors.items(), key=lambda error: error[1])[-_MOST_WORKLOADS:])
    after = {**histories, uuid: replace(history, program_errors=errors)}
    # A workload that fails on another GPU too is no witness against either.
    for gpu in gpus_of(workload, after, now):
        witnesses = [
            other
            for other, at in after[gpu].program_errors.items()
            if (after[gpu].suspicion or now - at < _DAY) and set(gpus_of(other, after, now)) <= {gpu}
        ]
        after[gpu] = replace(after[gpu], suspicion=_SUSPICION if len(witnesses) >= _WORKLOADS_TO_SUSPECT else None)
    return after
