"""The devices and files for GDRCopy, GPUDirect Storage and InfiniBand."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from posixpath import join, split

from draplugin.claims.cdi import Edits, merged
from draplugin.gpu.cdi import device_edits, read_only_edits
from draplugin.gpu.host_files.device_nodes import DeviceNode, node_in
from draplugin.gpu.host_files.finder import Mount
from draplugin.gpu.host_files.root import Root


@dataclass(frozen=True)
class Kind:
    # Patterns under /dev.
    nodes: tuple[str, ...]
    # GPU Operator turns it on where this kernel module is loaded.
    module: str
    files: tuple[str, ...] = ()


KINDS = {
    "gdrcopy": Kind(("gdrdrv",), "gdrdrv"),
    "gds": Kind(("nvidia-fs*",), "nvidia_fs", ("/run/udev", "/etc/cufile.json")),
    "mofed": Kind(("infiniband/uverbs*", "infiniband/rdma_cm"), "nvidia_fs"),
}


@dataclass(frozen=True)
class GpuDirect:
    """It looks each time, since these modules come and go apart from the NVIDIA driver, and few claims need them."""

    host: Root
    driver_root: str
    # By kind, whether a pod that asks for an extended resource gets it. None for wherever its module is loaded.
    settings: Mapping[str, bool | None]

    def unasked(self) -> set[str]:
        return {
            name
            for name, is_on in self.settings.items()
            if is_on or (is_on is None and self.host.find(f"/sys/module/{KINDS[name].module}"))
        }

    def nodes(self, name: str) -> list[DeviceNode]:
        found = ([node for pattern in KINDS[name].nodes for node in _nodes(root, pattern)] for root in self._roots())
        return next(filter(None, found), [])

    def edits(self, names: Iterable[str]) -> Edits:
        # A later version's record may name a kind that this one lacks.
        found = {name: nodes for name in names if name in KINDS and (nodes := self.nodes(name))}
        mounts = [mount for name in found for path in KINDS[name].files if (mount := self._mount(path))]
        return merged(*map(device_edits, found.values()), read_only_edits(mounts))

    def _mount(self, path: str) -> Mount | None:
        return next((Mount(root.host(real), path) for root in self._roots() if (real := root.find(path))), None)

    def _roots(self) -> tuple[Root, Root]:
        """A driver container has some of them in its own tree."""
        return self.host.subtree(self.driver_root), self.host


def _nodes(root: Root, pattern: str) -> Iterator[DeviceNode]:
    directory, wanted = split(pattern)
    for name in root.names_in(f"/dev/{directory}"):
        if fnmatch(name, wanted) and (node := node_in(root, join(directory, name))):
            yield node
