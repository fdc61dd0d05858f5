"""Finds the NVIDIA driver's libraries under a driver root, and the names that programs open them by."""

import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from posixpath import basename, dirname

from draplugin.errors import DriverFilesMissing
from draplugin.gpu.host_files.root import Root
from draplugin.gpu.host_files.search import Search, has_content, is_elf, may_load

NVML = "libnvidia-ml.so.1"
TRIPLET = f"{platform.machine()}-linux-gnu"
BOTTLEROCKET = f"/{platform.machine()}-bottlerocket-linux-gnu/sys-root"
NIXOS_DRIVER, NIXOS_PROGRAMS = "/run/opengl-driver", "/run/current-system/sw/bin"
CHECK_ROOT = "install the NVIDIA driver, or set --driver-root (chart value nvidiaDriverRoot) to where it is"

_DIRECTORIES = (
    f"/usr/lib/{TRIPLET}",
    f"/usr/lib/{TRIPLET}/nvidia/current",  # Debian
    "/usr/lib64",
    f"/lib/{TRIPLET}",
    f"/lib/{TRIPLET}/nvidia/current",
    "/lib64",  # GKE
    "/usr/lib",
    "/lib",
    "/usr/local/glibc/usr/lib",  # Talos, with the root at / or at /usr/local
    "/usr/local/lib",
    "/glibc/usr/lib",
    "/usr/lib/nvidia/tesla",
    f"{BOTTLEROCKET}/usr/lib/nvidia/tesla",
    f"{NIXOS_DRIVER}/lib",
    "/",
)
# These come with the driver, but have version numbers of their own.
_OWN_VERSION = re.compile(r"libnvidia-(nvvm70|egl-[a-z0-9]+)\.so\.[\d.]+")
_ESSENTIAL = ("libcuda.so", "libnvidia-ml.so")
# Names that programs open, whether or not the installer made a link for them.
_ALIASES = {
    "libcuda.so": ("libcuda.so.1", "libcuda.so"),
    "libnvidia-ml.so": (NVML,),
    "libGLX_nvidia.so": ("libGLX_indirect.so.0",),
    "libnvidia-allocator.so": ("gbm/nvidia-drm_gbm.so",),
    "libnvidia-opticalflow.so": ("libnvidia-opticalflow.so",),
    "libnvidia-vulkan-producer.so": ("libnvidia-vulkan-producer.so",),
    "libvdpau_nvidia.so": ("libvdpau_nvidia.so", "vdpau/libvdpau_nvidia.so.1"),
}


@dataclass(frozen=True)
class Library:
    on_host: str
    # Other names that it goes by: its soname, for one. Each is absolute, or relative to the library's directory.
    aliases: tuple[str, ...]


class LibraryFinder:
    def __init__(self, search: Search, driver: Root) -> None:
        self._search = search
        self._driver = driver

    @cached_property
    def directories(self) -> list[str]:
        """The usual ones and those in the loader's cache, by their real paths."""
        cached: list[str] = []
        cache = self._driver.local(self._driver.resolve("/etc/ld.so.cache"))
        with suppress(OSError):
            paths = re.findall(rb"\0(/[^\0]*)/lib[^/\0]*", cache.read_bytes()) if has_content(cache) else []
            cached = list(map(os.fsdecode, dict.fromkeys(paths)))
        places = (place for each in (*_DIRECTORIES, *cached) for place in (each, f"{each}/vdpau"))
        return list(dict.fromkeys(filter(None, map(self._driver.find, places))))

    def nvml_candidates(self) -> list[str]:
        """Likeliest first. Only starting one shows whether it belongs to the kernel module that is loaded."""
        found = []
        for directory in self.directories:
            if real := self._search.first(self._driver, [f"{directory}/{NVML}"], may_load):
                self._search.rely_on(self._driver, directory)
                found.append(real)
        if not found:
            raise DriverFilesMissing(f"{NVML} is not under the driver root {self._driver.on_host}: {CHECK_ROOT}")
        return self._elf_first(found)

    def libraries(self, version: str, opened_by_path: Iterable[str] = ()) -> tuple[Library, ...]:
        """`opened_by_path` are absolute paths under which a container will look for some of them."""
        names = self._names(version)
        # Of several copies, the first is taken.
        chosen = {basename(real): real for real in reversed(self._elf_first(names))}
        for stem in (stem for stem in _ESSENTIAL if f"{stem}.{version}" not in chosen):
            beside_nvml = self._driver.host(dirname(self.nvml_candidates()[0]))
            raise DriverFilesMissing(f"{beside_nvml}/{stem}.{version} is missing: {CHECK_ROOT}")
        libraries = []
        for name, real in sorted(chosen.items()):
            self._search.rely_on(self._driver, real)
            self._search.rely_on(self._driver, dirname(real))
            aliases = {alias for copy in names if basename(copy) == name for alias in names[copy]}
            aliases.update(_ALIASES.get(_stem(name), ()))
            aliases.update([path for path in opened_by_path if basename(path) in aliases])
            libraries.append(Library(self._driver.host(real), tuple(sorted(aliases - {name}))))
        return tuple(libraries)

    def _names(self, version: str) -> dict[str, set[str]]:
        """By real path, the names that lead to each of this version's libraries."""
        names: dict[str, set[str]] = {}
        for directory in self.directories:
            listed = self._driver.names_in(directory)
            for name in (name for name in listed if re.search(rf"nv|cuda|\.so\.{re.escape(version)}$", name)):
                real = self._driver.resolve(f"{directory}/{name}")
                is_ours = real.endswith(f".so.{version}") or _OWN_VERSION.fullmatch(basename(real))
                if is_ours and _stem(name) == _stem(basename(real)) and may_load(self._driver.local(real)):
                    names.setdefault(real, set()).add(name)
        return names

    def _elf_first(self, paths: Iterable[str]) -> list[str]:
        return sorted(dict.fromkeys(paths), key=lambda path: not is_elf(self._driver.local(path)))


def _stem(name: str) -> str:
    """libcuda.so, of libcuda.so.1."""
    return "".join(name.partition(".so")[:2])
