"""Tells someone whose selector matches nothing which attributes and values do exist."""

import bisect
import difflib
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate

from draplugin.cluster.quantity import quantity_text
from draplugin.cluster.types import JsonObject
from draplugin.ops.text import naturally, some
from draplugin.ops.why.availability import Availability
from draplugin.ops.why.scheduler.inventory import Entry
from draplugin.ops.why.scheduler.usage import amount

_MOST_CHARACTERS = 160
_OF_MIG_DEVICES = ("profile", "parentUUID")


def values_in(selectors: Sequence[str], entries: list[Entry]) -> str:
    """The values that these devices have for what the selectors name, as the end of a sentence."""
    words = set(re.findall(r"\w+", " ".join(selectors)))
    values: dict[str, set[str]] = {}
    has_versions = False
    for entry in entries:
        for qualified, typed in (entry.subject.attributes | entry.subject.capacities).items():
            if (name := qualified.partition("/")[2]) in words:
                values.setdefault(name, set()).add(_literal(typed))
                has_versions |= "version" in typed
    listed = "; ".join(f"{name} is {_any_of(sorted(each, key=naturally))}" for name, each in values.items())
    if has_versions and words.isdisjoint({"semver", "major", "minor", "patch"}):
        listed += " (a version equals no string or number)"
    return listed and f". Among that class's devices, {listed}"


def absent(availability: Availability, device_class: str, name: str, entries: list[Entry]) -> str | None:
    """What to say of a name that was not found on these devices; None if it is there on some of them."""
    known = _names(entries)
    short = name.rpartition("/")[2]
    same = [qualified for qualified in known if name in (qualified, qualified.partition("/")[2])]
    if same and (
        "/" in name or not all(same[0] in _names([entry]) for entry in entries if not entry.subject.is_partial)
    ):
        return None if "/" not in name or known[same[0]] == "attributes" else f"{name} is a capacity, and no attribute"
    if elsewhere := [qualified for qualified in known if qualified.partition("/")[2] == short]:
        return f"no device has {name} where it is looked for; it is {_spelled(elsewhere[0], known, name)}"
    text = f"no device of class {device_class} has the attribute {name}"
    others = (each for each in availability.snapshot.device_class if each != device_class)
    if classes := [each for each in others if short in _short(_names(availability.in_class(each).entries))]:
        return f"{text}; those of class {some(classes)} have it"
    if short in _OF_MIG_DEVICES:
        return f"{text}; only MIG devices have it, which are in a class of their own, and no node has one"
    by_lower_case = {qualified.partition("/")[2].lower(): qualified for qualified in known}
    inside = [each for each in by_lower_case if short.lower() in each]
    if nearest := difflib.get_close_matches(short.lower(), inside or by_lower_case, 1, 0 if inside else 0.6):
        return f"{text}; the nearest is {_spelled(by_lower_case[nearest[0]], known, name)}"
    return f"{text}; they have {', '.join(sorted(_short(known))) or 'none'}"


def _any_of(values: list[str]) -> str:
    shown = values[: max(1, bisect.bisect(list(accumulate(len(value) + 2 for value in values)), _MOST_CHARACTERS))]
    return ", ".join(shown) + (f" and {len(values) - len(shown)} more" if len(shown) < len(values) else "")


def _names(entries: Iterable[Entry]) -> dict[str, str]:
    """By domain/name, which of a device's two tables has it."""
    names: dict[str, str] = {}
    for entry in entries:
        names |= dict.fromkeys(entry.subject.capacities, "capacity")
        names |= dict.fromkeys(entry.subject.attributes, "attributes")
    return names


def _short(names: Iterable[str]) -> set[str]:
    return {qualified.partition("/")[2] for qualified in names}


def _spelled(qualified: str, known: dict[str, str], like: str) -> str:
    """As a constraint writes it, if `like` is written so, and otherwise as a selector does."""
    domain, _, name = qualified.partition("/")
    return qualified if "/" in like else f"device.{known[qualified]}['{domain}'].{name}"


def _literal(typed: JsonObject) -> str:
    if "value" in typed:
        exact, rounded = str(typed["value"]), quantity_text(amount(typed["value"]))
        return f"quantity('{exact}')" + (f" ({rounded})" if rounded != exact else "")
    kind, value = next(iter(typed.items()), ("", None))
    return f"semver('{value}')" if kind == "version" else repr(value) if kind == "string" else str(value).lower()
