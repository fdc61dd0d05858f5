"""Sets and removes one NoSchedule taint on a Node, and leaves its other taints alone."""

from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.types import Node, Taint

_TRIES = 5
# `gpu drain` gives its taint a new value this often, to show that it is still running.
DRAIN_RENEWAL_SECONDS = 15


def has_taint(node: Node, key: str) -> bool:
    return any(taint["key"] == key for taint in (node.get("spec") or {}).get("taints") or [])


def set_taint(api: Api, node_name: str, key: str, *, wanted: bool, value: str | None = None) -> None:
    """The taints are one list, which a patch replaces whole. So the patch names the version that it was made from."""
    path = f"/api/v1/nodes/{node_name}"
    for tries_left in reversed(range(_TRIES)):
        # An empty patch returns the Node, and needs no right to read the others.
        node: Node = api.request("PATCH", path, {})
        if has_taint(node, key) == wanted and not value:
            return
        taints = [taint for taint in (node.get("spec") or {}).get("taints") or [] if taint["key"] != key]
        if wanted:
            taints.append(Taint(key=key, effect="NoSchedule") | (Taint(value=value) if value else {}))
        patch = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "spec": {"taints": taints}}
        try:
            api.request("PATCH", path, patch)
            return
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT or not tries_left:
                raise
