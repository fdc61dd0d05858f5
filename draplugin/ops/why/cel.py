"""Evaluates the usual device selectors, to tell "nothing matches" from "nothing is free".

This is a small part of CEL, and no substitute for the scheduler: beyond it the answer is None, for "cannot tell".
With its operators respelt that part parses as Python. The tree is then walked here, and never run.
"""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from draplugin.cluster.quantity import quantity
from draplugin.cluster.types import JsonObject, SliceDevice

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|&&|\|\||!=|!|//[^\n]*|#""")
# CEL's ! binds as tightly as ~ does.
_RESPELT = {"&&": " and ", "||": " or ", "!": "~", "#": "$"}
_MOST_REPEATS = 3


class _CannotTell(Exception):
    pass


@dataclass(frozen=True)
class Subject:
    """What a selector calls `device`."""

    driver: str
    # As in a v1 slice.
    entry: SliceDevice
    # Whether it may have more attributes than the entry shows.
    is_partial: bool = False


def matches(expression: str, subject: Subject) -> bool | None:
    tree = _parse(expression)
    return None if tree is None else _truth(tree, subject)


@cache
def _parse(expression: str) -> ast.expr | None:
    source = _TOKEN.sub(lambda token: "" if token[0][:2] == "//" else _RESPELT.get(token[0], token[0]), expression)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(f"({source}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _truth(node: ast.expr, subject: Subject) -> bool | None:
    try:
        value = _value(node, subject)
    except (_CannotTell, LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError, re.error):
        return None
    return value if isinstance(value, bool) else None


def _value(node: ast.expr, subject: Subject) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name("true" | "false" as word):
            return word == "true"
        case ast.List(items):
            return [_value(item, subject) for item in items]
        case ast.UnaryOp(ast.Invert(), operand) if (truth := _truth(operand, subject)) is not None:
            return not truth
        case ast.BoolOp(operation, operands):
            # One decisive operand is enough, whatever the others are.
            decisive, truths = isinstance(operation, ast.Or), {_truth(each, subject) for each in operands}
            if decisive in truths or None not in truths:
                return decisive if decisive in truths else not decisive
        case ast.Compare(left, [comparison], [right]):
            return _COMPARISONS[type(comparison)](_value(left, subject), _value(right, subject))
        case ast.Attribute(ast.Name("device"), "driver"):
            return subject.driver
        case ast.Call(ast.Name("has"), [field]) if not subject.is_partial:
            return _field(field, subject) is not None
        case ast.Call(ast.Name(function), [argument]):
            return _FUNCTIONS[function](_value(argument, subject))
        case ast.Call(ast.Attribute(target, method), arguments):
            return _METHODS[method](*(_value(each, subject) for each in (target, *arguments)))
        case ast.Attribute() | ast.Subscript() if (found := _field(node, subject)) is not None:
            ((kind, value),) = ((kind, value) for kind, value in found.items() if kind != "requestPolicy")
            return {"version": _semver, "value": quantity}.get(kind, lambda plain: plain)(value)
    raise _CannotTell


def _field(node: ast.expr, subject: Subject) -> JsonObject | None:
    """For device.attributes[domain].name, the same with [name], and their like in device.capacity."""
    match node:
        case ast.Attribute(
            ast.Subscript(ast.Attribute(ast.Name("device"), table), ast.Constant(domain)), name
        ) | ast.Subscript(
            ast.Subscript(ast.Attribute(ast.Name("device"), table), ast.Constant(domain)), ast.Constant(str(name))
        ) if table in ("attributes", "capacity") and isinstance(domain, str):
            fields = (subject.entry.get("attributes") if table == "attributes" else subject.entry.get("capacity")) or {}
            return fields.get(f"{domain}/{name}") or (fields.get(name) if domain == subject.driver else None)
    raise _CannotTell


def _semver(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def _search(text: str, pattern: str) -> bool:
    # Anyone who may create a claim writes these, and unlike CEL's engine Python's can backtrack for ever.
    if len(re.findall(r"[*+?{(]", pattern)) > _MOST_REPEATS or re.search(r"\)[*+{]|\[:", pattern):
        raise _CannotTell
    return re.search(pattern, text) is not None


_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
}
_FUNCTIONS: dict[str, Callable[[str], object]] = {"quantity": quantity, "semver": _semver}
_METHODS: dict[str, Callable[..., object]] = {
    "compareTo": lambda one, other: (one > other) - (one < other),
    "isGreaterThan": operator.gt,
    "isLessThan": operator.lt,
    "contains": str.__contains__,
    "startsWith": str.startswith,
    "endsWith": str.endswith,
    "lowerAscii": str.lower,
    "upperAscii": str.upper,
    "matches": _search,
}
