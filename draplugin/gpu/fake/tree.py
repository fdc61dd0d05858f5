"""Writes the files of a fake machine. One that is already right is left alone, or the driver would scan again."""

from pathlib import Path

from draplugin.storage.safe_dir import SafeDir


def put_file(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_bytes() != text.encode():
        SafeDir(path.parent).write(path.name, text.encode(), durable=False, mode=mode)


def put_link(path: Path, target: str | None) -> None:
    """With None, there is to be no link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if SafeDir(path.parent).target(path.name) != target:
        path.unlink(missing_ok=True)
        if target:
            path.symlink_to(target)
