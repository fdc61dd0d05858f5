"""Listens for NVML's events, such as XIDs. It also polls, since events from before its start are lost."""

import ctypes
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pynvml

from draplugin.gpu.model import Event, EventKind, Failure, Reading
from draplugin.gpu.worker import mig
from draplugin.gpu.worker.calls import SET_UP_ERRORS, field_value, if_it_answers, initialised_for, open_gpu, optional
from draplugin.gpu.worker.nvlink import Fabric, FabricByCuda, Links, read_fabric
from draplugin.gpu.worker.usage import OpenGpu, UsageReader
from draplugin.gpu.worker.wear import Wear

_EVENTS = {
    pynvml.nvmlEventTypeXidCriticalError: EventKind.XID,
    pynvml.nvmlEventTypeDoubleBitEccError: EventKind.DOUBLE_BIT_ERROR,
    pynvml.nvmlEventTypeSingleBitEccErrorStorm: EventKind.ECC_STORM,
    pynvml.nvmlEventTypeDramRetirementFailure: EventKind.STATE_CHANGED,
    pynvml.nvmlEventTypeGpuUnavailableError: EventKind.STATE_CHANGED,
    pynvml.nvmlEventTypeGpuRecoveryAction: EventKind.STATE_CHANGED,
    pynvml.nvmlEventMigConfigChange: EventKind.MIG_CHANGED,
}
_FAILURES = {
    pynvml.NVML_ERROR_GPU_IS_LOST: Failure.LOST,
    pynvml.NVML_ERROR_NOT_FOUND: Failure.NOT_LISTED,
    pynvml.NVML_ERROR_RESET_REQUIRED: Failure.RESET_REQUIRED,
} | dict.fromkeys(SET_UP_ERRORS, Failure.NO_ACCESS)
# After an event, the next poll comes this soon: promptly, but once for a burst.
_AFTER_EVENT_SECONDS = 0.5
# How long a poll waits for the usage. A listener has events to pass on, and sends late figures with its next poll.
_LISTENERS_USAGE_SECONDS = 0.25
_LISTENERS_READING_SECONDS = 1
_CHECKERS_USAGE_SECONDS = 2
_THREAD_SWITCH_SECONDS = 0.002
_WHOLE_GPU = 0xFFFFFFFF

Message = dict[str, Any]
_LAST_CHANCE_SECONDS = 0.5


class Backlog:
    """Lets a second thread send the events that a listener has not sent yet, so that it can be ended with none lost."""

    def __init__(self) -> None:
        self.gpus: _Gpus | None = None
        # Set while the listener's own thread waits for an event, and so has none in hand.
        self.is_waiting = threading.Event()

    def flush(self, send: Callable[[Message], None]) -> None:
        if self.gpus is None:
            return
        while found := self.gpus.next_event(0, threading.Event()):
            send(found)
        # The listener's thread may have taken an event this instant, and be about to run.
        time.sleep(_THREAD_SWITCH_SECONDS)
        self.is_waiting.wait()
        send({"flushed": True})


def watch(
    nvml: Any,
    bus_ids: Mapping[str, str | None],
    seconds: float,
    mask: AbstractContextManager[object] | None = None,
    backlog: Backlog | None = None,
    *,
    with_usage: bool = True,
    stall_seconds: float = 30,
    switched: Collection[str] = (),
    start_cuda: Callable[[list[str]], int | None] = lambda uuids: None,
) -> Iterator[Message]:
    """Readings of these GPUs, by UUID, every so many seconds, and their events in between. With 0, just once.

    `switched` are the UUIDs of those that have NVSwitches.
    """
    with initialised_for(nvml, bus_ids, mask or nullcontext()):
        gpus = _Gpus(nvml, bus_ids, switched, FabricByCuda(start_cuda), poll_seconds=seconds)
        wait_seconds = min(_LISTENERS_READING_SECONDS, stall_seconds) if seconds else stall_seconds
        poller = Poller(gpus.read, wait_seconds=wait_seconds, stall_seconds=stall_seconds)
        backlog = backlog or Backlog()
        backlog.gpus = gpus
        usage = UsageReader(nvml, _LISTENERS_USAGE_SECONDS if seconds else _CHECKERS_USAGE_SECONDS)
        while True:
            if readings := poller.poll(bus_ids):
                yield {"readings": gpus.completed(readings, usage if with_usage else None)}
                if not seconds:
                    return
            elif not seconds:
                time.sleep(_AFTER_EVENT_SECONDS)
            next_poll = time.monotonic() + seconds
            while (remaining := next_poll - time.monotonic()) > 0:
                if found := gpus.next_event(remaining, backlog.is_waiting):
                    yield found
                    next_poll = min(next_poll, time.monotonic() + _AFTER_EVENT_SECONDS)


