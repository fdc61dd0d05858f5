"""Runs a shim under the name of any driver that has vanished, until the kubelet has unprepared that driver's claims."""

import logging

from draplugin.errors import Problem
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.kubelet.other_plugins import OtherPlugins
from draplugin.plugin.peers import living_peers
from draplugin.plugin.settings import NodeSettings
from draplugin.reasons import Reason, tagged
from draplugin.shim.main import serve_until_drained
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

# The kubelet retries every unprepare within a minute.
_NO_CHECKPOINT_SECONDS = 90


def rescue_this_node(settings: NodeSettings) -> None:
    paths = settings.paths
    alive = OtherPlugins(paths).find() or next((m.socket for m in living_peers(SafeDir(paths.run))), None)
    if alive:
        raise Problem(
            f"{paths.driver_name} is alive on node {settings.node_name}, at {alive}, and unpreparing its claims is "
            "its own job: see its log, or remove it and run this again"
        )
    started = (
        f"rescuing the pods of {paths.driver_name}: its claims will be unprepared, but any change that it made to "
        "the hardware cannot be undone"
    )
    log.info("%s", tagged(started, Reason.RESCUE_STARTED))
    blind = read_kubelet_checkpoint(paths) is None
    if blind:
        log.warning(
            "cannot read %s, and so cannot tell which claims are stuck: answering for %d s, and then leaving",
            paths.kubelet_checkpoint,
            _NO_CHECKPOINT_SECONDS,
        )
    serve_until_drained(settings, withdraws=False, at_least=_NO_CHECKPOINT_SECONDS if blind else 0)
