"""Works out a GPU's verdict from all that has been seen of it. These are pure functions of the steady clock.

A serious event, such as an XID, is reported only once. So it is remembered as a *fault* until something shows a repair.
A *symptom* is found by polling, and lasts for as long as the polls find it. A GPU that was taken out of service for
either returns once it has had neither for the settling time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from draplugin.gpu.model import MigState, Reading
from draplugin.health.model import (
    REMAP_PENDING,
    STARTING,
    SUSPECT,
    Cure,
    Finding,
    Health,
    Identity,
    Outage,
    degraded,
    unhealthy,
)
from draplugin.health.rules import DEADLY, LASTING, awaits_fabric, cure_of, gravity, symptoms

HEALTHY = Finding(Health.HEALTHY, "", "")
# A GPU that fails again within this time of its return is flapping. It is also the longest settling time.
_DAY = 24 * 3600
# A mild event shows for this many settling times.
_MILD_EVENT_FACTOR = 10
FABRIC_SECONDS = 300
# A repeated program error is noted only this often, since each note is written to disk.
_REPEAT_SECONDS = 3600
_MOST_WORKLOADS = 16
# Two faulty programs in a day are common where people develop.
_WORKLOADS_TO_SUSPECT = 3
_SUSPICION = degraded(SUSPECT, "several unrelated workloads have had XID 13 or 31 on it", "it is tested when next free")


@dataclass(frozen=True)
class History:
    boot_id: str
    # The gravest of `faults`, and of equals the first, which is likely the cause.
    fault: Finding | None = None
    # Energy and uncorrected errors, as last read. Less of either means a reset.
    counters: tuple[int | None, ...] | None = None
    symptoms: tuple[Finding, ...] = ()
    concern: Finding | None = None
    concern_until: float = 0
    # The most NVLinks that have been up at once, in any boot.
    most_nvlinks: int = 0
    # Why it is out of service, for as long as it is.
    out_for: Finding | None = None
    clean_since: float | None = None
    relapses: int = 0
    returned_at: float = 0
    awaits_fabric_since: float | None = None
    # This identifies the GPU once NVML no longer lists it.
    pci_bus_id: str | None = None
    product: str | None = None
    serial: str | None = None
    # When the fault or symptom that it is out for began; 0 once that has ended.
    failed_at: float = 0
    # As of the last reading that it answered.
    is_persistent: bool | None = None
    power_limit: int | None = None
    mig: MigState = field(default_factory=MigState)
    # Why it should be tested. Only a test or a `gpu clear` ends this.
    suspicion: Finding | None = None
    # By workload, when it last had XID 13 or 31 here.
    program_errors: dict[str, float] = field(default_factory=dict)
    # The most PCIe lanes that it has had in this slot.
    most_lanes: int = 0
    # Read it through `faults`: the first release does not know it, and leaves it behind when it ends a fault.
    all_faults: tuple[Finding, ...] = ()
    # Only a reading tells whether XID 64 means a reset or a new GPU.
    awaits_reading: bool = False

    @property
    def faults(self) -> tuple[Finding, ...]:
        if self.fault is None:
            return ()
        return self.all_faults if self.fault.code in (fault.code for fault in self.all_faults) else (self.fault,)

    @property
    def identity(self) -> Identity:
        return Identity(self.product, self.pci_bus_id, self.serial)

    @property
    def outage(self) -> Outage | None:
        if not (self.out_for and self.failed_at):
            return None
        cures = {cure_of(finding) for finding in (self.fault, *self.symptoms) if finding}
        cure = next((each for each in reversed(Cure) if each in cures), None)
        cure = None if self.awaits_reading and cure == Cure.RESET else cure
        is_dead = any(finding.code in DEADLY for finding in (*self.faults, *self.symptoms))
        return Outage(self.failed_at, cure, bool(self.fault), is_dead)

    @property
    def needs_reset(self) -> bool:
        return any(finding.needs_reset for finding in (self.fault, *self.symptoms) if finding)


@dataclass(frozen=True)
class Expected:
    """What a reading is compared with, besides the GPU's own history."""

    # How many NVLinks the node's other GPUs of its model have, where NVSwitches give all the same number.
    nvlinks: int = 0
    # How long joining the fabric may take; None if the GPU need not join.
    fabric_seconds: float | None = FABRIC_SECONDS


