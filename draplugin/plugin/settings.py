"""The settings that the driver and the shim have in common."""

from dataclasses import dataclass
from pathlib import Path

from draplugin.paths import NodePaths


@dataclass(frozen=True)
class NodeSettings:
    node_name: str
    paths: NodePaths
    kubeconfig: Path | None = None
    probe_port: int | None = None
    metrics_port: int | None = None
    # How long a plugin may be away before it counts as gone rather than as restarting.
    patience: float = 20
    # Where the driver copies NVIDIA's hook to, if that is not in the kubelet's directory.
    hook_dir: Path | None = None
    # Only those who may list our pods know this, so `top` proves its right with it.
    pod_uid: str | None = None
    # The namespace and name of the fleet's brake. With None, the driver heals without asking.
    brake: tuple[str, str] | None = None
