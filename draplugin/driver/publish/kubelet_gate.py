"""Whether the node's kubelet has the gate DRAExtendedResource on.

Each component has its own. If only the scheduler's is on, it allocates a GPU for a pod's nvidia.com/gpu, and the
kubelet starts the pod without it. A Node does not show its gates, and asking the kubelet would take wide rights. So
they are read from where the kubelet has read them.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from draplugin.cluster.features import Version
from draplugin.gpu.host_files.root import Root

_GATE = "DRAExtendedResource"
_SINCE, _ON_BY_DEFAULT = (1, 34), (1, 36)


class KubeletGate:
    def __init__(self, processes: Path) -> None:
        """`processes` is the host's /proc."""
        self._processes = processes
        # The latest kubelet that was found, and the gates that it was started with.
        self._process: Path | None = None
        self._gates: dict[str, bool] = {}

    def is_on(self, kubelet: Version, server: Callable[[], Version]) -> bool:
        if not kubelet or kubelet < _SINCE:
            return not kubelet
        self._look()
        if self._process is None and kubelet < _ON_BY_DEFAULT:
            # It is a part of another program, as in k3s. Whoever has set the gate on the server is taken to have set
            # it here too. If nobody has, no class has an extended resource.
            return server() < _ON_BY_DEFAULT
        return self._gates.get(_GATE, kubelet >= _ON_BY_DEFAULT or self._gates.get("AllAlpha", False))

    def _look(self) -> None:
        if self._process and self._is_kubelet(self._process):
            return
        for process in filter(self._is_kubelet, self._processes.glob("[0-9]*")):
            with suppress(OSError, ValueError, AttributeError, yaml.YAMLError):
                self._gates, self._process = _gates_of(process), process

    def _is_kubelet(self, process: Path) -> bool:
        """A pod may have a process of that name too."""
        with suppress(OSError):
            if (process / "comm").read_bytes() == b"kubelet\n" and process.stat().st_uid == 0:
                return os.readlink(process / "ns/pid") == os.readlink(self._processes / "1/ns/pid")
        return False


def _gates_of(process: Path) -> dict[str, bool]:
    """Drop-in files override the configuration file, and flags override both."""
    words = os.fsdecode((process / "cmdline").read_bytes())
    root, directory = Root(process / "root"), os.readlink(process / "cwd")

    def values(flag: str) -> list[str]:
        return re.findall(rf"\0--{flag}[=\0]([^\0]*)", words)

    def local(path: str) -> Path:
        return root.local(root.resolve(os.path.join(directory, path)))

    def files() -> Iterator[Path]:
        yield from map(local, values("config")[-1:])
        for drop_ins in values("config-dir")[-1:]:
            yield from sorted(local(drop_ins).rglob("*.conf"))

    gates: dict[str, bool] = {}
    for file in files():
        gates |= (yaml.safe_load(file.read_bytes()) or {}).get("featureGates") or {}
    for name, _, value in (pair.partition("=") for text in values("feature[-_]gates") for pair in text.split(",")):
        gates[name.strip()] = value.strip().lower() in ("true", "t", "1")
    return gates
