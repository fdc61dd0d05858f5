"""A shim under the name of any vanished driver, which starts out draining."""

import logging

from draplugin.claims.folder import Folder
from draplugin.errors import Problem
from draplugin.kubelet.foreign import ForeignPlugins
from draplugin.kubelet.ledger import read_ledger
from draplugin.kubelet.siblings import living_members
from draplugin.shim.endpoint import NodeSettings
from draplugin.shim.shim import serve_until_drained

log = logging.getLogger(__name__)

# The kubelet retries every release within a minute.
_BLIND_SECONDS = 90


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
    blind = read_ledger(paths) is None
    if blind:
        log.warning(
            "cannot read %s, and so cannot tell which claims are stuck: answering for %d s, and then leaving",
            paths.ledger,
            _BLIND_SECONDS,
        )
    serve_until_drained(settings, withdraws=False, at_least=_BLIND_SECONDS if blind else 0)
