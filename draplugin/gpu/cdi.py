"""Turns the driver's files into CDI container edits.

Links and the loader cache have to be made inside an untrusted image, as root. We leave that to NVIDIA's
hook. Where the node has none, mounts alone do most of the job: each library appears under each of its names, in
directories that the loader searches without a cache.
"""

from collections.abc import Iterable
from itertools import filterfalse
from posixpath import basename, dirname, isabs, join, normpath, relpath
from typing import Any

from draplugin.claims.cdi import HOOK, HOOK_ENV, Edits
from draplugin.gpu.host_files.device_nodes import DeviceNode
from draplugin.gpu.host_files.finder import DriverFiles, Mount
from draplugin.gpu.host_files.libraries import TRIPLET

_LIBRARY_DIR = f"/usr/lib/{TRIPLET}"
# Debian's and Ubuntu's loaders search the first; Red Hat's and SUSE's, the second.
_SEARCHED_DIRS = (_LIBRARY_DIR, "/usr/lib64")
_BIND = ["nosuid", "nodev", "rbind", "rprivate"]


def common_edits(files: DriverFiles) -> Edits:
    read_only = (*_library_mounts(files), *files.binaries_and_firmware, *files.graphics)
    edits: Edits = {
        # CUDA images say "all", which a node whose default runtime is NVIDIA's would honour.
        "env": ["NVIDIA_VISIBLE_DEVICES=void", f"NVIDIA_CTK_LIBCUDA_DIR={_LIBRARY_DIR}"],
        "deviceNodes": [_node(node) for node in files.nodes],
        "mounts": [_mount(mount, "ro") for mount in read_only] + [_mount(socket, "noexec") for socket in files.sockets],
    }
    if files.hook:
        edits["hooks"] = [_hook(files.hook, each) for each in _commands(files) if each[0] in files.hook_commands]
    else:
        # Triton, and so torch.compile and vLLM, looks for libcuda in the loader's cache, which only the hook updates.
        edits["env"].append(f"TRITON_LIBCUDA_PATH={_LIBRARY_DIR}")
    return edits


def device_edits(nodes: list[DeviceNode], hook: str | None = None) -> Edits:
    edits: Edits = {"deviceNodes": list(map(_node, nodes))}
    if hook and (links := [(f"/dev/{node.name}", f"/dev/{node.link}") for node in nodes if node.link]):
        edits["hooks"] = [_hook(hook, _create_symlinks(links))]
    return edits


def read_only_edits(mounts: list[Mount]) -> Edits:
    return {"mounts": [_mount(mount, "ro") for mount in mounts]} if mounts else {}


def _library_mounts(files: DriverFiles) -> list[Mount]:
    mounts = (
        Mount(library.on_host, join(directory, name))
        for directory in ([_LIBRARY_DIR] if files.hook else _SEARCHED_DIRS)
        for library in files.libraries
        for name in (
            basename(library.on_host),
            *(filter(_needs_mount, library.aliases) if files.hook else library.aliases),
        )
    )
    return list(dict.fromkeys(mounts))


def _needs_mount(alias: str) -> bool:
    """A path elsewhere may lie in one of the pod's volumes, so it is never a link. A mount on a link fails the hook."""
    return isabs(alias) and dirname(normpath(alias)) not in (_LIBRARY_DIR, _LIBRARY_DIR.removeprefix("/usr"))


def _commands(files: DriverFiles) -> list[list[str]]:
    """In the order that they need: the cache is built from the links and from the choice of libcuda."""
    links = (
        (join(_LIBRARY_DIR, basename(library.on_host)), join(_LIBRARY_DIR, alias))
        for library in files.libraries
        for alias in filterfalse(isabs, library.aliases)
    )
    return [
        _create_symlinks(links),
        ["enable-cuda-compat", f"--host-driver-version={files.version}"],
        ["update-ldcache", "--folder", _LIBRARY_DIR],
        # These two keep the libraries from making other GPUs' device nodes, and Vulkan and EGL from listing those GPUs.
        ["disable-device-node-modification"],
        ["update-application-profile"],
    ]


def _create_symlinks(links: Iterable[tuple[str, str]]) -> list[str]:
    pairs = (f"{relpath(target, dirname(link))}::{link}" for target, link in links)
    return ["create-symlinks", *(word for pair in pairs for word in ("--link", pair))]


def _hook(path: str, command: list[str]) -> Any:
    return {"hookName": "createContainer", "path": path, "args": [HOOK, *command], "env": [*HOOK_ENV]}


def _node(node: DeviceNode) -> Any:
    return {
        "path": f"/dev/{node.name}",
        **({"hostPath": node.on_host} if node.on_host else {}),
        "type": "c",
        "major": node.major,
        "minor": node.minor,
        "fileMode": 0o666,
        "permissions": "rw",
    }


def _mount(mount: Mount, option: str) -> Any:
    return {"hostPath": mount.on_host, "containerPath": mount.in_container, "options": [option, *_BIND]}
