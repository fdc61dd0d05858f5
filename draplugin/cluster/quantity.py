"""Reads Kubernetes quantities, such as 80Gi or 100m."""

import re
from fractions import Fraction

_LARGEST_EXPONENT = 30
_FACTORS: dict[str, Fraction] = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), start=-3)},
    **{f"{letter}i": Fraction(1024**power) for power, letter in enumerate("KMGTPE", start=1)},
}
_QUANTITY = re.compile(
    rf"([+-]?(?:[0-9]{{1,60}}\.?[0-9]{{0,60}}|\.[0-9]{{1,60}}))(?:[eE]([+-]?[0-9]+)|({'|'.join(_FACTORS)}))"
)


def quantity(text: str) -> Fraction:
    """Raises ValueError if the text is not one. The `kubernetes` client's parser would cost the driver 19 MiB."""
    if not (parts := _QUANTITY.fullmatch(text)):
        raise ValueError(f"{text!r} is not a quantity")
    # Anyone who may create a pod chooses the exponent, and 1e999999999 would take minutes to expand.
    exponent = max(-_LARGEST_EXPONENT, min(int(parts[2] or 0), _LARGEST_EXPONENT))
    return Fraction(parts[1]) * Fraction(10) ** exponent * _FACTORS[parts[3] or ""]


def quantity_text(value: Fraction | int) -> str:
    """For people, such as 500m or 79.64Gi. It rounds down, so that too little never looks like enough."""
    for power, suffix in ((4, "Ti"), (3, "Gi"), (2, "Mi")):
        if value >= 1024**power:
            return f"{value * 100 // 1024**power / 100:g}{suffix}"
    return str(value) if value == int(value) else f"{int(value * 1000)}m"
