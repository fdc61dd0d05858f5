"""What `draplugin status` shows of a cluster: each node's GPUs and their holders, and its driver and shim."""

from draplugin.ops.status.collect import read_status
from draplugin.ops.status.model import GpuStatus, HolderStatus, NodeStatus
from draplugin.ops.status.nodes import node_statuses

__all__ = ["GpuStatus", "HolderStatus", "NodeStatus", "node_statuses", "read_status"]
