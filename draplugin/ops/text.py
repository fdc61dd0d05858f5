"""Puts durations, names and commands into the form in which people read them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from draplugin.names import DEFAULT_DRIVER_NAME

Item = TypeVar("Item")
Kind = TypeVar("Kind")

_MOST_NAMED = 5


def duration(seconds: float) -> str:
    """In its two largest units, such as 3d4h."""
    whole = max(0, int(seconds))
    parts = [(whole // 86400, "d"), (whole // 3600 % 24, "h"), (whole // 60 % 60, "m"), (whole % 60, "s")]
    first = next((index for index, (count, _) in enumerate(parts) if count), None)
    return "0s" if first is None else "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def some(names: Iterable[str], separator: str = ", ") -> str:
    """A list that stays readable on a large cluster."""
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMED
    return separator.join(distinct[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def naturally(name: str) -> list[str]:
    """So that gpu-2 comes before gpu-10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def group_by(items: Iterable[Item], kind_of: Callable[[Item], Kind]) -> defaultdict[Kind, list[Item]]:
    """In the order of each group's first item."""
    groups = defaultdict(list)
    for item in items:
        groups[kind_of(item)].append(item)
    return groups


def draplugin(command: str, driver: str) -> str:
    return f"draplugin {command}" + ("" if driver == DEFAULT_DRIVER_NAME else f" --driver-name {driver}")


def cut(text: str, width: int) -> str:
    """For prose, whose start matters most."""
    return text if len(text) <= width else text[: width - 3].rstrip() + "..."


def cut_middle(name: str, width: int) -> str:
    """For names. Most of what is kept is the start, but they often differ only at the end."""
    tail = max(1, (width - 3) // 3)
    return name if len(name) <= width else f"{name[: width - 3 - tail]}...{name[-tail:]}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
