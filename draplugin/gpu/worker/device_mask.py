"""Hides GPUs from this process.

NVML opens every GPU that it can when it starts, and an open GPU can neither be reset nor change its MIG mode. With its
flag for not opening GPUs, NVML finds none at all. But it does skip a device node that it may not open.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from draplugin.gpu.mounts import BIND, NODEV, RECURSIVE, REMOUNT, SLAVE, mount, new_namespace, unmount


@contextmanager
def only_minors(minors: Collection[int], directory: Path = Path("/dev")) -> Iterator[None]:
    """Mounts the other GPUs' nodes over themselves with `nodev`, in a mount namespace of this thread's own."""
    wanted = {f"nvidia{minor}" for minor in minors}
    others = [node for node in directory.glob("nvidia[0-9]*") if node.name not in wanted]
    if others:
        new_namespace()
        # Our mounts must reach nobody, while the host's unmounts must still reach us.
        mount("", "/", RECURSIVE | SLAVE)
    hidden = []
    try:
        for node in others:
            mount(node, node, BIND)
            hidden.append(node)
            mount("", node, REMOUNT | BIND | NODEV)
        yield
    finally:
        for node in hidden:
            with suppress(OSError):
                unmount(node)
