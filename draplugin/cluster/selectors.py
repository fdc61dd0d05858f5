"""Matches nodes against node selectors, and writes an object's label selector as a query."""

from collections.abc import Mapping

from draplugin.cluster.types import JsonObject, Node


def selects_node(selector: JsonObject, node: Node) -> bool:
    """For a NodeSelector, as in a node affinity, a slice or an allocation. One of its terms is enough."""
    return any(_term_holds(term, node) for term in selector.get("nodeSelectorTerms") or [])


def as_query(selector: JsonObject) -> str:
    """A LabelSelector, as -l takes it."""
    equal = (f"{key}={value}" for key, value in (selector.get("matchLabels") or {}).items())
    return ",".join([*equal, *map(as_text, selector.get("matchExpressions") or [])])


def as_text(requirement: JsonObject) -> str:
    key, values = requirement["key"], ",".join(requirement.get("values") or [])
    forms = {"Exists": key, "DoesNotExist": f"!{key}", "Gt": f"{key}>{values}", "Lt": f"{key}<{values}"}
    return str(forms.get(requirement["operator"], f"{key} {requirement['operator'].lower()} ({values})"))


def _term_holds(term: JsonObject, node: Node) -> bool:
    labels, fields = node["metadata"].get("labels") or {}, {"metadata.name": node["metadata"]["name"]}
    truths = [
        *(is_met(each, labels) for each in term.get("matchExpressions") or []),
        *(is_met(each, fields) for each in term.get("matchFields") or []),
    ]
    return bool(truths) and all(truths)


def is_met(requirement: JsonObject, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(requirement["key"]), requirement.get("values") or []
    match requirement["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case operator:
            try:
                difference = int(value or "") - int(values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if operator == "Gt" else difference < 0
