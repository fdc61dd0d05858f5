"""The functions that Kubernetes adds to CEL: for quantities, semantic versions, lists and regular expressions.

The CEL library cannot carry a Python object, so a quantity or a version travels as a protobuf message, on which none
of CEL's own operators work but equality. A function that raises makes the selector fail, as it would in the scheduler.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

from cel_expr_python import cel
from google.protobuf.source_context_pb2 import SourceContext

from draplugin.cluster.quantity import quantity

_QUANTITY = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?", re.ASCII)
_NUMBER = r"(?:0|[1-9]\d*)"
_IDENTIFIER = rf"(?:{_NUMBER}|\d*[A-Za-z-][\w-]*)"
_SEMVER = re.compile(
    rf"(?P<version>{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-{_IDENTIFIER}(\.{_IDENTIFIER})*)?)(\+[\w-]+(\.[\w-]+)*)?", re.ASCII
)
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]|(?P<group>\((?:\?P?<\w+>|(?!\?)))")
_LARGEST_INT = 2**63 - 1

# Any message with one string will do. The string is the kind and the value, and equal values have equal strings.
Opaque = SourceContext
_BOOL, _OPAQUE, _DYN, _INT = cel.Type.BOOL, cel.Type(Opaque.DESCRIPTOR.full_name), cel.Type.DYN, cel.Type.INT
_LIST, _STRING = cel.Type.LIST, cel.Type.STRING


def to_quantity(text: str) -> Opaque:
    if not _QUANTITY.fullmatch(text):
        raise ValueError(f"{text!r} is not a quantity, such as 80Gi or 80G")
    return _from_amount(quantity(text))


def to_semver(text: str, normalize: bool = False) -> Opaque:
    if not (parts := _SEMVER.fullmatch(_normalized(text) if normalize else text)):
        raise ValueError(f"{text!r} is not a version with three numbers, such as 9.0.0")
    return Opaque(file_name=f"semver {parts['version']}")


def _normalized(text: str) -> str:
    """Without a leading v or leading zeros, and with three numbers."""
    numbers = [re.sub(r"^0+(?=\d)", "", each) for each in text.removeprefix("v").split(".", 2)]
    return ".".join([*numbers, "0", "0"][:3])


def _from_amount(amount: Fraction) -> Opaque:
    return Opaque(file_name=f"quantity {amount}")


def _text(value: Opaque, kind: str) -> str:
    found, _, text = value.file_name.partition(" ")
    if found != kind:
        raise ValueError(f"a {found} stands where a {kind} is needed")
    return text


def _amount(value: Opaque | int) -> Fraction:
    return Fraction(value if isinstance(value, int) else _text(value, "quantity"))


def _precedence(value: Opaque) -> tuple[list[int], bool, list[tuple[bool, int, str]]]:
    """A pre-release comes before its release, and its numeric parts before those with letters."""
    numbers, _, pre_release = _text(value, "semver").partition("-")
    parts = [(False, int(each), "") if each.isdecimal() else (True, 0, each) for each in pre_release.split(".")]
    return list(map(int, numbers.split("."))), not pre_release, parts


def _compare(one: Opaque, other: Opaque) -> int:
    key: Callable[[Opaque], Any] = _precedence if one.file_name.startswith("semver") else _amount
    return _sign(key(one), key(other))


def _sign(one: Any, other: Any) -> int:
    return int(one > other) - int(one < other)


def _is_integer(value: Opaque) -> bool:
    return _amount(value).denominator == 1 and abs(_amount(value)) <= _LARGEST_INT


def _as_integer(value: Opaque) -> int:
    if not _is_integer(value):
        raise ValueError("the quantity is not an integer")
    return int(_amount(value))


def _is_semver(text: str, normalize: bool = False) -> bool:
    return bool(_SEMVER.fullmatch(_normalized(text) if normalize else text))


def _find_all(text: str, pattern: str, limit: int = -1) -> list[str]:
    """With CEL's own engine, since anyone who may create a claim writes these, and Python's can backtrack for ever."""
    # It returns a group where there is one, and Kubernetes the whole match.
    ungrouped = _PATTERN_TOKEN.sub(lambda token: "(?:" if token["group"] else token[0], pattern)
    found = _extract_all().eval(data={"text": text, "pattern": ungrouped}).plain_value()
    if not isinstance(found, list):
        raise ValueError(found)
    return list(map(str, found if limit < 0 else found[:limit]))


@cache
def _extract_all() -> cel.Expression:
    config = cel.NewEnvConfigFromYaml("extensions: [{name: optional}, {name: regex}]")
    environment = cel.NewEnv(config=config, variables={"text": cel.Type.STRING, "pattern": cel.Type.STRING})
    return environment.compile("regex.extractAll(text, pattern)")


def _function(name: str, result: cel.Type, body: Callable[..., Any], *forms: list[cel.Type]) -> cel.FunctionDecl:
    """A name that starts with a dot is a method of its first parameter."""
    overloads = [cel.Overload(f"{name}/{n}", result, form, name[0] == ".", body) for n, form in enumerate(forms)]
    return cel.FunctionDecl(name.removeprefix("."), overloads)


_FUNCTIONS = [
    _function(".compareTo", _INT, _compare, [_OPAQUE, _OPAQUE]),
    _function(".isGreaterThan", _BOOL, lambda one, other: _compare(one, other) > 0, [_OPAQUE, _OPAQUE]),
    _function(".isLessThan", _BOOL, lambda one, other: _compare(one, other) < 0, [_OPAQUE, _OPAQUE]),
    _function("quantity", _OPAQUE, to_quantity, [_STRING]),
    _function("isQuantity", _BOOL, lambda text: bool(_QUANTITY.fullmatch(text)), [_STRING]),
    _function("sign", _INT, lambda value: _sign(_amount(value), 0), [_OPAQUE]),
    _function(".isInteger", _BOOL, _is_integer, [_OPAQUE]),
    _function(".asInteger", _INT, _as_integer, [_OPAQUE]),
    _function(".asApproximateFloat", cel.Type.DOUBLE, lambda value: float(_amount(value)), [_OPAQUE]),
    _function(".add", _OPAQUE, lambda a, b: _from_amount(_amount(a) + _amount(b)), [_OPAQUE, _OPAQUE], [_OPAQUE, _INT]),
    _function(".sub", _OPAQUE, lambda a, b: _from_amount(_amount(a) - _amount(b)), [_OPAQUE, _OPAQUE], [_OPAQUE, _INT]),
    _function("semver", _OPAQUE, to_semver, [_STRING], [_STRING, _BOOL]),
    _function("isSemver", _BOOL, _is_semver, [_STRING], [_STRING, _BOOL]),
    _function(".major", _INT, lambda value: _precedence(value)[0][0], [_OPAQUE]),
    _function(".minor", _INT, lambda value: _precedence(value)[0][1], [_OPAQUE]),
    _function(".patch", _INT, lambda value: _precedence(value)[0][2], [_OPAQUE]),
    _function(".isSorted", _BOOL, lambda items: items == sorted(items), [_LIST]),
    _function(".sum", _DYN, sum, [_LIST]),
    _function(".min", _DYN, min, [_LIST]),
    _function(".max", _DYN, max, [_LIST]),
    *(
        _function(name, _INT, body, [_LIST, _STRING], [_LIST, _INT], [_LIST, _BOOL], [_LIST, _OPAQUE])
        for name, body in {
            ".indexOf": lambda items, item: min((n for n, each in enumerate(items) if each == item), default=-1),
            ".lastIndexOf": lambda items, item: max((n for n, each in enumerate(items) if each == item), default=-1),
        }.items()
    ),
    _function(".find", _STRING, lambda text, pattern: [*_find_all(text, pattern), ""][0], [_STRING, _STRING]),
    _function(".findAll", _LIST, _find_all, [_STRING, _STRING], [_STRING, _STRING, _INT]),
]
KUBERNETES = cel.CelExtension("kubernetes", _FUNCTIONS)
