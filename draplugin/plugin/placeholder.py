"""Keeps the kubelet from forgetting a GPU device plugin that has left, for as long as it remembers that plugin's pods.

Five minutes after a plugin has gone the kubelet forgets it, and then starts no container that asks for its resource,
be it an old one or one that gets its GPU through DRA. Any registration starts the five minutes anew. So the leader
registers once a minute, lists no devices, and hangs up. It does not stay connected: once the real plugin has
returned, the kubelet would take our hanging up for that plugin's.
"""

import logging
import re
import time
from collections.abc import Callable
from pathlib import Path

from draplugin.errors import Problem
from draplugin.kubelet.client import is_listening
from draplugin.kubelet.device_manager import are_nvidia_ids, read_device_manager
from draplugin.logs import ChangeLogger
from draplugin.paths import NodePaths
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

_ROUND_SECONDS = 3
_RENEWAL_SECONDS = 60
_HANG_UP_SECONDS = 0.1


class Placeholder:
    def __init__(self, *, paths: NodePaths, name: str, patience: float, is_leader: Callable[[], bool]) -> None:
        self._paths = paths
        self._socket = paths.device_plugins / f"draplugin-{name}.sock"
        self._patience = patience
        self._is_leader = is_leader
        # By resource whose plugin is away, when to register next.
        self._due: dict[str, float] = {}
        self._state_log = ChangeLogger(log)

    def step(self) -> float:
        try:
            away, now = self._away() if self._is_leader() else set(), time.monotonic()
            # The wait lets a plugin that only restarts come back undisturbed.
            self._due = {resource: self._due.get(resource, now + self._patience) for resource in away}
            for resource in [resource for resource in sorted(away) if now >= self._due[resource]]:
                self._register(resource)
                self._due[resource] = now + _RENEWAL_SECONDS
                self._state_log.say(
                    f"holding the place of the device plugin for {', '.join(sorted(away))}", logging.INFO
                )
        except (Problem, OSError) as problem:
            self._due.clear()
            self._state_log.say(f"cannot hold the place of a device plugin that may have left: {problem}")
        return _ROUND_SECONDS

    def _away(self) -> set[str]:
        """With no pod left, one registration is still of use: it tells the driver that the plugin's GPUs are free."""
        state = read_device_manager(self._paths.device_plugins)
        known = [*state.registered.items(), *((entry.resource, entry.ids) for entry in state.allocated)]
        resources = {resource for resource, ids in known if are_nvidia_ids(ids)}
        if not (silent := {resource for resource in resources if not self._real_socket(resource)}):
            return set()
        from draplugin.kubelet.device_plugin import allocatable_resources  # Most nodes never need it.

        return silent - allocatable_resources(self._paths.kubelet_dir)

    def _real_socket(self, resource: str) -> Path | None:
        """By its usual name. To the kubelet, a plugin that is starting or has no healthy device looks absent."""
        domain, _, name = map(re.escape, resource.partition("/"))
        usual = re.compile(rf"(nvidia|{domain})[-_]?{name}(-[0-9]+)?\.sock", re.IGNORECASE)
        folder = self._paths.device_plugins
        sockets = (folder / file for file in SafeDir(folder.resolve()).names() if usual.fullmatch(file))
        return next(filter(is_listening, sockets), None)

    def _register(self, resource: str) -> None:
        from draplugin.kubelet.device_plugin import forget_ended_pods, list_no_devices, register

        forget_ended_pods(self._paths.kubelet_dir)
        if self._real_socket(resource):
            return
        list_no_devices(self._socket, resource)
        time.sleep(_HANG_UP_SECONDS)
        # It has come in that moment, so the kubelet may have dropped it. It would not register again by itself.
        if socket := self._real_socket(resource):
            register(socket, resource)