_ON_ITS_OWN = Expected()


def in_boot(history: History, boot_id: str) -> History:
    if boot_id == history.boot_id:
        return history
    history = replace(history, boot_id=boot_id, fault=None, counters=None, concern=None)
    return replace(history, awaits_fabric_since=None, failed_at=0)


def after_event(history: History, finding: Finding, now: float, settle: float) -> History:
    if finding.health != Health.UNHEALTHY:
        return replace(history, concern=finding, concern_until=now + _MILD_EVENT_FACTOR * settle)
    if finding.code not in (fault.code for fault in history.faults):
        history = _with_faults(history, (*history.faults, finding))
        history = replace(history, awaits_reading=history.awaits_reading or finding.code == "xid-64")
    return _taken_out(history, now)


def after_regrading(
    history: History, regraded: Callable[[Finding], Finding | None], now: float, settle: float
) -> History:
    """Applies today's grades to the XIDs that still count. One that was ignored, or has faded, caused no verdict."""
    concern = history.concern if now < history.concern_until else None
    changed = [finding for finding in (*history.faults, concern) if finding and regraded(finding) != finding]
    history = _with_faults(history, tuple(fault for fault in history.faults if fault not in changed))
    if concern in changed:
        history = replace(history, concern=None, concern_until=0)
    for finding in filter(None, map(regraded, changed)):
        history = after_event(history, finding, now, settle)
    if history.out_for is None or regraded(history.out_for) == history.out_for:
        return history
    if out_for := _gravest(history):
        return replace(history, out_for=out_for)
    # It should never have left, so this is neither a return nor a relapse.
    return replace(history, out_for=None, clean_since=None, failed_at=0, relapses=max(0, history.relapses - 1))


def after_reading(
    history: History, reading: Reading, boot_id: str, now: float, settle: float, expected: Expected = _ON_ITS_OWN
) -> History:
    history, reading = _allowing_for_fabric(in_boot(history, boot_id), reading, now, expected.fabric_seconds)
    # A failed remap is for good, also while the GPU does not tell.
    has_failed_remap = reading.remap_failed is None and any(each.code == "remap-failed" for each in history.symptoms)
    reading = replace(reading, remap_failed=True) if has_failed_remap else reading
    found = tuple(symptoms(reading, max(history.most_nvlinks, expected.nvlinks), history.most_lanes))
    if reading.failure is None:
        counters = (reading.energy, reading.uncorrected_errors) if reading.is_persistent else (None, None)
        history = _with_faults(history, () if _was_repaired(history, counters, reading) else history.faults)
        history = replace(history, counters=counters, is_persistent=reading.is_persistent)
        history = replace(history, power_limit=reading.power_limit or history.power_limit)
    history = replace(
        history,
        symptoms=found,
        most_nvlinks=max(history.most_nvlinks, reading.nvlinks_up or 0),
        most_lanes=max(history.most_lanes, reading.pcie_lanes or 0),
        awaits_reading=False,
    )
    may_pass = found and found[0].health == Health.DEGRADED and found[0].code not in LASTING
    if may_pass and history.concern_until < now + settle:
        # It is kept for a while, so that a slowdown that comes and goes is reported once.
        history = replace(history, concern=found[0], concern_until=now + settle)
    if _gravest(history):
        return _taken_out(history, now)
    history = replace(history, failed_at=0)
    if history.awaits_fabric_since is not None:
        return after_silence(history)  # Whether it will join is not known yet.
    return _settling(history, now, settle) if history.out_for else history


def after_reset(history: History, now: float) -> History:
    """For a reset that the driver has made and tested itself. A GPU that had failed still has to settle."""
    clean_since = now if history.out_for else None
    return replace(history, fault=None, symptoms=(), counters=None, concern=None, failed_at=0, clean_since=clean_since)


def gpus_of(workload: str, histories: Mapping[str, History], now: float) -> list[str]:
    """The UUIDs of those on which it has lately had a program error."""
    errors = {uuid: history.program_errors for uuid, history in histories.items()}
    return [uuid for uuid, times in errors.items() if workload in times and now - times[workload] < _DAY]


