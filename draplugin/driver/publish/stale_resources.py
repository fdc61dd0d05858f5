"""Removes from the Node what a device plugin has left there, such as `nvidia.com/gpu: 0`.

Before 1.36 a scheduler serves such a resource through DRA only on a node that does not have it at all.
"""

import logging
from collections.abc import Callable

from draplugin.cluster.api import ApiError
from draplugin.driver.rivals import is_named_for_gpus
from draplugin.driver.state import NodeState
from draplugin.kubelet.device_manager import read_device_manager
from draplugin.logs import ChangeLogger
from draplugin.loops import UNTIL_WOKEN
from draplugin.timing import Deadline

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30


class StaleResources:
    def __init__(self, state: NodeState, are_in_the_way: Callable[[], bool]) -> None:
        self._paths = state.paths
        self._cache = state.context.cache
        self._are_in_the_way = are_in_the_way
        self._pause = Deadline(0)
        self._state_log = ChangeLogger(log)

    def step(self) -> float:
        if (node := self._cache.node) is None or not self._are_in_the_way() or self._pause.remaining():
            return self._pause.remaining() or UNTIL_WOKEN
        capacity = (node.get("status") or {}).get("capacity") or {}
        empty = {name for name, count in capacity.items() if count == "0" and name.startswith("nvidia.com/")}
        if not (empty := set(filter(is_named_for_gpus, empty))):
            return UNTIL_WOKEN
        # The kubelet puts a resource back for as long as it remembers the plugin.
        if stale := dict.fromkeys(sorted(empty - read_device_manager(self._paths.device_plugins).registered.keys())):
            self._pause = Deadline(_RETRY_SECONDS)
            patch = {
                "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
                "status": {"capacity": stale, "allocatable": stale},
            }
            try:
                self._cache.api.request("PATCH", f"/api/v1/nodes/{node['metadata']['name']}/status", patch)
                log.info("removed %s, which a device plugin had left, from the node", ", ".join(stale))
            except ApiError as error:
                self._state_log.say(f"cannot remove {', '.join(stale)} from the node's capacity: {error}")
        return 5
