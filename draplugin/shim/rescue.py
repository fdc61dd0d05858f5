"""A shim under the name of any vanished driver, which starts out draining."""

import logging

from draplugin.claims.folder import Folder
from draplugin.errors import Problem
from draplugin.kubelet.foreign import ForeignPlugins
from draplugin.kubelet.siblings import living_members
from draplugin.shim.endpoint import NodeSettings
from draplugin.shim.shim import serve_until_drained

log = logging.getLogger(__name__)


def rescue_this_node(settings: NodeSettings) -> None:
    paths = settings.paths
    alive = ForeignPlugins(paths).find() or next((m.socket for m in living_members(Folder(paths.run))), None)
    if alive:
        raise Problem(
            f"{paths.driver_name} is alive on node {settings.node_name}, at {alive}, and releasing its claims is "
            "its own job: see its log, or remove it and run this again"
        )
    log.info(
        "rescuing the pods of %s: its claims will be released, but any change that it made to the hardware "
        "cannot be undone",
        paths.driver_name,
    )
    serve_until_drained(settings, withdraws=False)
