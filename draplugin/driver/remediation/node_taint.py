"""The Node's taint while a claim that pods share by name is moved off a failed GPU.

Such a claim keeps its GPU for as long as any pod has reserved it, and an evicted pod's replacement reserves it at once.
With the Node tainted the replacement waits, the claim is deallocated, and the scheduler allocates it anew.
"""

import logging
from contextlib import suppress
from http import HTTPStatus

from draplugin.cluster.api import ApiError
from draplugin.cluster.informer import NodeCache
from draplugin.cluster.node_taint import has_taint, set_taint
from draplugin.names import NODE_TAINT_FILE, evicting_taint_key
from draplugin.plugin.settings import NodeSettings
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)


class EvictingTaint:
    def __init__(self, *, settings: NodeSettings, cache: NodeCache) -> None:
        self._key = evicting_taint_key(settings.paths.driver_name)
        self._node_name = settings.node_name
        self._folder = SafeDir(settings.paths.state)
        self._cache = cache

    def is_set(self) -> bool:
        """As our own watch shows it. By then the scheduler's has very likely shown it too."""
        return bool((node := self._cache.node) and has_taint(node, self._key))

    def set(self) -> None:
        if not self.is_set():
            # From this file the shim learns to remove the taint, should the driver die.
            with suppress(OSError):
                self._folder.write(NODE_TAINT_FILE, b"", durable=True)
            set_taint(self._cache.api, self._node_name, self._key, wanted=True)
            log.info("tainted the node with %s, so that a shared claim can leave its GPU", self._key)

    def remove(self) -> None:
        if self.is_set() or self._folder.stat(NODE_TAINT_FILE):
            try:
                set_taint(self._cache.api, self._node_name, self._key, wanted=False)
            except ApiError as error:
                # The right to do this goes when health.evict is turned off.
                if error.status != HTTPStatus.FORBIDDEN or self.is_set():
                    raise
            self._folder.remove(NODE_TAINT_FILE)
