"""The one table of Python names that a release had, and that have moved since."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

# From the old name to the module that has it now.
MOVED = {
    "draplugin.gpu.files.NVML": "draplugin.gpu.libraries",
    "draplugin.gpu.files.TRIPLET": "draplugin.gpu.libraries",
    "draplugin.gpu.files.stamp": "draplugin.gpu.search",
}


def moved_from(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module that had them."""

    def find(name: str) -> Any:
        if (home := MOVED.get(f"{module}.{name}")) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        warnings.warn(f"{module}.{name} has moved to {home}", DeprecationWarning, stacklevel=2)
        return getattr(importlib.import_module(home), name)

    return find
