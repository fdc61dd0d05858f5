"""Gives each card one index for good: the one that nvidia-smi showed while every GPU was there.

NVML's own indexes shift when a GPU is lost, and `excludeGpus` or a cordon would then hit its neighbour.
"""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import msgspec

from draplugin.gpu.model import Gpu
from draplugin.gpu.pci import PciGpu
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.flock import dir_lock
from draplugin.storage.safe_dir import SafeDir


@dataclass(frozen=True)
class Card:
    # None for one that NVML has never listed.
    uuid: str | None
    address: str | None


def number(known: Mapping[int, Card], gpus: Sequence[Gpu], bus: Sequence[PciGpu]) -> dict[int, Card]:
    """A card is known by its UUID. One that is new takes the index of an absent one at its address."""
    addresses = sorted(gpu.address for gpu in bus if gpu.driver == "nvidia")
    # By the index that each would get now. NVML counts in the order of addresses, and a sandbox hides the bus.
    found = {Card(gpu.uuid, gpu.pci_bus_id): gpu.index for gpu in gpus}
    if (listed := {gpu.pci_bus_id for gpu in gpus}) <= set(addresses):
        found |= {Card(None, address): 0 for address in addresses if address not in listed}
        found = {card: addresses.index(card.address or "") for card in found}

    by_uuid = {card.uuid: index for index, card in known.items() if card.uuid}
    cards = {by_uuid[card.uuid]: card for card in found if card.uuid in by_uuid}
    by_address = {card.address: index for index, card in known.items() if card.address and index not in cards}
    new = []
    for card in (card for card in found if card.uuid not in by_uuid):
        if (index := by_address.pop(card.address or "", None)) is None:
            new.append(card)
        else:
            cards[index] = card if card.uuid else known[index]
    if new and known and not any(card.uuid in by_uuid for card in found):
        return number({}, gpus, bus)  # This is other hardware.
    cards = {**known, **cards}
    for card in sorted(new, key=found.__getitem__):
        cards[next(index for index in itertools.count(found[card]) if index not in cards)] = card
    return cards


class Indexes:
    def __init__(self, folder: SafeDir | None = None, *, fake: bool = False) -> None:
        self._name = "fake-indexes.json" if fake else "indexes.json"
        self._folder = folder
        self._cards: dict[int, Card] = {}

    def update(self, gpus: Sequence[Gpu], bus: Sequence[PciGpu]) -> dict[int, Card]:
        self._cards = number(self._cards, gpus, bus)
        if self._folder:
            # Both drivers of a rollout scan, and so write.
            with suppress(OSError), dir_lock(self._folder):
                file = ChecksummedFile(self._folder, self._name)
                with suppress(msgspec.ValidationError):
                    if stored := msgspec.convert(file.read().get("cards", {}), dict[int, Card], str_keys=True):
                        self._cards = number(stored, gpus, bus)
                file.update(cards={str(index): asdict(card) for index, card in self._cards.items()})
        return self._cards
