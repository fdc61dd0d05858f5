"""Reads a length of time as people type it: as Kubernetes spells it, and also with spaces or the units' names."""

import re

import durationpy

_SPELT_OUT = re.compile(r" *(?:(s)(?:ec|econd)s?|(m)(?:in|inute)s?|(h)(?:r|our)s?|(d)ays?|(w)eeks?|([smhdw])) *")
# The library would also take a sign, and months and years.
_DURATION = re.compile(r"([0-9]{1,9}(\.[0-9]+)?[smhdw])+")


def parse_duration(text: str, *, least: float, most: float, needs_unit: bool = False) -> float:
    """In seconds, as is a number alone."""
    typed = _SPELT_OUT.sub(r"\1\2\3\4\5\6", text.strip().lower())
    if typed.isdecimal() and not needs_unit:
        typed += "s"
    if not _DURATION.fullmatch(typed):
        raise ValueError(f"{text[:40]!r} is not a duration with a unit, such as 90s, 30m, 1h30m or 2d")
    seconds = float(durationpy.from_str(typed).total_seconds())
    if not least <= seconds <= most:
        raise ValueError(f"{text[:40]!r} is not between {least:.0f} and {most:.0f} seconds")
    return seconds
