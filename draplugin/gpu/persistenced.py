"""Lets NVML in the driver's pod reach the node's nvidia-persistenced.

NVML asks the daemon at a fixed path whether a GPU is in persistence mode, and says "off" if nothing is there. A mount
of the daemon's directory would go stale when it restarts, so the chart gives us an empty one, in which we keep a link.
"""

import logging
from pathlib import Path

from draplugin.gpu.host_files.finder import PERSISTENCED_SOCKET
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)


def link_socket(on_node: Path | None, ours: Path = Path(PERSISTENCED_SOCKET)) -> None:
    folder = SafeDir(ours.parent)
    # Outside a pod, the directory and any socket in it are the daemon's own.
    if on_node is None or not folder.path.is_mount() or (ours.exists() and not ours.is_symlink()):
        return
    try:
        if folder.target(ours.name) != str(on_node):
            folder.remove(ours.name)
            folder.link(ours.name, str(on_node))
    except OSError as error:
        log.warning("cannot link to nvidia-persistenced's socket, so resets will not be recognised: %s", error)
