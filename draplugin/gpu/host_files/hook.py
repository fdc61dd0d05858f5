"""Chooses the `nvidia-cdi-hook` that specs name. The container runtime runs it on the host, so it must be there."""

import hashlib
import logging
import re
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draplugin.claims.cdi import HOOK, remove_hooks
from draplugin.errors import Problem
from draplugin.gpu.host_files.root import Root
from draplugin.gpu.host_files.search import Search, is_program
from draplugin.storage.flock import dir_lock
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

# Every version of the hook has these.
BASIC_COMMANDS = frozenset({"create-symlinks", "update-ldcache"})
# Where the Dockerfile puts it.
IN_IMAGE = Path(sys.prefix, "libexec", HOOK)
_HOST_DIRS = ("/usr/bin", "/usr/local/bin", "/usr/local/nvidia/toolkit", "/home/kubernetes/bin/nvidia/bin")
_HELP_SECONDS = 20


@dataclass(frozen=True)
class HookChoice:
    # On the host. None if there is no hook to use.
    path: str | None = None
    commands: frozenset[str] = BASIC_COMMANDS
    why_none: str = ""


@dataclass(frozen=True)
class ShippedHook:
    """The image's hook. Each build is copied under a name of its own, so no upgrade changes what a spec names."""

    source: Path
    directory: Path

    def install(self) -> Path:
        content, folder = self.source.read_bytes(), SafeDir(self.directory)
        copy = self.directory / self._name(content)
        self.directory.mkdir(0o755, parents=True, exist_ok=True)
        with dir_lock(folder):
            if not (is_program(copy) and copy.read_bytes() == content):
                folder.write(copy.name, content, durable=True, mode=0o755)
        return copy

    def remove_unused(self, in_use: Collection[str]) -> None:
        """Removes other builds' copies, except those at these paths."""
        with suppress(OSError), dir_lock(SafeDir(self.directory)):
            ours = [str(self.directory / self._name(self.source.read_bytes()))] if self.source.exists() else []
            remove_hooks(self.directory, but=[*ours, *in_use])

    def _name(self, content: bytes) -> str:
        return f"{HOOK}-{hashlib.sha256(content).hexdigest()[:12]}"


def choose_hook(search: Search, host: Root, choice: str, shipped: ShippedHook | None) -> HookChoice:
    """`choice` is auto, none or a path on the host."""
    if choice == "none":
        return HookChoice(why_none="cdiHook is none")
    if choice != "auto":
        if not (found := search.first(host, [choice], is_program)):
            fault = "is not a program" if host.find(choice) else "is missing"
            raise Problem(f"{choice} {fault}: correct --cdi-hook (chart value cdiHook), or set it to auto")
        return HookChoice(host.host(choice), _commands_on_host(host.local(found)) or BASIC_COMMANDS)
    if not host.find("/sbin/ldconfig"):
        return HookChoice(why_none="the node has no /sbin/ldconfig, without which the hook fails every container")
    of_image = "the image has none"
    if shipped and shipped.source.exists():
        try:
            copy = shipped.install()
            search.rely_on(Root(Path("/")), str(copy))
            return HookChoice(str(copy), _commands(copy))
        except (OSError, subprocess.SubprocessError) as error:
            of_image = f"the image's cannot be run from {shipped.directory} ({error})"
            log.warning("looking for the node's own %s, since %s", HOOK, of_image)
    paths = [f"{directory}/{HOOK}" for directory in _HOST_DIRS]
    # One that does not answer here may still work on the host, with libraries that this image lacks.
    if found := search.first(host, paths, _commands_on_host) or search.first(host, paths, is_program):
        return HookChoice(host.host(found), _commands_on_host(host.local(found)) or BASIC_COMMANDS)
    return HookChoice(why_none=f"the node has none, and {of_image}")


def _commands_on_host(program: Path) -> frozenset[str] | None:
    # GPU Operator has installed a script in the hook's place, which finds the real one only on the host.
    real = program.with_name(f"{program.name}.real")
    with suppress(OSError, subprocess.SubprocessError):
        return _commands(real if real.exists() else program)
    return None


def _commands(program: Path) -> frozenset[str]:
    """An older hook fails the container if it is given a command that it does not know."""
    usage = subprocess.run(
        [program, "--help"], env={}, capture_output=True, text=True, errors="replace", check=True, timeout=_HELP_SECONDS
    )
    return BASIC_COMMANDS.union(re.findall(r"^\s+([a-z][a-z-]+)", usage.stdout, re.MULTILINE))
