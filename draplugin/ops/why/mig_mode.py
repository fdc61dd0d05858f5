"""What to add when a pod asks for a whole GPU where the admin has partitioned them, or for MIG where nobody has."""

from draplugin.cluster.features import COUNTERS_CRASH, crashes_on_counters
from draplugin.ops.text import some
from draplugin.ops.view.devices import Key
from draplugin.ops.why.availability import Availability
from draplugin.ops.why.cel import Subject, matches
from draplugin.ops.why.requests import DeviceRequest, driver_of, expressions
from draplugin.ops.why.scheduler.inventory import Entry


def in_mig_mode(availability: Availability, request: DeviceRequest) -> str:
    """Of the GPUs that would match if they were whole, as the end of a sentence."""
    if not _selects(availability, request, "gpu"):
        return ""
    whole = {entry.key for entry in availability.entries if not entry.device.parent}
    parts: dict[Key, list[Entry]] = {key: [] for key, gpu in availability.snapshot.devices.items() if gpu.not_offered}
    for entry in (entry for entry in availability.entries if _text(entry, "type") == "mig" and not entry.counters):
        if (gpu := (entry.device.driver, entry.device.pool, entry.device.parent or "")) not in whole:
            parts.setdefault(gpu, []).append(entry)
    if availability.in_class(request.device_class).chosen:
        parts = {gpu: entries for gpu, entries in parts.items() if _would_match(request, entries)}
    if not parts:
        return ""
    gpus = some(f"{name} on {pool}" for _, pool, name in parts)
    profiles = some(filter(None, (_text(entry, "profile") for entries in parts.values() for entry in entries)))
    offer = f"ask for one of their MIG devices ({profiles}), or " if profiles else ""
    return f". MIG mode is on for {gpus}, and such a GPU is not offered whole: {offer}turn it off"


def without_mig(availability: Availability, request: DeviceRequest) -> str:
    if not _selects(availability, request, "mig"):
        return ""
    none = ". No GPU has a MIG instance that fits it, and none is made on demand"
    if crashes_on_counters(availability.snapshot.server_version):
        return f"{none}: dynamicMig has no effect, since {COUNTERS_CRASH}"
    return f"{none}, which needs the chart's dynamicMig"


def _selects(availability: Availability, request: DeviceRequest, kind: str) -> bool:
    """Whether it asks our driver for that type of device."""
    found = availability.snapshot.device_class[request.device_class]
    if (driver := driver_of(found)) not in availability.snapshot.our_drivers:
        return False
    sample = Subject(str(driver), {"attributes": {"type": {"string": kind}}}, is_partial=True)
    return False not in (matches(each, sample) for each in expressions(found["spec"]))


def _would_match(request: DeviceRequest, parts: list[Entry]) -> bool:
    attributes = (parts[0].subject.attributes if parts else {}).copy()
    driver = parts[0].device.driver if parts else ""
    whole = Subject(driver, {"attributes": attributes | {f"{driver}/type": {"string": "gpu"}}}, is_partial=True)
    return all(matches(each, whole) for each in request.selectors)


def _text(entry: Entry, name: str) -> str | None:
    return entry.subject.attributes.get(entry.subject.qualified(name), {}).get("string")
