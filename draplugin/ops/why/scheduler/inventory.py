"""Every device as the scheduler sees it, with the taints of DeviceTaintRules and the counters that it draws on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from draplugin.cluster.slices import devices_of
from draplugin.cluster.types import JsonObject, SliceDevice, Taint
from draplugin.ops.view.devices import Device, Key, current
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.cel import Subject, matches
from draplugin.ops.why.requests import expressions
from draplugin.ops.why.scheduler.usage import Amount, Budget, amount


@dataclass(frozen=True)
class Entry:
    device: Device
    subject: Subject
    counters: Mapping[Budget, Amount] = field(default_factory=dict)
    # For a device that belongs to no one node, the nodes that reach it; None for all.
    node_selector: JsonObject | None = None

    @property
    def key(self) -> Key:
        return self.device.driver, self.device.pool, self.device.name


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
