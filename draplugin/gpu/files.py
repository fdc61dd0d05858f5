"""Finds the files of the NVIDIA driver that a container needs, under any driver root."""

import os
import platform
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename, dirname

from draplugin.errors import Problem
from draplugin.gpu.root import Root

NVML = "libnvidia-ml.so.1"
TRIPLET = f"{platform.machine()}-linux-gnu"

_BOTTLEROCKET = f"/{platform.machine()}-bottlerocket-linux-gnu/sys-root"
_LIBRARY_DIRS = (
    f"/usr/lib/{TRIPLET}",
    f"/usr/lib/{TRIPLET}/nvidia/current",  # Debian
    "/usr/lib64",
    f"/lib/{TRIPLET}",
    "/lib64",  # GKE
    "/usr/lib",
    "/lib",
    "/usr/local/glibc/usr/lib",  # Talos, with the root at / or at /usr/local
    "/usr/local/lib",
    "/glibc/usr/lib",
    "/usr/lib/nvidia/tesla",
    f"{_BOTTLEROCKET}/usr/lib/nvidia/tesla",
    "/",
)
_BINARY_DIRS = (
    "/usr/bin",
    "/usr/sbin",
    "/bin",
    "/sbin",
    "/usr/local/bin",
    "/opt/bin",
    "/usr/libexec/nvidia/tesla/bin",
    f"{_BOTTLEROCKET}/usr/bin",
    f"{_BOTTLEROCKET}/usr/libexec/nvidia/tesla/bin",
)
_BINARIES = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
)
_HOOK_DIRS = ("/usr/bin", "/usr/local/bin", "/usr/local/nvidia/toolkit", "/home/kubernetes/bin/nvidia/bin")
_SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")
# Names that programs open, whether or not the installer made a link for them.
_ESSENTIAL_LIBRARIES = {"libcuda.so": ("libcuda.so.1", "libcuda.so"), "libnvidia-ml.so": (NVML,)}
_ESSENTIAL_NODES = ("nvidiactl", "nvidia-uvm")
_OPTIONAL_NODES = ("nvidia-uvm-tools", "nvidia-modeset")
_CHECK_ROOT = "install the NVIDIA driver, or set --driver-root (chart value nvidiaDriverRoot) to where it is"


@dataclass(frozen=True)
class Mount:
    on_host: str
    in_container: str


@dataclass(frozen=True)
class Library:
    on_host: str
    # Other names that it goes by: its soname, for one.
    aliases: tuple[str, ...]


@dataclass(frozen=True)
class DeviceNode:
    name: str
    on_host: str | None
    major: int
    minor: int


@dataclass(frozen=True)
class DriverFiles:
    nodes: tuple[DeviceNode, ...]
    libraries: tuple[Library, ...]
    binaries_and_firmware: tuple[Mount, ...]
    sockets: tuple[Mount, ...]
    # NVIDIA's nvidia-cdi-hook, on the host.
    hook: str | None


