"""The Node's taint while a claim that pods share by name is moved off a GPU.

Such a claim keeps its GPU for as long as any pod has reserved it, and an evicted pod's replacement reserves it at once.
With the Node tainted the replacement waits, the claim is deallocated, and the scheduler allocates it anew.
"""

import logging
import time
from contextlib import suppress
from http import HTTPStatus

from draplugin.cluster.api import ApiError
from draplugin.cluster.informer import NodeCache
from draplugin.cluster.node_taint import DRAIN_RENEWAL_SECONDS, has_taint, set_taint
from draplugin.driver.state import NodeState
from draplugin.logs import ChangeLogger
from draplugin.loops import UNTIL_WOKEN
from draplugin.names import NODE_TAINT_FILE, draining_taint_key, evicting_taint_key
from draplugin.plugin.settings import NodeSettings
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

# The taint keeps all new pods off the node. So it lasts only this long, and is then not set again for twice as long.
LONGEST_SECONDS = 300
_REST_SECONDS = 2 * LONGEST_SECONDS
_WAIT_SECONDS = 10
_MISSED_RENEWALS = 3


class EvictingTaint:
    def __init__(self, *, settings: NodeSettings, cache: NodeCache) -> None:
        self._key = evicting_taint_key(settings.paths.driver_name)
        self._node_name = settings.node_name
        self._folder = SafeDir(settings.paths.state)
        self._cache = cache
        self._wanted_at = self._rests_until = 0.0
        self._state_log = ChangeLogger(log)

    def ensure(self) -> bool:
        """Ask for the taint. Returns whether evictions may go ahead, which they do without it if it cannot be had."""
        now = time.monotonic()
        if now < self._rests_until:
            return True
        self._wanted_at = self._wanted_at or now
        if self._is_set():
            return True
        # From this file the shim learns to remove the taint, should the driver die.
        with suppress(OSError):
            self._folder.write(NODE_TAINT_FILE, b"", durable=True)
        try:
            set_taint(self._cache.api, self._node_name, self._key, wanted=True)
            self._state_log.say(f"tainted the node with {self._key}, so that a claim can leave its GPU", logging.INFO)
        except ApiError as error:
            self._state_log.say(f"cannot taint the node, so evicted pods may get their GPU again: {error}")
        return now > self._wanted_at + _WAIT_SECONDS

    def has_expired(self) -> bool:
        return bool(self._wanted_at) and time.monotonic() > self._wanted_at + LONGEST_SECONDS

    def _is_set(self) -> bool:
        """As our own watch shows it. By then the scheduler's has very likely shown it too."""
        return bool((node := self._cache.node) and has_taint(node, self._key))

    def remove(self) -> None:
        if self.has_expired():
            self._rests_until = time.monotonic() + _REST_SECONDS
        self._wanted_at = 0
        self._state_log.say(None)
        if self._is_set() or self._folder.stat(NODE_TAINT_FILE):
            try:
                set_taint(self._cache.api, self._node_name, self._key, wanted=False)
            except ApiError as error:
                # The right to do this goes when health.evict is turned off.
                if error.status != HTTPStatus.FORBIDDEN or self._is_set():
                    raise
            self._folder.remove(NODE_TAINT_FILE)


class AbandonedDrains:
    """Removes the taint of a `gpu drain` that was killed, and so has stopped renewing it."""

    def __init__(self, state: NodeState) -> None:
        self._prefix = draining_taint_key(state.paths.driver_name)
        self._node_name = state.context.settings.node_name
        self._cache = state.context.cache
        # By key and value.
        self._first_seen: dict[tuple[str, str], float] = {}
        self._state_log = ChangeLogger(log)

    def step(self) -> float:
        now, taints = time.monotonic(), ((self._cache.node or {}).get("spec") or {}).get("taints") or []
        drains = [(taint["key"], taint.get("value", "")) for taint in taints if taint["key"].startswith(self._prefix)]
        self._first_seen = {drain: self._first_seen.get(drain, now) for drain in drains}
        for (key, _), since in self._first_seen.items():
            if now > since + _MISSED_RENEWALS * DRAIN_RENEWAL_SECONDS:
                try:
                    set_taint(self._cache.api, self._node_name, key, wanted=False)
                    self._state_log.say(f"removed the taint {key}, whose 'gpu drain' has gone")
                except ApiError as error:
                    self._state_log.say(f"cannot remove the taint {key}, whose 'gpu drain' has gone: {error}")
        return DRAIN_RENEWAL_SECONDS / 3 if drains else UNTIL_WOKEN
