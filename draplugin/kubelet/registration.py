"""The node's one registration with the kubelet, which consists of two symbolic links.

    plugins_registry/draplugin-<id>.sock -> run/endpoint-<id>.sock -> the socket of the leader's PluginServer

Replacing the second link points the kubelet at another process, and the kubelet sees no new registration.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draplugin.paths import NodePaths
from draplugin.storage.safe_dir import SafeDir

_ENTRY = "draplugin-"
_ENDPOINT = "endpoint-"


@dataclass(frozen=True)
class Registration:
    id: str
    # The name of a socket in the run directory.
    server: str


class RegistrationLinks:
    def __init__(self, paths: NodePaths) -> None:
        self._registry = SafeDir(paths.registry.resolve())
        self._run = SafeDir(paths.run)

    def endpoint(self, registration_id: str) -> Path:
        return self._run.path / f"{_ENDPOINT}{registration_id}.sock"

    def is_ours(self, entry: Path) -> bool:
        # Installs under other driver names use the same prefix. Pods may spell the kubelet's directory
        # differently, so only the end of the target is compared.
        target = self._registry.target(entry.name) if entry.name.startswith(_ENTRY) else None
        return target is not None and Path(target).parent.parts[-3:] == self._run.path.parts[-3:]

    def _entries(self) -> list[str]:
        return [name for name in self._registry.names(_ENTRY, ".sock") if self.is_ours(Path(_entry(name)))]

    def current(self) -> Registration | None:
        """None unless there is exactly one whole registration."""
        ids = self._entries()
        server = self._run.target(self.endpoint(ids[0]).name) if len(ids) == 1 else None
        return Registration(ids[0], server) if server else None

    def point_at(self, registration_id: str, server: str) -> None:
        scratch = f"{server}_link"
        self._run.remove(scratch)
        self._run.link(scratch, server)
        self._run.rename(scratch, self.endpoint(registration_id).name)

    def register(self, server: str) -> None:
        """Register under a new name. The kubelet remembers by path which plugins it is backing off from."""
        # The old entry goes first: kubelet 1.32 forgets the whole driver when any of its entries vanishes.
        self.deregister()
        registration_id = os.urandom(3).hex()
        self.point_at(registration_id, server)
        self._registry.link(_entry(registration_id), str(self.endpoint(registration_id)))

    def deregister(self, *, unnoticed: bool = False) -> None:
        """Remove our entries from the kubelet's registry.

        When kubelet 1.32 sees an entry go, it forgets the driver's name even if another plugin has it by then. It
        does not see a rename, so with `unnoticed` each entry is first renamed.
        """
        for name in map(_entry, self._entries()):
            if unnoticed:
                self._registry.rename(name, f".{name}")
            self._registry.remove(f".{name}" if unnoticed else name)
        with suppress(OSError):  # With no entry, these lead nowhere and do no harm.
            for rest in self._run.names(_ENDPOINT):
                self._run.remove(_ENDPOINT + rest)

    def confirm(self, registration_id: str) -> None:
        os.close(self._run.open(_confirmation(registration_id), os.O_WRONLY | os.O_CREAT))

    def is_confirmed(self) -> bool:
        """Whether the kubelet has accepted the current registration, from whichever process."""
        registration = self.current()
        return registration is not None and self._run.stat(_confirmation(registration.id)) is not None


def _entry(registration_id: str) -> str:
    return f"{_ENTRY}{registration_id}.sock"


def _confirmation(registration_id: str) -> str:
    return f"{_ENDPOINT}{registration_id}.confirmed"
