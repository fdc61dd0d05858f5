"""What to say of requests that no node could satisfy, even if it were empty and had no fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from draplugin.cluster.features import COUNTERS_CRASH, crashes_on_counters
from draplugin.cluster.quantity import quantity_text
from draplugin.cluster.types import JsonObject
from draplugin.ops.text import draplugin, some
from draplugin.ops.view.devices import Key
from draplugin.ops.view.objects import expressions
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.attributes import absent, values_in
from draplugin.ops.why.availability import Availability
from draplugin.ops.why.cel import Subject, matches
from draplugin.ops.why.requests import DeviceRequest, driver_of, wish
from draplugin.ops.why.scheduler.inventory import Entry
from draplugin.ops.why.scheduler.placement import Placement, When
from draplugin.ops.why.scheduler.usage import Amount, amount

_ADVICE = "Waiting will not help: correct the claim, and create the pod again."


def never_fits(placement: Placement, nodes: Sequence[str], where: str = "") -> Cause:
    """`where` starts the reason, if these are only some of the nodes."""
    for choices in placement.requests:
        plain = [replace(request, constraints=()) for request in choices]
        if not replace(placement, requests=[plain]).could_fit(nodes):
            if len(plain) == 1 and (cause := _driver_missing(placement, plain[0])):
                return cause
            reasons = (f"{request}, and {where}{_why_not(placement, request, nodes)}." for request in plain)
            return Cause(Code.NO_MATCHING_DEVICE, f"It asks for {' Or else it asks for '.join(reasons)} {_ADVICE}")
    detail = f"It asks for {wish(placement.requests)}, and {where}{_why_not_together(placement, nodes)}. {_ADVICE}"
    return Cause(Code.NO_MATCHING_DEVICE, detail)


def selector_failures(placement: Placement, nodes: Sequence[str]) -> Iterator[str]:
    names = {None, *nodes}
    for request in placement.all_requests:
        for entry, failure in placement.availability.selected(request).failed:
            if entry.device.node in names:
                guard = f"; test for it first, with has() or .?{failure.missing}.orValue()" if failure.missing else ""
                yield f"a selector fails on {entry.device} ({failure.message}){guard}"


def _driver_missing(placement: Placement, request: DeviceRequest) -> Cause | None:
    snapshot = placement.snapshot
    driver = driver_of(snapshot.device_class[request.device_class])
    if not driver or any(found["spec"]["driver"] == driver for found in snapshot.slices):
        return None
    detail = f"No node publishes any device of {driver}"
    if driver in snapshot.our_drivers:
        return Cause(Code.DRIVER_MISSING, f"{detail}. See what its pods lack:", draplugin("doctor", driver))
    return Cause(Code.DRIVER_MISSING, f"{detail}. Install that driver, or see to its pods:", "kubectl get ds -A")


def _why_not(placement: Placement, request: DeviceRequest, nodes: Sequence[str]) -> str:
    availability = placement.availability
    in_class, selected = availability.in_class(request.device_class).entries, availability.selected(request)
    if not selected.chosen:
        values = values_in(request.selectors, in_class)
        for entry, failure in selected.failed[:1]:
            text = failure.missing and absent(availability, request.device_class, failure.missing, in_class)
            return (text or f"no device matches. A selector fails on {entry.device} ({failure.message})") + values
        if in_class:
            return f"no device matches{values}{_in_mig_mode(availability, request)}"
        hint = _in_mig_mode(availability, request) + _without_mig(availability, request)
        return f"no node has a device of that class{_in_other_classes(availability, request)}{hint}"
    if not availability.candidates(request):
        return _lacking_capacity(request, selected.entries)
    most = max((len(placement.candidates(request, node)) for node in nodes), default=0)
    if not most and any(name in availability.snapshot.node for name in availability.candidates(request) if name):
        names = {None, *nodes}
        nearby = [entry for entry in in_class if entry.device.node in names]
        return f"no device matches{values_in(request.selectors, nearby)}"
    if not most:
        devices = some(str(each.device) for found in availability.candidates(request).values() for each in found)
        return f"what matches ({devices}) is on no node of the cluster, or its slice's nodeSelector selects none"
    if any(each.booking.is_share for node in nodes for each in placement.candidates(request, node)):
        return "no node has room for so many shares"
    alone = replace(placement, requests=[[request]])
    aborted = alone.on(nodes, When.WITHOUT_HOLDERS_OR_FAULTS).aborted
    if most < (request.count or 1) or not (aborted or replace(alone, ignores_counters=True).could_fit(nodes)):
        mine = ", beside those that its other claims have" if most >= (request.count or 1) else ""
        return f"no node has more than {most} that match{mine}{_in_mig_mode(availability, request)}"
    return next(iter(aborted.values()), f"the {most} that match on a node overlap, so it cannot have as many at once")


def _in_other_classes(availability: Availability, request: DeviceRequest) -> str:
    others = (replace(request, device_class=name) for name in availability.snapshot.device_class if request.selectors)
    names = [each.device_class for each in others if any(is_sure for _, is_sure in availability.selected(each).chosen)]
    return f". Its selectors match devices of class {some(names)}" if names else ""


def _why_not_together(placement: Placement, nodes: Sequence[str]) -> str:
    plain = [[replace(request, constraints=()) for request in choices] for choices in placement.requests]
    if replace(placement, requests=plain).could_fit(nodes):
        return _unmet_constraint(placement, nodes)
    if aborted := placement.on(nodes, When.WITHOUT_HOLDERS_OR_FAULTS).aborted:
        return next(iter(aborted.values()))
    if replace(placement, requests=plain, ignores_counters=True).could_fit(nodes):
        return "no node has all of them at once, since they are parts of the same GPUs and would overlap"
    requests = [request for choices in plain for request in choices]
    by_node = ([c for request in requests for c in placement.candidates(request, node)] for node in nodes)
    best = max(({each.booking.device: each for each in candidates} for candidates in by_node), key=len, default={})
    counts = [min(request.count or 1 for request in choices) for choices in plain]
    if sum(counts) > len(best) and not any(each.booking.is_share for each in best.values()):
        return f"{' + '.join(map(str, counts))} = {sum(counts)} on one node, where no node has more than {len(best)}"
    return "though each request could be met, no one node can meet them all"


def _unmet_constraint(placement: Placement, nodes: Sequence[str]) -> str:
    requests = placement.all_requests
    constraints = list(dict.fromkeys(each for request in requests for each in request.constraints))
    for constraint in constraints:
        bound = [request for request in requests if constraint in request.constraints]
        for request in bound:
            entries = placement.availability.selected(request).entries
            if text := absent(placement.availability, request.device_class, constraint.attribute, entries):
                return f"for its {constraint}, {text}"
        only_this = [
            [replace(request, constraints=(constraint,) if request in bound else ()) for request in choices]
            for choices in placement.requests
        ]
        if not replace(placement, requests=only_this).could_fit(nodes):
            entries = list({e.key: e for r in bound for e in placement.availability.selected(r).entries}.values())
            values = ((e.device.node, str(e.subject.attributes.get(constraint.attribute))) for e in entries)
            groups = Counter(values)
            if constraint.is_distinct:
                most = max(Counter(node for node, _ in groups).values())
                return f"its {constraint} cannot be met: a node has at most {most} values of it"
            return f"its {constraint} cannot be met: on one node, at most {max(groups.values())} have the same value"
    return f"no node meets all of its constraints at once: {some(map(str, constraints))}"


def _lacking_capacity(request: DeviceRequest, entries: list[Entry]) -> str:
    tables = [entry.subject.entry.get("capacity") or {} for entry in entries]
    for name, asked in request.capacity.items():
        if not (capacities := [table[name] for table in tables if name in table]):
            have = some(name for table in tables for name in table) or "none"
            return f"no device has the capacity {name}; they have {have}"
        limits = [_largest_request(each) for each in capacities]
        if amount(asked) > max(limits):
            return f"the most that one device can give is {name} {quantity_text(max(limits))}"
    return "no one device can give all of that"


def _largest_request(capacity: JsonObject) -> Amount:
    policy = capacity.get("requestPolicy") or {}
    most = (policy.get("validRange") or {}).get("max") or [*(policy.get("validValues") or [capacity["value"]])][-1]
    return min(amount(most), amount(capacity["value"]))


def _in_mig_mode(availability: Availability, request: DeviceRequest) -> str:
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


def _without_mig(availability: Availability, request: DeviceRequest) -> str:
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
