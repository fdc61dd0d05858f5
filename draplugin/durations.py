"""Reads a length of time as people type it."""

import re

_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) *([a-z]+) *")


def parse_duration(text: str, *, least: float, most: float, needs_unit: bool = False) -> float:
    """In seconds, as is a number alone."""
    typed = text.strip().lower()
    if typed.isdecimal() and not needs_unit:
        typed += "s"
    parts = _PART.findall(typed)
    if not parts or _PART.sub("", typed) or any(unit not in _UNITS for _, unit in parts):
        raise ValueError(f"{text[:40]!r} is not a duration with a unit, such as 90s, 30m, 1h30m or 2d")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if not least <= seconds <= most:
        raise ValueError(f"{text[:40]!r} is not between {least:.0f} and {most:.0f} seconds")
    return seconds
