"""Finds the files of the NVIDIA driver that a container needs, under any driver root."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename

from draplugin.errors import DriverFilesMissing
from draplugin.gpu.host_files.device_nodes import DeviceNode, NodeFinder
from draplugin.gpu.host_files.hook import BASIC_COMMANDS, ShippedHook, choose_hook
from draplugin.gpu.host_files.libraries import (
    BOTTLEROCKET,
    CHECK_ROOT,
    NIXOS_DRIVER,
    NIXOS_PROGRAMS,
    Library,
    LibraryFinder,
)
from draplugin.gpu.host_files.root import Root
from draplugin.gpu.host_files.search import Search, has_content, is_program, may_load
from draplugin.gpu.model import DAEMON_SOCKETS

_BINARY_DIRS = (
    "/usr/bin",
    "/usr/sbin",
    "/bin",
    "/sbin",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/opt/bin",
    "/usr/lib/nvidia/current",  # Debian
    "/usr/libexec/nvidia/tesla/bin",
    f"{BOTTLEROCKET}/usr/bin",
    f"{BOTTLEROCKET}/usr/libexec/nvidia/tesla/bin",
    f"{NIXOS_DRIVER}/bin",
    NIXOS_PROGRAMS,
)
_BINARIES = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
    "nvidia-xconfig",
)
_MPS_PIPES = "/tmp/nvidia-mps"
_NIX_STORE = "/nix/store/"
_NIX_PACKAGE = re.compile(rb"/nix/store/[0-9a-z]{32}-[\w.+-]+")

_NIXOS_CONFIG_DIRS = (f"{NIXOS_DRIVER}/etc", f"{NIXOS_DRIVER}/share")
# GKE has them at the top of the driver root.
_CONFIG_DIRS = (
    "/etc",
    "/usr/local/share",
    "/usr/share",
    "/share",
    f"{BOTTLEROCKET}/usr/share",
    *_NIXOS_CONFIG_DIRS,
    "",
)
_EGL_PLATFORMS = ("09_nvidia_wayland2", "10_nvidia_wayland", "15_nvidia_gbm", "20_nvidia_xcb", "20_nvidia_xlib")
# What makes the loaders of OpenCL, Vulkan, EGL and X choose NVIDIA's libraries, by where a container has it.
_CONFIGS = {
    "/etc": (
        "OpenCL/vendors/nvidia.icd",
        "vulkan/icd.d/nvidia_icd.json",
        f"vulkan/icd.d/nvidia_icd.{platform.machine()}.json",
        "vulkan/icd.d/nvidia_layers.json",
        "vulkan/implicit_layer.d/nvidia_layers.json",
    ),
    "/usr/share": (
        "glvnd/egl_vendor.d/10_nvidia.json",
        *(f"egl/egl_external_platform.d/{name}.json" for name in _EGL_PLATFORMS),
        "X11/xorg.conf.d/10-nvidia.conf",
        "X11/xorg.conf.d/nvidia-drm-outputclass.conf",
    ),
}
_XORG_DIRS = (
    "nvidia/xorg",
    *(f"xorg/modules/{updates}{kind}" for updates in ("", "updates/") for kind in ("drivers", "extensions")),
)


@dataclass(frozen=True)
class Mount:
    on_host: str
    in_container: str


@dataclass(frozen=True)
class DriverFiles:
    nodes: tuple[DeviceNode, ...]
    libraries: tuple[Library, ...]
    binaries_and_firmware: tuple[Mount, ...]
    sockets: tuple[Mount, ...]
    # NVIDIA's nvidia-cdi-hook, on the host.
    hook: str | None
    hook_commands: frozenset[str] = BASIC_COMMANDS
    why_no_hook: str = ""
    # The loaders' vendor files, OptiX's data, and the X server's modules.
    graphics: tuple[Mount, ...] = ()
    version: str = ""

    @property
    def libcuda(self) -> str:
        """On the host."""
        return next(each.on_host for each in self.libraries if basename(each.on_host) == f"libcuda.so.{self.version}")


class FileFinder:
    """One search. `stamps` has each place that it relied on, so that a change there can be noticed cheaply."""

    def __init__(self, host: Root, driver_root: str) -> None:
        self._host = host
        self._driver = host.subtree(driver_root)
        self._search = Search()
        self._libraries = LibraryFinder(self._search, self._driver)
        self._nodes = NodeFinder(self._search, host, self._driver)
        self.stamps = self._search.stamps
        self._search.rely_on(self._driver, "/")

    def nvml_candidates(self) -> list[Path]:
        return list(map(self._driver.local, self._libraries.nvml_candidates()))

    def nvidia_smi(self) -> Path:
        return self._driver.local(self._binary("nvidia-smi") or "")

    def daemon_socket(self, path: str) -> Path | None:
        """As this process sees it."""
        root, found = self._socket(path)
        return root.local(found) if found else None

    def gpu_node(self, minor: int) -> DeviceNode:
        return self._nodes.gpu_node(minor)

    def drm_nodes(self, bus_id: str | None) -> tuple[DeviceNode, ...]:
        return self._nodes.drm_nodes(bus_id)

    def files(self, version: str, hook: str, shipped: ShippedHook | None = None) -> DriverFiles:
        """`hook` is auto, none or a path on the host."""
        nodes, configs = self._nodes.control_nodes(), self._configs()
        libraries = self._libraries.libraries(version, self._paths_in(configs))
        graphics = configs | self._optix_data() | self._xorg_modules(version)
        chosen = choose_hook(self._search, self._host, hook, shipped)
        return DriverFiles(
            nodes=nodes,
            libraries=libraries,
            binaries_and_firmware=(*dict.fromkeys(self._binaries()), *self._firmware(version)),
            sockets=tuple(self._sockets()),
            hook=chosen.path,
            hook_commands=chosen.commands,
            why_no_hook=chosen.why_none,
            graphics=tuple(Mount(self._driver.host(real), place) for place, real in graphics.items()),
            version=version,
        )

    def _binary(self, name: str) -> str | None:
        paths = [f"{directory}/{name}" for directory in _BINARY_DIRS]
        return self._search.first(self._driver, paths, is_program) or self._file(paths)

    def _file(self, paths: list[str]) -> str | None:
        return self._search.first(self._driver, paths, has_content)

    def _binaries(self) -> Iterator[Mount]:
        for name in _BINARIES:
            if found := self._binary(name):
                yield Mount(self._driver.host(found), f"/usr/bin/{name}")
                yield from self._nix_packages(found)
            elif name == "nvidia-smi":
                raise DriverFilesMissing(
                    f"nvidia-smi is not under the driver root {self._driver.on_host}: {CHECK_ROOT}"
                )

    def _nix_packages(self, program: str) -> Iterator[Mount]:
        """A program from Nix's store names its loader and libraries by their paths there, so it needs those too."""
        if program.startswith(_NIX_STORE):
            for package in map(os.fsdecode, _NIX_PACKAGE.findall(self._driver.local(program).read_bytes())):
                if self._driver.find(package):
                    yield Mount(self._driver.host(package), package)

    def _firmware(self, version: str) -> Iterator[Mount]:
        kernel = platform.release()
        places = [f"/lib/firmware{rest}" for rest in (f"/updates/{kernel}", "/updates", f"/{kernel}", "")]
        with suppress(OSError):
            places[:0] = self._host.local("sys/module/firmware_class/parameters/path").read_text().split()
        directories = [f"{place}/nvidia/{version}" for place in [*places, "/firmware"]]
        for name in sorted({name for directory in directories for name in self._driver.names_in(directory)}):
            if re.fullmatch(r"gsp.*\.bin", name) and (found := self._file([f"{each}/{name}" for each in directories])):
                yield Mount(self._driver.host(found), f"/lib/firmware/nvidia/{version}/{name}")

    def _configs(self) -> dict[str, str]:
        """This and the next two give real paths under the driver root, by where a container has them."""
        return {
            f"{home}/{name}": found
            for home, names in _CONFIGS.items()
            for name in names
            if (found := self._file([f"{directory}/{name}" for directory in _CONFIG_DIRS]))
        }

    def _optix_data(self) -> dict[str, str]:
        places = [*(f"{directory}/nvidia" for directory in _CONFIG_DIRS), *self._libraries.directories]
        found = self._file([f"{place}/nvoptix.bin" for place in places])
        return {"/usr/share/nvidia/nvoptix.bin": found} if found else {}

    def _xorg_modules(self, version: str) -> dict[str, str]:
        """They keep their paths, since the X server's configuration names those."""
        modules = {}
        for place in (f"{directory}/{rest}" for directory in self._libraries.directories for rest in _XORG_DIRS):
            for name in ("nvidia_drv.so", f"libglxserver_nvidia.so.{version}", "libglxserver_nvidia.so"):
                if found := self._search.first(self._driver, [f"{place}/{name}"], may_load):
                    modules[f"{place}/{name}"] = found
        return modules

    def _paths_in(self, configs: dict[str, str]) -> list[str]:
        """The libraries that vendor files name by an absolute path, as Fedora's and GKE's do."""
        texts = (os.fsdecode(self._driver.local(real).read_bytes()) for real in configs.values())
        paths = (path for text in texts for path in re.findall(r'(?:^|")(/[^"\s]+)', text))
        # One in Nix's store comes with its package, which is mounted read-only.
        return [path for path in paths if ".so" in basename(path) and not path.startswith(_NIX_STORE)]

    def _socket(self, path: str) -> tuple[Root, str | None]:
        """A daemon may run on the host even if the driver's files are kept elsewhere."""
        for root in (self._driver, self._host):
            places = [root.resolve(prefix + path) for prefix in ("", "/var")]
            for place in places:
                self._search.rely_on(root, place)  # These come and go with their daemons.
            if found := self._search.first(root, places, lambda file: not file.is_dir()):
                return root, found
        return self._host, None

    def _sockets(self) -> Iterator[Mount]:
        for path in DAEMON_SOCKETS:
            root, found = self._socket(path)
            if found:
                yield Mount(root.host(found), path)
        # Anyone can write to /tmp, and could otherwise have any directory of the host mounted.
        pipes = self._driver.local(_MPS_PIPES)
        self._search.rely_on(self._driver, _MPS_PIPES)
        with suppress(OSError):
            if pipes.lstat().st_uid == 0 and not pipes.is_symlink() and pipes.is_dir():
                yield Mount(self._driver.host(_MPS_PIPES), _MPS_PIPES)
