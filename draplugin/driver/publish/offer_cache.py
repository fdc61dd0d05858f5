"""Keeps the last slices that were built. With dynamic MIG they have hundreds of devices, and few changes alter them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from draplugin.cluster.features import Feature
from draplugin.cluster.slices import DesiredPool
from draplugin.driver.devices import Sharing
from draplugin.driver.publish.slices import SliceBuilder
from draplugin.driver.snapshot import NodeSnapshot
from draplugin.driver.taints import Taints
from draplugin.names import NoExtendedResources


@dataclass(frozen=True)
class Offer:
    pool: DesiredPool
    # A warning for each setting that has no effect here.
    lacks: list[str]
    missing_features: set[Feature]


class OfferCache:
    def __init__(self, taints: Taints) -> None:
        self._taints = taints
        # What it was built from, and the features that it asked about.
        self._last: tuple[object, dict[Feature, bool], Offer] | None = None

    def offer(
        self,
        snapshot: NodeSnapshot,
        sharing: Sharing,
        has: Callable[[Feature], bool],
        no_extended_resources: NoExtendedResources | None = None,
        order: tuple[str, ...] = (),
    ) -> Offer:
        # Slices depend on whether a GPU has instances of ours, and not on which.
        partitioned = {uuid: (each.mig_mode, bool(each.instances)) for uuid, each in snapshot.changes.items()}
        inputs = (replace(snapshot, changes={}), partitioned, sharing, no_extended_resources, order)
        # A failed GPU's taint also depends on its pods, which no snapshot has.
        has_outage = any(device.outage for device in snapshot.devices)
        if self._last and not has_outage:
            built_from, features, offer = self._last
            if built_from == inputs and all(has(feature) == was_on for feature, was_on in features.items()):
                return offer
        asked: dict[Feature, bool] = {}
        builder = SliceBuilder(
            snapshot,
            sharing,
            self._taints,
            lambda feature: asked.setdefault(feature, has(feature)),
            no_extended_resources,
            order,
        )
        offer = Offer(builder.offer(), builder.lacks, builder.missing_features)
        self._last = (inputs, asked, offer)
        return offer
