"""What goes into a bundle."""

import json
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Scope:
    """What the operator has asked for."""

    # Of the releases; None for any.
    namespace: str | None = None
    # With neither, every node that has GPUs or one of our pods.
    nodes: tuple[str, ...] = ()
    selector: str | None = None
    # Of each log and journal.
    lines: int = 2000
    # For each node.
    seconds: float = 60

    @property
    def is_narrowed(self) -> bool:
        return bool(self.nodes or self.selector)


@dataclass(frozen=True)
class File:
    # Its directories and its name, which may come from the cluster.
    path: tuple[str, ...]
    text: str

    @classmethod
    def of_json(cls, path: tuple[str, ...], body: object) -> Self:
        return cls(path, json.dumps(body, indent=2) + "\n")


@dataclass(frozen=True)
class Gap:
    """Something that could not be collected."""

    what: str
    why: str

    def __str__(self) -> str:
        return f"{self.what}: {self.why}"


Part = File | Gap
