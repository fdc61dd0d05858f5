"""Gives a cluster cgroups of its own, below the caller's, so that its pods mix with nobody else's."""

import os
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


def is_unified():
    return (ROOT / "cgroup.controllers").exists()


def hierarchies():
    """The controllers of each hierarchy ("" for version 2), with this process's place in it."""
    return [tuple(line.split(":", 2)[1:]) for line in Path("/proc/self/cgroup").read_text().splitlines()]


def create(name):
    if is_unified():
        # A cgroup with processes in it cannot pass controllers on, so the caller's will not do as a parent.
        parents = [ROOT]
    else:
        parents = [ROOT / (kind.removeprefix("name=") or "unified") / at.lstrip("/") for kind, at in hierarchies()]
    groups = [parent / name for parent in parents if parent.is_dir()]
    for group in groups:
        group.mkdir(exist_ok=True)
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if not is_unified() and (group / setting).exists():
                (group / setting).write_text((group.parent / setting).read_text())
    return groups


def remove(groups):
    for group in groups:
        for directory, _, _ in os.walk(group, topdown=False):
            with suppress(OSError):
                os.rmdir(directory)
