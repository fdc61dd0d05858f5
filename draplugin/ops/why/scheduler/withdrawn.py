"""The devices that our driver has taken out of its slices, as they would be if they were there.

Their attributes left with them. So each is modelled on a published device of the same product and MIG profile, and a
selector that needs more than that has no answer for it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from draplugin.cluster.types import JsonObject, SliceDevice
from draplugin.health.model import Health
from draplugin.names import NO_EXTENDED_RESOURCES
from draplugin.ops.view.devices import Device
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.cel import Subject
from draplugin.ops.why.scheduler.inventory import Entry

_OF_THE_PRODUCT = ("productName", "brand", "architecture", "cudaComputeCapability")
_OF_THE_NODE = ("driverVersion", "cudaDriverVersion")
_OF_THE_DEVICE = ("uuid", "addressingMode", "pciBusID", "pcieRoot", "numaNode")
# By what follows the GPU's name in a device's name, its MIG profile; empty for the whole GPU, or if it is not known.
Layout = dict[str, str]


def withdrawn_entries(snapshot: ClusterSnapshot, published: Sequence[Entry]) -> Iterator[Entry]:
    by_pool = defaultdict(list)
    # By product and by what follows the GPU's name; with None for that, any device of the product.
    by_kind: dict[tuple[object, object], Entry] = {}
    for entry in (entry for entry in published if entry.device.attribute("type") in ("gpu", "mig")):
        by_pool[entry.key[:2]].append(entry)
        product = entry.device.attribute("productName")
        by_kind[product, _suffix(entry.device)] = by_kind[product, None] = entry
    gpus = defaultdict(list)
    for device in snapshot.devices.values():
        if device.note and not device.parent:
            gpus[device.driver, device.pool].append(device)
    for pool, members in gpus.items():
        for gpu in members:
            for suffix, profile in _withdrawn(gpu, members, by_pool[pool]).items():
                part = replace(gpu, name=gpu.name + suffix, parent=gpu.name, published=None, holders=())
                device = snapshot.devices.get((*pool, part.name), part)
                if not device.published:
                    yield _modelled(device, gpu, profile, by_pool[pool], by_kind)


def _withdrawn(gpu: Device, gpus: list[Device], on_node: list[Entry]) -> Layout:
    if "withdrawn" in gpu.note:
        return _noted(gpu)
    is_in_order = gpu.health == Health.HEALTHY and gpu.cordon is None and not gpu.reason
    if is_in_order or gpu.not_offered or any(entry.device.gpu == gpu.name for entry in on_node):
        return {}
    # NVML has lost it, or its driver is too old to say. It is likely to be set up as its neighbours are.
    layout = {_suffix(entry.device): entry.device.attribute("profile") or "" for entry in on_node}
    layout |= {suffix: profile for other in gpus for suffix, profile in _noted(other).items()}
    return layout or {"": "", "-mig": ""}


def _noted(gpu: Device) -> Layout:
    return {name.removeprefix(gpu.name): profile for name, profile in gpu.withdrawn.items()}


def _modelled(
    device: Device, gpu: Device, profile: str, on_node: list[Entry], by_kind: Mapping[tuple[object, object], Entry]
) -> Entry:
    products = {entry.device.attribute("productName") for entry in on_node}
    product = str(gpu.note.get("product") or (products.pop() if len(products) == 1 else ""))
    own = {"type": "mig", "parentUUID": gpu.note.get("uuid"), "profile": profile}
    own = (own if device.parent else {"type": "gpu", "uuid": gpu.note.get("uuid")}) | {"productName": product}
    attributes = _some(by_kind.get((product, None)), _OF_THE_PRODUCT)
    attributes |= _some(next(iter(on_node), None), (*_OF_THE_NODE, NO_EXTENDED_RESOURCES))
    attributes |= {name: {"string": str(text)} for name, text in own.items() if text}
    unknown = frozenset({*own, *_OF_THE_PRODUCT, *_OF_THE_NODE, *_OF_THE_DEVICE} - attributes.keys())
    entry: SliceDevice = {"attributes": attributes}
    kind = product, _suffix(device)
    nearby = (each for each in on_node if (each.device.attribute("productName"), _suffix(each.device)) == kind)
    if (like := next(nearby, by_kind.get(kind))) is None:
        return Entry(device, Subject(device.driver, entry, True, unknown | {"capacity"}))
    entry["capacity"] = like.subject.entry.get("capacity") or {}
    entry["allowMultipleAllocations"] = bool(like.subject.entry.get("allowMultipleAllocations"))
    counters = {
        budget._replace(owner=(gpu.driver, gpu.pool, budget.owner[2].replace(like.device.gpu, gpu.name, 1))): cost
        for budget, cost in like.counters.items()
    }
    return Entry(device, Subject(device.driver, entry, True, unknown), counters)


def _some(entry: Entry | None, names: Sequence[str]) -> dict[str, JsonObject]:
    attributes = (entry.subject.entry.get("attributes") or {}) if entry else {}
    return {name: attributes[name] for name in names if name in attributes}


def _suffix(device: Device) -> str:
    return device.name.removeprefix(device.gpu)
