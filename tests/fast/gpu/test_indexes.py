import pytest

from draplugin.gpu.indexes import number
from draplugin.gpu.model import Gpu
from draplugin.gpu.pci import PciGpu


def scan(known, listed, on_bus):
    """Each card is a letter for its UUID and a digit for its address."""
    gpus = [Gpu(index, card[0], index, pci_bus_id=card[1]) for index, card in enumerate(listed.split())]
    return number(known, gpus, [PciGpu(address, "nvidia") for address in on_bus])


def index_of(cards, uuid):
    return next(index for index, card in cards.items() if card.uuid == uuid)


@pytest.mark.parametrize(
    ("listed", "on_bus"),
    [("a1 c3", "123"), ("a1 c3", "13"), ("a1 c2", "12"), ("a1 c3", ""), ("x0 a1 b2 c3", "0123"), ("c3", "3")],
    ids=["lost", "off the bus", "addresses shift", "no bus to see", "a new card", "the last one left"],
)
def test_a_card_keeps_its_index(listed, on_bus):
    later = scan(scan({}, "a1 b2 c3", "123"), listed, on_bus)
    assert index_of(later, "c") == 2
    assert index_of(scan(later, "a1 b2 c3", "123"), "b") == 1


def test_one_that_is_lost_from_the_start_counts_and_a_replacement_takes_its_slots_index():
    first = scan({}, "a1 c3", "123")
    assert index_of(first, "c") == 2
    assert [index_of(scan(first, "a1 b2 z3", "123"), uuid) for uuid in "abz"] == [0, 1, 2]


def test_other_hardware_starts_from_zero():
    assert index_of(scan(scan({}, "a1 b2", "12"), "x7 y8", "78"), "x") == 0
    assert index_of(scan(scan({}, "a1 b2 c3", "123"), "x1 y8", "18"), "y") == 1
