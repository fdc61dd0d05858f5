"""Tolerations and quantities, as Kubernetes reads them."""

from fractions import Fraction

import pytest
from kubernetes.utils import parse_quantity

from draplugin.cluster.quantity import quantity
from draplugin.cluster.tolerations import blocking

TAINT = {"key": "k", "value": "v", "effect": "NoSchedule"}


@pytest.mark.parametrize(
    ("toleration", "tolerates"),
    [
        ({"operator": "Exists"}, True),
        ({"key": "k", "operator": "Exists"}, True),
        ({"key": "k", "value": "v", "effect": "NoSchedule"}, True),
        ({"key": "k"}, False),
        ({"key": "k", "value": "other"}, False),
        ({"key": "other", "operator": "Exists"}, False),
        ({"key": "k", "operator": "Exists", "effect": "NoExecute"}, False),
    ],
    ids=str,
)
def test_key_operator_value_and_effect_all_count(toleration, tolerates):
    assert blocking([TAINT], [toleration]) == ([] if tolerates else [TAINT])


@pytest.mark.parametrize("effect", ["None", "PreferNoSchedule"])
def test_a_soft_taint_blocks_nothing(effect):
    assert blocking([TAINT | {"effect": effect}], []) == []


@pytest.mark.parametrize(
    ("text", "value"),
    [("80Gi", 80 << 30), ("1.5Ki", 1536), ("100m", Fraction(1, 10)), ("2k", 2000), ("1e3", 1000), ("1E", 10**18)],
)
def test_a_quantity(text, value):
    assert quantity(text) == value


def test_a_huge_exponent_is_capped_rather_than_expanded():
    assert quantity("1e999999999") == 10**30


@pytest.mark.parametrize("text", ["", "lots", "80GB", "NaN", "Infinity"])
def test_what_is_no_quantity(text):
    with pytest.raises(ValueError, match=r"(?i)quantity|suffix|format"):
        quantity(text)


@pytest.mark.parametrize("number", ["0", "7", "1.5", "+2.", "-.25", "000123456789012345678"])
@pytest.mark.parametrize("suffix", ["", *"numkMGTPE", "Ki", "Mi", "Gi", "Ti", "Pi", "e3", "E-2", "e+0"])
def test_a_quantity_means_what_it_means_to_the_kubernetes_client(number, suffix):
    assert float(quantity(number + suffix)) == pytest.approx(float(parse_quantity(number + suffix)), rel=1e-12)
