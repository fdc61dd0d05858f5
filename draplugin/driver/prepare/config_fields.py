"""Reads the fields of an opaque config, and names any mistake in them."""

from collections.abc import Collection, Mapping
from typing import Any

from draplugin.errors import Problem

_MOST_SHOWN = 80


def fields_of(value: object, where: str, allowed: Collection[str]) -> dict[str, Any]:
    """Those that are not null."""
    if not isinstance(value, dict):
        what = f"config field {where[:-1]}" if where else "config"
        raise Problem(f"the {what} is {shown(value)}, and must be an object with the fields {', '.join(allowed)}")
    for name in (name for name in value if name not in allowed):
        raise Problem(f"the config field {shown(f'{where}{name}')} is unknown; allowed there: {', '.join(allowed)}")
    return {name: content for name, content in value.items() if content is not None}


def choice(fields: Mapping[str, Any], where: str, name: str, allowed: Collection[str]) -> str:
    if (value := fields.get(name)) not in allowed:
        raise not_allowed(f"{where}{name}", value, ", ".join(allowed))
    return str(value)


def not_allowed(field: str, value: object, allowed: str) -> Problem:
    return Problem(f"the config field {field} is {'missing' if value is None else shown(value)}; allowed: {allowed}")


def shown(value: object) -> str:
    return text if len(text := repr(value)) <= _MOST_SHOWN else text[:_MOST_SHOWN] + "..."