def after_program_error(histories: Mapping[str, History], uuid: str, workload: str, now: float) -> dict[str, History]:
    """Pod or GPU? XIDs 13 and 31 follow a faulty program from GPU to GPU, and stay with a faulty GPU."""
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


def after_test(history: History, failure: str | None, now: float) -> History:
    history = replace(history, suspicion=None, program_errors={})
    if failure is None:
        return history
    return after_event(history, unhealthy("failed-test", f"it failed a test ({failure})", "reset the GPU"), now, 0)


def after_silence(history: History) -> History:
    """Time with no readings does not count towards settling."""
    return replace(history, clean_since=None) if history.clean_since else history


def verdict(history: History, silence: str | None, now: float, settle: float) -> Finding:
    """`silence` is why there is no recent reading, if there is none."""
    if out_for := history.out_for:
        if history.clean_since is None:
            return out_for
        wait = _settling_time(history, settle)
        return replace(
            out_for, reason=f"repaired, and back in service after {wait:g} s with no fault (was: {out_for.reason})"
        )
    if silence:
        return Finding(Health.UNKNOWN, "unknown", silence)
    if history.awaits_fabric_since is not None:
        return STARTING
    if history.suspicion and not (history.symptoms and history.symptoms[0].code == REMAP_PENDING):
        return history.suspicion
    if history.symptoms:
        return history.symptoms[0]
    return history.concern if history.concern and now < history.concern_until else HEALTHY


def _allowing_for_fabric(
    history: History, reading: Reading, now: float, seconds: float | None
) -> tuple[History, Reading]:
    """Notes since when the GPU has waited for its fabric. While it may still wait, its links are not judged."""
    excused = replace(reading, fabric_state=None, nvlinks_up=None)
    if seconds is None:
        # Its partition decides whether it joins, and how many of its NVLinks are up.
        judged = excused if awaits_fabric(reading) else replace(reading, nvlinks_up=None)
        return replace(history, awaits_fabric_since=None), judged
    if not awaits_fabric(reading):
        return replace(history, awaits_fabric_since=None), reading
    since = now if history.awaits_fabric_since is None else min(history.awaits_fabric_since, now)
    return replace(history, awaits_fabric_since=since), excused if now - since < seconds else reading


def _with_faults(history: History, faults: tuple[Finding, ...]) -> History:
    if faults == history.faults == history.all_faults:
        return history
    return replace(history, fault=max(faults, key=gravity, default=None), all_faults=faults)


def _gravest(history: History) -> Finding | None:
    """Of all that keeps it out of service."""
    grave = (each for each in (history.fault, *history.symptoms) if each and each.health == Health.UNHEALTHY)
    return max(grave, key=gravity, default=None)


def _was_repaired(history: History, counters: tuple[int | None, ...], reading: Reading) -> bool:
    pairs = zip(counters, history.counters or (), strict=False)
    restarted = any(now is not None and then is not None and now < then for now, then in pairs)
    # It is no sign of a repair that a GPU answers again, or does not support the query.
    pending = reading.retirement_pending if reading.remap_pending is None else reading.remap_pending
    is_over = {"reset-required": True, "recovery-action": reading.recovery_action == 0, "remap-pending": pending == 0}
    asked = [
        each.code
        for each in history.symptoms
        if each.code in is_over and (each.needs_reset or each.code == "remap-pending")
    ]
    return restarted or (bool(asked) and all(map(is_over.get, asked)))


def _taken_out(history: History, now: float) -> History:
    relapses = history.relapses
    if history.clean_since is not None:
        relapses += 1
    elif history.out_for is None:
        relapses = relapses + 1 if now - history.returned_at < _DAY else 0
    out_for = _gravest(history)
    return replace(history, out_for=out_for, clean_since=None, relapses=relapses, failed_at=history.failed_at or now)


def _settling(history: History, now: float, settle: float) -> History:
    since = now if history.clean_since is None else min(history.clean_since, now)
    if now - since < _settling_time(history, settle):
        return replace(history, clean_since=since)
    return replace(history, out_for=None, clean_since=None, returned_at=now)


def _settling_time(history: History, settle: float) -> float:
    return min(settle * (1 << min(history.relapses, 20)), _DAY)
