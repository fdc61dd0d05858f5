"""Reads Kubernetes quantities, such as 80Gi or 100m."""

import re
from decimal import Decimal
from fractions import Fraction

_LARGEST_EXPONENT = 30


def quantity(text: str) -> Fraction:
    """Raises ValueError if the text is not a quantity."""
    from kubernetes.utils import parse_quantity  # Too slow to import while the driver is registering.

    # Anyone who may create a pod chooses the exponent, and 1e999999999 would take minutes to expand.
    if parts := re.fullmatch(r"(.+[eE])([+-]?\d+)", text):
        text = f"{parts[1]}{max(-_LARGEST_EXPONENT, min(int(parts[2]), _LARGEST_EXPONENT))}"
    value: Decimal = parse_quantity(text)
    if not value.is_finite() or abs(value.adjusted()) > 10 * _LARGEST_EXPONENT:
        raise ValueError(f"{text!r} is not a quantity")
    return Fraction(value)