class _Gpus:
    def __init__(
        self,
        nvml: Any,
        bus_ids: Mapping[str, str | None],
        switched: Collection[str],
        fabric_by_cuda: FabricByCuda,
        *,
        poll_seconds: float,
    ) -> None:
        self._nvml = nvml
        self._bus_ids = bus_ids
        self._switched = switched
        self._fabric_by_cuda = fabric_by_cuda
        self._poll_seconds = poll_seconds
        self._listens = bool(poll_seconds)
        self._event_set: object = None
        self._handles: dict[str, Any] = {}
        self._links: dict[str, Links] = {}
        self._wear: dict[str, Wear] = {}
        self._is_in_mig_mode: dict[str, bool] = {}
        # By UUID, whether its XIDs are among the events. One whose registration has failed is not here.
        self._registered: dict[str, bool] = {}

    def completed(self, readings: dict[str, Reading], usage_reader: UsageReader | None) -> dict[str, Message]:
        untold = [uuid for uuid in self._switched if uuid in readings and _says_nothing_of_its_fabric(readings[uuid])]
        if untold and self._fabric_by_cuda.is_missing(untold):
            waiting = pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED
            readings |= {uuid: replace(readings[uuid], fabric_state=waiting) for uuid in untold}
        answering = {
            uuid: OpenGpu(self._handles[uuid], is_in_mig_mode=reading.mig_instances is not None)
            for uuid, reading in readings.items()
            if reading.failure is None
        }
        usage = usage_reader.read(answering) if usage_reader else {}
        return {uuid: vars(reading) | {"usage": usage.get(uuid)} for uuid, reading in readings.items()}

    def opened(self) -> tuple[Any, dict[str, OpenGpu]]:
        """NVML, and the GPUs that have been read."""
        modes = dict(self._is_in_mig_mode)
        return self._nvml, {uuid: OpenGpu(self._handles[uuid], mode) for uuid, mode in modes.items()}

    def read(self, uuid: str) -> Reading:
        began = time.monotonic()
        try:
            if uuid not in self._handles:
                self._handles[uuid] = handle = open_gpu(self._nvml, uuid, self._bus_ids[uuid])
                self._wear[uuid] = Wear(self._nvml, handle, self._poll_seconds)
                self._links[uuid] = Links(self._nvml, handle)
            if self._listens and uuid not in self._registered:
                if_it_answers(self._register, uuid)
            has_events = self._registered.get(uuid, False) if self._listens else None
            reading = _read(self._nvml, self._handles[uuid], self._links[uuid], self._wear[uuid], has_events)
            self._is_in_mig_mode[uuid] = reading.mig_instances is not None
        except pynvml.NVMLError as error:
            reading = Reading(failure=_FAILURES.get(error.value) or str(error))
        return replace(reading, began=began, ended=time.monotonic())

    def _register(self, uuid: str) -> None:
        nvml, handle = self._nvml, self._handles[uuid]
        if self._event_set is None:
            self._event_set = nvml.nvmlEventSetCreate()
        # One unsupported bit would make the whole registration fail.
        if wanted := sum(_EVENTS) & (optional(nvml.nvmlDeviceGetSupportedEventTypes, handle) or 0):
            nvml.nvmlDeviceRegisterEvents(handle, wanted, self._event_set)
        self._registered[uuid] = bool(wanted & pynvml.nvmlEventTypeXidCriticalError)

    def next_event(self, seconds: float, is_waiting: threading.Event) -> Message | None:
        nvml = self._nvml
        is_waiting.set()
        if self._event_set is not None:
            try:
                data = nvml.nvmlEventSetWait_v2(self._event_set, int(seconds * 1000) + 1)
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_TIMEOUT:
                    return None
            else:
                is_waiting.clear()
                uuid = self._uuid_of(data.device)
                kind = _EVENTS.get(data.eventType, EventKind.STATE_CHANGED)
                event = Event(kind, data.eventData, self._instance_of(data, uuid))
                return {"uuid": uuid, "event": vars(event)} if uuid else None
        # A lost GPU fails the wait at once, without saying which it is. The next poll finds out.
        time.sleep(min(seconds, _AFTER_EVENT_SECONDS))
        return None

    def _instance_of(self, event: Any, uuid: str | None) -> int | None:
        # Outside MIG mode the ID means nothing, whatever it is. The GPU is not asked, since it may stall.
        is_of_instance = event.gpuInstanceId != _WHOLE_GPU and self._is_in_mig_mode.get(uuid or "")
        return int(event.gpuInstanceId) if is_of_instance else None

    def _uuid_of(self, device: Any) -> str | None:
        # By address first: a GPU that has just fallen off the bus no longer tells its UUID.
        for uuid, handle in list(self._handles.items()):
            if ctypes.cast(handle, ctypes.c_void_p).value == ctypes.cast(device, ctypes.c_void_p).value:
                return uuid
        with suppress(pynvml.NVMLError):
            return str(self._nvml.nvmlDeviceGetUUID(device))
        return None


