"""Gives each GPU its device name, `gpu-<minor>`, and keeps that name with the GPU when minors change.

Allocated claims refer to a GPU by name, and a reboot or a lost GPU can shuffle the minors.
"""

import itertools
import logging
import re
import threading
from collections.abc import Iterable, Mapping

from draplugin.claims.folder import Folder
from draplugin.claims.sealed import FORMAT, Damaged, field, seal, unseal
from draplugin.gpu.inventory import Gpu
from draplugin.gpu.scanner import Scan, UsableGpu

log = logging.getLogger(__name__)

_FILE = "names.json"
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
        self._folder = folder
        self._lock = threading.Lock()
        self._body: dict[str, object] = {}
        self._format = FORMAT
        self._names: dict[str, str] = {}
        try:
            self._body, self._format = unseal(folder.read(_FILE))
            stored = field(self._body, "gpus", dict)
            self._names = {name: str(uuid) for name, uuid in stored.items() if _NAME.fullmatch(name)}
        except FileNotFoundError:
            pass
        except (OSError, Damaged) as error:
            log.warning("naming GPUs by their minors, since %s is damaged: %s", folder.path / _FILE, error)

    def of(self, scan: Scan) -> dict[str, UsableGpu]:
        with self._lock:
            self._names = names = assign(self._names, (usable.gpu for usable in scan.gpus))
        by_uuid = {usable.gpu.uuid: usable for usable in scan.gpus}
        in_order = sorted(names, key=lambda name: (len(name), name))
        return {name: by_uuid.pop(names[name]) for name in in_order if names[name] in by_uuid}

    def save(self) -> None:
        """Call before the names are published."""
        body = self._body | {"gpus": self._names}
        if body != self._body:
            self._folder.write(_FILE, seal(body, self._format), durable=True)
            self._body = body
