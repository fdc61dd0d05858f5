"""Finds another vendor's live plugin that is registered under our driver name. We give way to such a plugin."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from draplugin.errors import NoAnswer
from draplugin.kubelet.client import Client, is_listening
from draplugin.kubelet.protocol import PLUGIN_TYPE
from draplugin.kubelet.registration import RegistrationLinks
from draplugin.paths import NodePaths

_Socket = tuple[Path, int, int]


class OtherPlugins:
    def __init__(self, paths: NodePaths) -> None:
        self._paths = paths
        self._links = RegistrationLinks(paths)
        # Each socket is asked for its name once, so that storage drivers' logs stay quiet.
        self._has_our_name: dict[_Socket, bool] = {}

    def find(self) -> Path | None:
        known, answers = self._has_our_name, {}
        for socket in self._sockets():
            if socket in known:
                answers[socket] = known[socket]
            elif is_listening(socket[0]):
                with suppress(NoAnswer), Client(socket[0]) as client:
                    info = client.info()
                    answers[socket] = (info.type, info.name) == (PLUGIN_TYPE, self._paths.driver_name)
        self._has_our_name = answers
        return next((path for (path, *_), is_same_name in answers.items() if is_same_name and is_listening(path)), None)

    def _sockets(self) -> Iterator[_Socket]:
        for directory, _, names in os.walk(self._paths.registry):
            for path in (Path(directory, name) for name in names if not name.startswith(".")):
                with suppress(OSError):
                    if not self._links.is_ours(path) and stat.S_ISSOCK((status := path.stat()).st_mode):
                        yield path, status.st_ino, status.st_ctime_ns