class FileFinder:
    """One search. It notes each place that it relies on, so that a change there can be noticed cheaply."""

    def __init__(self, host: Root, driver_root: str) -> None:
        self._host = host
        self._driver = host.subtree(driver_root)
        self._devices = self._driver if os.path.exists(self._driver.local("dev/nvidiactl")) else host
        self.stamps: dict[Path, tuple[int, ...]] = {}
        self._rely_on(self._driver, "/")

    def nvml(self) -> Path:
        return self._driver.local(self._nvml())

    def nvidia_smi(self) -> Path:
        return self._driver.local(self._binary("nvidia-smi") or "")

    def gpu_node(self, minor: int) -> DeviceNode:
        return self._essential_node(f"nvidia{minor}")

    def files(self, version: str, hook: str) -> DriverFiles:
        """`hook` is auto, none or a path on the host."""
        nodes = [
            *map(self._essential_node, _ESSENTIAL_NODES),
            *filter(None, map(self._node, _OPTIONAL_NODES)),
        ]
        return DriverFiles(
            tuple(nodes),
            self._libraries(version),
            (*self._binaries(), *self._firmware(version)),
            tuple(self._sockets()),
            self._hook(hook),
        )

    def _rely_on(self, root: Root, path: str) -> None:
        self.stamps.setdefault(root.local(path), stamp(root.local(path)))

    def _first(self, root: Root, paths: Iterable[str]) -> str | None:
        found = next(filter(None, map(root.find, paths)), None)
        if found:
            self._rely_on(root, found)
        return found

    def _nvml(self) -> str:
        for directory in self._library_dirs():
            if (found := self._driver.find(f"{directory}/{NVML}")) and not _is_32_bit(self._driver.local(found)):
                self._rely_on(self._driver, self._driver.resolve(directory))
                return found
        raise Problem(f"{NVML} is not under the driver root {self._driver.on_host}: {_CHECK_ROOT}")

    def _library_dirs(self) -> Iterator[str]:
        yield from _LIBRARY_DIRS
        with suppress(OSError):
            cache = self._driver.local(self._driver.resolve("/etc/ld.so.cache")).read_bytes()
            yield from map(os.fsdecode, re.findall(rb"(/[^\0]*)/libnvidia-ml\.so\.1\0", cache))

    def _libraries(self, version: str) -> tuple[Library, ...]:
        directory = dirname(self._nvml())
        self._rely_on(self._driver, directory)
        # Debian keeps some of the driver's libraries two levels above the others.
        directories = [directory, directory.removesuffix("/nvidia/current"), f"{directory}/vdpau"]
        names: dict[str, set[str]] = {}
        for place in dict.fromkeys(directories):
            for name in self._driver.names_in(place):
                real = self._driver.find(f"{place}/{name}") if ".so" in name else None
                if real and (real.endswith(f".so.{version}") or "/libnvidia-nvvm70.so." in real):
                    names.setdefault(real, set()).add(name)
                    self._rely_on(self._driver, real)
        for stem, aliases in _ESSENTIAL_LIBRARIES.items():
            real = next((path for path in names if basename(path) == f"{stem}.{version}"), None)
            if real is None:
                raise Problem(f"{self._driver.host(directory)}/{stem}.{version} is missing: {_CHECK_ROOT}")
            names[real].update(aliases)
        return tuple(
            Library(self._driver.host(real), tuple(sorted(aliases - {basename(real)})))
            for real, aliases in sorted(names.items())
        )

    def _binary(self, name: str) -> str | None:
        return self._first(self._driver, (f"{directory}/{name}" for directory in _BINARY_DIRS))

    def _binaries(self) -> Iterator[Mount]:
        for name in _BINARIES:
            if found := self._binary(name):
                yield Mount(self._driver.host(found), f"/usr/bin/{name}")
            elif name == "nvidia-smi":
                raise Problem(f"nvidia-smi is not under the driver root {self._driver.on_host}: {_CHECK_ROOT}")

    def _firmware(self, version: str) -> Iterator[Mount]:
        kernel = platform.release()
        places = [f"/lib/firmware{rest}" for rest in (f"/updates/{kernel}", "/updates", f"/{kernel}", "")]
        with suppress(OSError):
            places[:0] = self._host.local("sys/module/firmware_class/parameters/path").read_text().split()
        directory = self._first(self._driver, (f"{place}/nvidia/{version}" for place in [*places, "/firmware"]))
        for name in self._driver.names_in(directory) if directory else []:
            if re.fullmatch(r"gsp.*\.bin", name) and (found := self._driver.find(f"{directory}/{name}")):
                yield Mount(self._driver.host(found), f"/lib/firmware/nvidia/{version}/{name}")

    def _sockets(self) -> Iterator[Mount]:
        for name in _SOCKETS:
            places = [self._driver.resolve(f"{run}/{name}") for run in ("/run", "/var/run")]
            for place in places:
                self._rely_on(self._driver, place)  # These come and go with their daemons.
            if found := self._first(self._driver, places):
                yield Mount(self._driver.host(found), f"/run/{name}")

    def _hook(self, choice: str) -> str | None:
        if choice == "none":
            return None
        if choice != "auto":
            if not self._first(self._host, [choice]):
                raise Problem(f"{choice} is missing: correct --cdi-hook (chart value cdiHook), or set it to auto")
            return self._host.host(choice)
        # The hook runs the host's ldconfig, and fails the container if there is none.
        found = self._first(self._host, (f"{directory}/nvidia-cdi-hook" for directory in _HOOK_DIRS))
        return self._host.host(found) if found and self._host.find("/sbin/ldconfig") else None

    def _node(self, name: str) -> DeviceNode | None:
        path = f"/dev/{name}"
        self._rely_on(self._devices, path)
        with suppress(OSError):
            status = self._devices.local(path).stat()
            if stat.S_ISCHR(status.st_mode):
                return DeviceNode(name, self._devices.host(path), os.major(status.st_rdev), os.minor(status.st_rdev))
        return None

    def _essential_node(self, name: str) -> DeviceNode:
        if node := self._node(name):
            return node
        fix = "nvidia-modprobe -u -c 0" if name == "nvidia-uvm" else "nvidia-smi"
        raise Problem(f"{self._devices.host('/dev/' + name)} is missing: run '{fix}' on the node to create it")


def stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file is replaced, appears or goes."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    # A device's times change with use.
    changed = 0 if stat.S_ISCHR(status.st_mode) else status.st_mtime_ns
    return status.st_dev, status.st_ino, status.st_rdev, changed


def _is_32_bit(library: Path) -> bool:
    with open(library, "rb") as file:
        return file.read(5) == b"\x7fELF\x01"
