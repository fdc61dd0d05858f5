"""Gives each GPU its device name, `gpu-<minor>`, and keeps that name with the GPU when minors change.

Allocated claims refer to a GPU by name, and a reboot or a lost GPU can shuffle the minors.
"""

import itertools
import re
import threading
from collections.abc import Iterable, Mapping

from draplugin.claims.folder import Folder
from draplugin.claims.sealed import SealedFile
from draplugin.gpu.inventory import Gpu
from draplugin.gpu.scanner import Scan, UsableGpu

_NAME = re.compile(r"gpu-\d{1,4}")


def assign(known: Mapping[str, str], present: Iterable[Gpu]) -> dict[str, str]:
    """UUIDs by name. An absent GPU keeps its name until a new one, its replacement, arrives with that minor."""
    minors = {gpu.uuid: gpu.minor for gpu in present}
    names = dict(known)
    for uuid, minor in minors.items():
        if uuid not in names.values() and names.get(f"gpu-{minor}") not in minors:
            names[f"gpu-{minor}"] = uuid
    for uuid in minors:
        if uuid not in names.values():
            names[next(name for n in itertools.count() if names.get(name := f"gpu-{n}") not in minors)] = uuid
    return names


class Names:
    def __init__(self, folder: Folder) -> None:
        self._file = SealedFile(folder, "names.json")
        self._lock = threading.Lock()
        stored = self._file.read().get("gpus")
        pairs = stored.items() if isinstance(stored, dict) else ()
        self._names = {name: str(uuid) for name, uuid in pairs if _NAME.fullmatch(name)}

    def uuids(self, scan: Scan) -> dict[str, str]:
        """By name and in order, absent GPUs included."""
        with self._lock:
            self._names = names = assign(self._names, (usable.gpu for usable in scan.gpus))
        return {name: names[name] for name in sorted(names, key=lambda name: (len(name), name))}

    def of(self, scan: Scan) -> dict[str, UsableGpu]:
        by_uuid = {usable.gpu.uuid: usable for usable in scan.gpus}
        return {name: by_uuid[uuid] for name, uuid in self.uuids(scan).items() if uuid in by_uuid}

    def save(self) -> None:
        """Call before the names are published."""
        self._file.update(gpus=self._names)
