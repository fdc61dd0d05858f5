"""A claim's device metadata files, one for each request, which its CDI spec mounts into containers."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draplugin.storage.safe_dir import SafeDir

_SUFFIX = ".metadata"


@dataclass(frozen=True)
class MetadataFiles:
    folder: SafeDir

    def write(self, uid: str, request: str, content: bytes) -> Path:
        name, present = f"{uid}.{request}{_SUFFIX}", None
        with suppress(OSError):
            present = self.folder.read(name)
        if present != content:
            self.folder.write(name, content, durable=False, mode=0o644)
        return self.folder.path / name

    def uids(self) -> set[str]:
        return {name.partition(".")[0] for name in self.folder.names(suffix=_SUFFIX)}

    def remove(self, uid: str) -> None:
        for request in self.folder.names(f"{uid}.", _SUFFIX):
            self.folder.remove(f"{uid}.{request}{_SUFFIX}")
