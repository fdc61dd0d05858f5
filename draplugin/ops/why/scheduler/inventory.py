"""Every device with the taints of DeviceTaintRules and the counters that it draws on, also if it is withdrawn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from draplugin.cluster.slices import devices_of
from draplugin.cluster.types import JsonObject, SliceDevice, Taint
from draplugin.health.model import Health
from draplugin.names import NO_EXTENDED_RESOURCES
from draplugin.ops.text import group_by
from draplugin.ops.view.devices import Device, Key, current
from draplugin.ops.view.objects import expressions
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.cel import Subject, matches
from draplugin.ops.why.scheduler.usage import Amount, Budget, amount

_OF_THE_PRODUCT = ("productName", "brand", "architecture", "cudaComputeCapability")
_OF_THE_NODE = ("driverVersion", "cudaDriverVersion")
_OF_THE_DEVICE = ("uuid", "addressingMode", "pciBusID", "pcieRoot", "numaNode", "nvlinkIsland", "pcieSwitch")
# By what follows the GPU's name in a device's name, its MIG profile; empty for the whole GPU, or if it is not known.
Layout = dict[str, str]


@dataclass(frozen=True)
class Entry:
    device: Device
    subject: Subject
    counters: Mapping[Budget, Amount] = field(default_factory=dict)
    # For a device that belongs to no one node, the nodes that reach it; None for all.
    node_selector: JsonObject | None = None

    @property
    def key(self) -> Key:
        return self.device.key


def published_entries(snapshot: ClusterSnapshot) -> Iterator[Entry]:
    for (driver, pool), slices in current(snapshot.slices).items():
        limits = {
            (counter_set["name"], name): Budget((driver, pool, counter_set["name"]), name, amount(counter["value"]))
            for found in slices
            for counter_set in found["spec"].get("sharedCounters") or []
            for name, counter in (counter_set.get("counters") or {}).items()
        }
        for found in slices:
            for published in devices_of(found):
                device, subject = snapshot.devices[driver, pool, published["name"]], Subject(driver, published)
                if taints := list(_taints_by_rule(snapshot, device, subject)):
                    device = replace(device, published=published | {"taints": [*device.taints, *taints]})
                selector = published.get("nodeSelector") or found["spec"].get("nodeSelector")
                yield Entry(device, subject, _counters(published, limits), selector)


def _counters(published: SliceDevice, limits: Mapping[tuple[str, str], Budget]) -> dict[Budget, Amount]:
    """A counter that no slice defines has nothing to give."""
    undefined = Budget(("", "", ""), "", 0)
    return {
        limits.get((each["counterSet"], name), undefined): amount(counter["value"])
        for each in published.get("consumesCounters") or []
        for name, counter in (each.get("counters") or {}).items()
    }


def _taints_by_rule(snapshot: ClusterSnapshot, device: Device, subject: Subject) -> Iterator[Taint]:
    identity = {"driver": device.driver, "pool": device.pool, "device": device.name}
    for rule in snapshot.taint_rules:
        selector = rule["spec"].get("deviceSelector")
        if selector is None or any(selector.get(name) not in (None, value) for name, value in identity.items()):
            continue
        # Until 1.34 a rule can also select by class and by expression.
        selectors = expressions({"selectors": selector.get("selectors") or []})
        if class_name := selector.get("deviceClassName"):
            found = snapshot.device_class.get(class_name)
            selectors += expressions(found["spec"]) if found else ("false",)
        if all(matches(each, subject) for each in selectors):
            yield rule["spec"]["taint"]


def withdrawn_entries(snapshot: ClusterSnapshot, published: Sequence[Entry]) -> Iterator[Entry]:
    """The devices that our driver has taken out of its slices, as they would be if they were there.

    Their attributes left with them. So each is modelled on a published device of the same product and MIG profile,
    and a selector that needs more than that has no answer for it.
    """
    ours = [entry for entry in published if entry.device.attribute("type") in ("gpu", "mig")]
    by_pool = group_by(ours, lambda entry: entry.key[:2])
    # By product and by what follows the GPU's name; with None for that, any device of the product.
    by_kind: dict[tuple[object, object], Entry] = {}
    for entry in ours:
        product = entry.device.attribute("productName")
        by_kind[product, _suffix(entry.device)] = by_kind[product, None] = entry
    gpus = (device for device in snapshot.devices.values() if device.note and not device.parent)
    for pool, members in group_by(gpus, lambda gpu: (gpu.driver, gpu.pool)).items():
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
