"""Kubelet versions with DRA bugs that no driver can work around."""

from draplugin.cluster.features import version
from draplugin.cluster.types import Node
from draplugin.names import NO_EXTENDED_RESOURCES
from draplugin.ops.view.objects import status_of
from draplugin.ops.view.snapshot import ClusterSnapshot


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


def nodes_without_extended_resources(snapshot: ClusterSnapshot) -> dict[str, str]:
    """By node, the reason that our driver gives for keeping its devices from pods that ask for nvidia.com/gpu."""
    devices = snapshot.devices.values()
    return {each.node: str(why) for each in devices if each.node and (why := each.attribute(NO_EXTENDED_RESOURCES))}
