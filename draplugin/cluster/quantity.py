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


def quantity_text(value: Fraction | int) -> str:
    """For people, such as 500m or 79.64Gi. It rounds down, so that too little never looks like enough."""
    for power, suffix in ((4, "Ti"), (3, "Gi"), (2, "Mi")):
        if value >= 1024**power:
            return f"{value * 100 // 1024**power / 100:g}{suffix}"
    return str(value) if value == int(value) else f"{int(value * 1000)}m"
