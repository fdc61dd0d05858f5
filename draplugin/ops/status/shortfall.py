"""Which nodes have fewer usable GPUs than they should, for `status` and `doctor`.

A GPU that is cordoned, excluded, passed through or held by somebody else is not missed.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from draplugin.health.model import Health
from draplugin.ops.view.objects import labels_of
from draplugin.ops.view.snapshot import ClusterSnapshot

# Nodes of these instance types can have any number of GPUs.
_SAYS_NOTHING_OF_GPUS = re.compile(r"$|k3s|rke2|n1-|custom-|vsphere")


@dataclass(frozen=True)
class Shortfall:
    usable: int
    # The verdict's code, by the GPU's name.
    failed: Mapping[str, str]
    # As NodeNote.unusable.
    unusable: list[str]
    # How many the node has never seen, of those that its instance type has.
    unseen: int = 0
    instance_type: str = ""

    @property
    def lacking(self) -> int:
        return len(self.failed) + len(self.unusable) + self.unseen

    def __str__(self) -> str:
        count = f"only {self.usable} of {self.usable + self.lacking} GPUs usable" if self.usable else "no usable GPU"
        return f"{count}; other {self.instance_type} nodes have {self.unseen} more" if self.unseen else count


def shortfalls(snapshot: ClusterSnapshot, driver: str) -> dict[str, Shortfall]:
    """By node. One that publishes no slice is not among them."""
    found: dict[str, Shortfall] = {}
    # By instance type and model: how many GPUs each node has, and how many its faultless nodes have.
    totals: dict[tuple[str, str], dict[str, int]] = {}
    usual: dict[tuple[str, str], Counter[int]] = {}
    for name, node in snapshot.node.items():
        gpus = [device for device in snapshot.devices_on(driver, name) if device.note and not device.parent]
        note = snapshot.node_note(driver, name)
        wanted, unusable = [gpu for gpu in gpus if gpu.cordon is None], note.get("unusable", [])
        failed = {gpu.name: gpu.note.get("code", "") for gpu in wanted if gpu.health == Health.UNHEALTHY}
        found[name] = Shortfall(len({gpu.name for gpu in wanted} - {*failed, *unusable}), failed, unusable)
        instance_type = labels_of(node).get("node.kubernetes.io/instance-type", "")
        # An older driver does not tell what it has passed over.
        if gpus and "passedOver" in note and not _SAYS_NOTHING_OF_GPUS.match(instance_type):
            kind = (instance_type, gpus[0].note.get("product", ""))
            totals.setdefault(kind, {})[name] = len({*(gpu.name for gpu in gpus), *unusable}) + note["passedOver"]
            if totals[kind][name] == found[name].usable:
                usual.setdefault(kind, Counter())[found[name].usable] += 1
    for kind, counts in usual.items():
        _, expected = max((nodes, count) for count, nodes in counts.items())
        for name, total in totals[kind].items():
            found[name] = replace(found[name], unseen=max(0, expected - total), instance_type=kind[0])
    return {name: shortfall for name, shortfall in found.items() if shortfall.lacking}
