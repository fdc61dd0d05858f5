"""Lets NVML in the driver's pod reach the node's nvidia-persistenced and Fabric Manager.

NVML looks for each daemon at a fixed path. Without the first it says that persistence mode is off, and without the
second it resets no A100 that has NVSwitches. A mount of a daemon's directory would go stale when it restarts, so the
chart gives us an empty one, in which we keep a link.
"""

import logging
from pathlib import Path

from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)


def link_socket(on_node: Path | None, ours: Path) -> None:
    folder = SafeDir(ours.parent)
    # Outside a pod, the directory and any socket in it are the daemon's own.
    if on_node is None or not folder.path.is_mount() or (ours.exists() and not ours.is_symlink()):
        return
    try:
        if folder.target(ours.name) != str(on_node):
            folder.remove(ours.name)
            folder.link(ours.name, str(on_node))
    except OSError as error:
        log.warning("cannot link to %s, so resets may be refused or go unnoticed: %s", on_node, error)