def _read(nvml: Any, handle: object, links: Links, wear: Wear, has_events: bool | None) -> Reading:
    # Every GPU has a power state, so one that supports none of the rest still shows that it answers.
    optional(nvml.nvmlDeviceGetPerformanceState, handle)
    _, rows, remap_pending, remap_failed = if_it_answers(nvml.nvmlDeviceGetRemappedRows, handle) or (None,) * 4
    fabric, is_in_mig_mode = if_it_answers(read_fabric, nvml, handle) or Fabric(), mig.is_enabled(nvml, handle)
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    return Reading(
        has_events=has_events,
        recovery_action=if_it_answers(field_value, nvml, handle, pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION),
        remap_pending=remap_pending,
        remap_failed=remap_failed,
        remapped_rows=rows,
        retirement_pending=if_it_answers(nvml.nvmlDeviceGetRetiredPagesPendingStatus, handle),
        nvlinks_up=if_it_answers(links.count_up, (is_in_mig_mode, fabric.state)),
        fabric_state=fabric.state,
        fabric_failed=fabric.has_failed,
        fabric_summary=fabric.summary,
        slowdown_reasons=if_it_answers(_slowdown_reasons, nvml, handle),
        uncorrected_errors=if_it_answers(
            nvml.nvmlDeviceGetTotalEccErrors, handle, uncorrected, pynvml.NVML_VOLATILE_ECC
        ),
        energy=if_it_answers(nvml.nvmlDeviceGetTotalEnergyConsumption, handle),
        is_persistent=bool(if_it_answers(nvml.nvmlDeviceGetPersistenceMode, handle)),
        compute_mode=if_it_answers(nvml.nvmlDeviceGetComputeMode, handle),
        power_limit=if_it_answers(nvml.nvmlDeviceGetPowerManagementLimit, handle),
        mig_instances=[number for number, _ in mig.devices(nvml, handle)] if is_in_mig_mode else None,
        **wear.fields(),
    )


def _says_nothing_of_its_fabric(reading: Reading) -> bool:
    # In MIG mode it needs none.
    return reading.failure is None and reading.fabric_state is None and reading.mig_instances is None


def _slowdown_reasons(nvml: Any, handle: object) -> Any:
    reasons = optional(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    # Drivers before 535 have only this name for it.
    return optional(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) if reasons is None else reasons


@dataclass
class _Call:
    began: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)
    reading: Reading | None = None


class Poller:
    """Reads the GPUs in another thread, so that a call that stalls holds up no other GPU, and no event."""

    def __init__(self, read: Callable[[str], Reading], *, wait_seconds: float, stall_seconds: float) -> None:
        self._read = read
        self._wait_seconds = wait_seconds
        self._stall_seconds = stall_seconds
        self._calls: dict[str, _Call] = {}
        self._latest_began = 0.0

    def poll(self, uuids: Iterable[str]) -> dict[str, Reading]:
        """One that is late comes with a later poll. If none answers it is NVML that hangs, and no GPU is blamed."""
        due = [uuid for uuid in uuids if uuid not in self._calls]
        unread = iter(due)
        while not self._calls.keys() >= set(due):
            self._read_until_one_is_late(unread)
        nvml_answers = any(self._calls[uuid].reading for uuid in due)
        readings = {}
        for uuid, call in list(self._calls.items()):
            if may_have_stalled := nvml_answers and time.monotonic() >= call.began + self._stall_seconds:
                call.ended.wait(_LAST_CHANCE_SECONDS)
            if call.ended.is_set() and (reading := self._calls.pop(uuid).reading):
                readings[uuid] = reading
            elif may_have_stalled:
                readings[uuid] = Reading(began=time.monotonic(), ended=time.monotonic(), failure=Failure.STALLED)
        return readings

    def _read_until_one_is_late(self, unread: Iterator[str]) -> None:
        self._latest_began = time.monotonic()
        reader = threading.Thread(target=self._read_each, args=[unread], daemon=True)
        reader.start()
        while reader.is_alive() and (seconds := self._latest_began + self._wait_seconds - time.monotonic()) > 0:
            reader.join(seconds)

    def _read_each(self, unread: Iterator[str]) -> None:
        for uuid in unread:
            self._calls[uuid] = call = _Call()
            self._latest_began = call.began
            try:
                call.reading = self._read(uuid)
            finally:
                call.ended.set()
            if time.monotonic() >= call.began + self._wait_seconds:
                return  # Another thread has taken over.
