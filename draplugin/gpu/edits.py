"""Turns the driver's files into CDI container edits.

Links and the loader cache have to be made inside an untrusted image, as root. We leave that to NVIDIA's
hook. Where the node has none, mounts alone do the job: each library appears under each of its names, in
directories that the loader searches without a cache.
"""

from posixpath import basename
from typing import Any

from draplugin.claims.cdi import HOOK_ENV, Edits
from draplugin.gpu.files import TRIPLET, DeviceNode, DriverFiles, Library, Mount

_LIBRARY_DIR = f"/usr/lib/{TRIPLET}"
# Debian's and Ubuntu's loaders search the first; Red Hat's and SUSE's, the second.
_SEARCHED_DIRS = (_LIBRARY_DIR, "/usr/lib64")
_BIND = ["nosuid", "nodev", "rbind", "rprivate"]


def common_edits(files: DriverFiles) -> Edits:
    if files.hook:
        libraries = [Mount(lib.on_host, f"{_LIBRARY_DIR}/{basename(lib.on_host)}") for lib in files.libraries]
    else:
        libraries = [
            Mount(library.on_host, f"{directory}/{name}")
            for directory in _SEARCHED_DIRS
            for library in files.libraries
            for name in (basename(library.on_host), *library.aliases)
        ]
    edits: Edits = {
        # CUDA images say "all", which a node whose default runtime is NVIDIA's would honour.
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": [_node(node) for node in files.nodes],
        "mounts": [_mount(mount, "ro") for mount in (*libraries, *files.binaries_and_firmware)]
        + [_mount(socket, "noexec") for socket in files.sockets],
    }
    if files.hook:
        edits["hooks"] = _hooks(files.hook, files.libraries)
    return edits


def device_edits(nodes: list[DeviceNode]) -> Edits:
    return {"deviceNodes": list(map(_node, nodes))}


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


def _hooks(hook: str, libraries: tuple[Library, ...]) -> list[Any]:
    links = [
        argument
        for library in libraries
        for alias in library.aliases
        for argument in ("--link", f"{basename(library.on_host)}::{_LIBRARY_DIR}/{alias}")
    ]
    return [
        {"hookName": "createContainer", "path": hook, "args": ["nvidia-cdi-hook", *arguments], "env": [*HOOK_ENV]}
        for arguments in (["create-symlinks", *links], ["update-ldcache", "--folder", _LIBRARY_DIR])
    ]
