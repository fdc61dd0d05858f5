"""Evaluates a device selector as the scheduler does. One that uses a function that we lack has no answer here."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from cel_expr_python import cel

from draplugin.cluster.types import JsonObject, SliceDevice
from draplugin.ops.why.scheduler.cel_library import KUBERNETES, to_quantity, to_semver

_EXTENSIONS = ("bindings", "lists", "optional", "sets", "strings", "two-var-comprehensions")
_NO_SUCH_KEY = re.compile(r'Key not found in map : "(.*)"')
_EQUALS_LITERAL = re.compile(r"""(\b(?P<name>\w+)(?:['"]\])?\s*)==(?=\s*['"\d])""")
_ON_OPAQUE = re.compile(r"No matching overloads.*\bstruct\b")
_NEEDS_A_METHOD = "a version or quantity is no string or number; write .compareTo(semver('9.0.0')) >= 0, or the like"
# Such an expression would notice a domain that we add.
_LISTS_DOMAINS = re.compile(r"\bin\s+device\.\w+\s*(?![\w\[\s])|device\.(attributes|capacity)\.\w+\(")
_TESTS_FOR_PRESENCE = re.compile(r"\bhas\s*\(|[.\[]\s*\?|\bin\s+[a-z]")


@dataclass(frozen=True)
class Subject:
    """What a selector calls `device`."""

    driver: str
    # As in a v1 slice.
    entry: SliceDevice
    # Whether it may have more attributes than the entry shows.
    is_partial: bool = False
    # For a partial one, the only names that it may have besides, and "capacity" if that is not known; None for any.
    unknown: frozenset[str] | None = None

    def may_have_more(self, names: Iterable[str]) -> bool:
        return self.is_partial and (self.unknown is None or not self.unknown.isdisjoint(names))

    def qualified(self, name: str) -> str:
        return name if "/" in name else f"{self.driver}/{name}"

    @cached_property
    def attributes(self) -> dict[str, JsonObject]:
        """By domain/name."""
        return {self.qualified(name): value for name, value in (self.entry.get("attributes") or {}).items()}

    @cached_property
    def capacities(self) -> dict[str, JsonObject]:
        """By domain/name."""
        return {self.qualified(name): value for name, value in (self.entry.get("capacity") or {}).items()}

    @cached_property
    def version_names(self) -> frozenset[str]:
        return frozenset(name.partition("/")[2] for name, typed in self.attributes.items() if "version" in typed)

    @cached_property
    def variable(self) -> JsonObject:
        return {
            "driver": self.driver,
            "allowMultipleAllocations": bool(self.entry.get("allowMultipleAllocations")),
            "attributes": _by_domain({name: _attribute(value) for name, value in self.attributes.items()}),
            "capacity": _by_domain({name: to_quantity(each["value"]) for name, each in self.capacities.items()}),
        }


@dataclass(frozen=True)
class Failure:
    """A runtime error. The scheduler does not pass over such a device: it gives up on the pod."""

    message: str
    # The attribute or capacity that the device lacks, if that is the error.
    missing: str | None = None


def matches(expression: str, subject: Subject) -> bool | None:
    """None if the selector fails, or if we cannot tell."""
    result = _evaluate(expression, subject)
    return result if isinstance(result, bool) else None


def failure(expression: str, subject: Subject) -> Failure | None:
    result = _evaluate(expression, subject)
    return result if isinstance(result, Failure) else None


def _evaluate(expression: str, subject: Subject) -> bool | Failure | None:
    if (program := _compile(expression, subject.version_names)) is None:
        return None
    try:
        result = _run(program, subject.variable, may_add_domains=not _LISTS_DOMAINS.search(expression))
    except RuntimeError:  # The library's limit on loops, which is not the scheduler's.
        return None
    is_in_doubt = subject.is_partial and (isinstance(result, Failure) or _TESTS_FOR_PRESENCE.search(expression))
    return None if is_in_doubt and subject.may_have_more(re.findall(r"\w+", expression)) else result


def _run(program: cel.Expression, device: JsonObject, *, may_add_domains: bool) -> bool | Failure | None:
    result = program.eval(data={"device": device})
    if isinstance(value := result.value(), bool):
        return value
    if result.type() != cel.Type.ERROR:
        return Failure(f"its result is of type {result.type().name().lower()}, and not true or false")
    if not (missing := _NO_SUCH_KEY.search(value)):
        return Failure(_NEEDS_A_METHOD if _ON_OPAQUE.search(value) else re.sub(r"^[A-Z_]+: ", "", value))
    # In Kubernetes, a domain that the device does not have reads as an empty map.
    if (key := missing[1]) not in device["attributes"] or key not in device["capacity"]:
        with_it = device | {table: {key: {}} | device[table] for table in ("attributes", "capacity")}
        result = _run(program, with_it, may_add_domains=may_add_domains)
        return result if may_add_domains or isinstance(result, Failure) else None
    return Failure(f"no such key: {key}", key)


@cache
def _compile(expression: str, version_names: frozenset[str]) -> cel.Expression | None:
    """The API server has accepted the expression, so an error here means that we lack something."""
    # In Kubernetes, `version == '9.0.0'` fails, where plain CEL finds it false. With < it fails here too.
    strict = _EQUALS_LITERAL.sub(lambda at: f"{at[1]}<" if at["name"] in version_names else at[0], expression)
    try:
        return _environment().compile(strict)
    except RuntimeError:
        return None


@cache
def _environment() -> cel.Env:
    config = cel.NewEnvConfigFromYaml("extensions:\n" + "".join(f"- name: {name}\n" for name in _EXTENSIONS))
    return cel.NewEnv(config=config, variables={"device": cel.Type.DYN}, extensions=[KUBERNETES])


def _attribute(typed: JsonObject) -> Any:
    """From one field that is named for the type, such as {"int": 1} or {"versions": ["1.0.0"]}."""
    kind, value = next(iter(typed.items()), ("", None))
    if kind == "versions":
        return list(map(to_semver, value or []))
    return to_semver(str(value)) if kind == "version" else value


def _by_domain(values: JsonObject) -> dict[str, JsonObject]:
    domains: dict[str, JsonObject] = {}
    for qualified, value in values.items():
        domain, _, name = qualified.partition("/")
        domains.setdefault(domain, {})[name] = value
    return domains
