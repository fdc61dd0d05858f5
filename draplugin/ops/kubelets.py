"""Kubelet releases with DRA bugs that no driver can mend."""

from draplugin.cluster.api import Object
from draplugin.ops.objects import status_of, version


def node_info(node: Object, field: str) -> str:
    return str((status_of(node).get("nodeInfo") or {}).get(field, ""))


def kubelet_version(node: Object) -> str:
    return node_info(node, "kubeletVersion")


def is_too_old(node: Object) -> bool:
    return () < version(kubelet_version(node)) < (1, 32)


def hangs_on_unprepared_pods(node: Object) -> bool:
    """It notes a claim before it looks for the driver, and then insists on releasing it."""
    return (1, 32) <= version(kubelet_version(node)) < (1, 34)


def deadlocks_when_idle(node: Object) -> bool:
    """kubernetes/kubernetes#133920."""
    return (1, 34) <= version(kubelet_version(node)) < (1, 34, 2)
