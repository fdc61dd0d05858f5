"""Gives each GPU its device name, `gpu-<minor>`, and keeps that name with the GPU when minors change.

Allocated claims refer to a GPU by name, and a reboot or a lost GPU can shuffle the minors.
"""

import itertools
import re
import threading
from collections.abc import Iterable, Mapping

from draplugin.claims.folder import Folder
from draplugin.claims.sealed import SealedFile
from draplugin.driver.catalog import Catalog
from draplugin.gpu.inventory import Gpu
from draplugin.gpu.scanner import Scan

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
        self._latest: tuple[Scan, dict[str, str], Catalog] | None = None
        stored = self._file.read().get("gpus")
        pairs = stored.items() if isinstance(stored, dict) else ()
        self._names = {name: str(uuid) for name, uuid in pairs if _NAME.fullmatch(name)}

    def uuids(self, scan: Scan) -> dict[str, str]:
        """By name and in order, absent GPUs included."""
        return self._named(scan)[1]

    def catalog(self, scan: Scan) -> Catalog:
        return self._named(scan)[2]

    def _named(self, scan: Scan) -> tuple[Scan, dict[str, str], Catalog]:
        with self._lock:
            if self._latest is None or self._latest[0] is not scan:
                self._names = names = assign(self._names, (usable.gpu for usable in scan.gpus))
                uuids = {name: names[name] for name in sorted(names, key=lambda name: (len(name), name))}
                present = {usable.gpu.uuid: usable for usable in scan.gpus}
                self._latest = (
                    scan,
                    uuids,
                    Catalog({n: present[uuid] for n, uuid in uuids.items() if uuid in present}),
                )
            return self._latest

    def save(self) -> None:
        """Call before the names are published."""
        self._file.update(gpus=self._names)
