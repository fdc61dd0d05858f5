"""Runs a draplugin command in one of our pods on a node, with the operator's own right to exec."""

from collections.abc import Sequence

from draplugin.cluster.api import Api
from draplugin.cluster.types import Pod
from draplugin.errors import Problem
from draplugin.names import selector
from draplugin.ops.uninstall.helm import APP_LABEL, driver_name_of


def run_on_node(
    api: Api, node: str, namespace: str | None, driver_name: str, arguments: Sequence[str], parts: Sequence[str]
) -> tuple[int, str, str]:
    """The command's status, output and errors, from the first of these parts that runs there."""
    for part in parts:
        query = {
            "labelSelector": selector(APP_LABEL | {"app.kubernetes.io/component": part}),
            "fieldSelector": f"spec.nodeName={node}",
        }
        pods = api.items(f"/api/v1/namespaces/{namespace}/pods" if namespace else "/api/v1/pods", query)
        if running := [pod["metadata"] for pod in pods if driver_name_of([pod]) == driver_name and _is_running(pod)]:
            newest = max(running, key=lambda metadata: str(metadata["creationTimestamp"]))
            return api.execute(newest["namespace"], newest["name"], part, ["draplugin", *arguments])
    where = f"on node {node}" + (f" in namespace {namespace}: check -n and --node" if namespace else ": check --node")
    raise Problem(f"no {driver_name} {' or '.join(parts)} is running {where}, or run this on the node")


def _is_running(pod: Pod) -> bool:
    return any("running" in status["state"] for status in pod["status"].get("containerStatuses", []))
