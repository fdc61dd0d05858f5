"""Kubelet versions with DRA bugs that no driver can work around."""

from draplugin.cluster.types import Node
from draplugin.ops.view.objects import status_of, version


def node_info(node: Node, field: str) -> str:
    return str((status_of(node).get("nodeInfo") or {}).get(field, ""))


def kubelet_version(node: Node) -> str:
    return node_info(node, "kubeletVersion")


def is_too_old(node: Node) -> bool:
    return () < version(kubelet_version(node)) < (1, 32)


def hangs_on_unprepared_pods(node: Node) -> bool:
    """It notes a claim before it looks for the driver, and then insists on unpreparing it."""
    return (1, 32) <= version(kubelet_version(node)) < (1, 34)


def deadlocks_when_idle(node: Node) -> bool:
    """kubernetes/kubernetes#133920."""
    return (1, 34) <= version(kubelet_version(node)) < (1, 34, 2)
