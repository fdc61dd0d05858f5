"""A directory tree that was made to be `/` for someone else: the host's, or a driver container's."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_MAX_LINKS = 40


@dataclass(frozen=True)
class Root:
    # Where this process sees the tree, and where the container runtime does.
    here: Path
    on_host: PurePosixPath = PurePosixPath("/")

    def local(self, path: str) -> Path:
        return self.here / path.lstrip("/")

    def host(self, path: str) -> str:
        return str(self.on_host / path.lstrip("/"))

    def resolve(self, path: str) -> str:
        """Follow links as a process confined to the tree would. The result need not exist."""
        done: list[str] = []
        to_do = path.split("/")
        links = 0
        while to_do:
            part = to_do.pop(0)
            if part == "..":
                del done[-1:]
            elif part not in ("", "."):
                local = self.here.joinpath(*done, part)
                if links < _MAX_LINKS and os.path.islink(local):
                    target = os.readlink(local)
                    links += 1
                    to_do[:0] = target.split("/")
                    done = [] if target.startswith("/") else done
                else:
                    done.append(part)
        return "/" + "/".join(done)

    def find(self, path: str) -> str | None:
        """The real path of what is there, if anything is."""
        real = self.resolve(path)
        return real if os.path.exists(self.local(real)) else None

    def names_in(self, directory: str) -> list[str]:
        try:
            return sorted(os.listdir(self.local(self.resolve(directory))))
        except OSError:
            return []

    def subtree(self, path: str) -> "Root":
        real = self.resolve(path)
        return Root(self.local(real), PurePosixPath(self.host(real)))


def text_of(file: Path, default: str = "") -> str:
    """For a file of /proc or /sys, which may be missing or hidden."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return default


def majors(host: Root) -> dict[str, int]:
    """Of the character devices that the kernel has, by name."""
    listed = text_of(host.local("/proc/devices")).partition("Block devices")[0]
    found = {name: int(major) for major, name in re.findall(r"^ *(\d+) (\S+)$", listed, re.MULTILINE)}
    # Drivers before 550 register under another name.
    return found | ({"nvidia": found["nvidia-frontend"]} if "nvidia-frontend" in found else {})
