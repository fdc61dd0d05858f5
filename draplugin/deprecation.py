"""Keeps the Python names of version 0.1.0 working. They are in compat.py, which is loaded only if one is used."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, TypeVar, cast

_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])


def install_import_hook() -> None:
    sys.meta_path.insert(0, _Finder())


def accepts_old_names(target: _Decorated) -> _Decorated:
    """For a function or class that kept its name and module, while its parameters or attributes were renamed."""
    if isinstance(target, type):
        constructor = accepts_old_names(vars(target)["__init__"])
        for name, method in {"__init__": constructor, "__getattr__": _old_attribute}.items():
            setattr(target, name, method)
        return target
    parameters = _parameters(target)

    @functools.wraps(target)
    def call(*arguments: object, **keywords: object) -> object:
        if not keywords.keys() <= parameters:
            keywords = _compat().renamed_keywords(keywords, parameters)
        return target(*arguments, **keywords)

    return cast(_Decorated, call)


def _parameters(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)


def _compat() -> Any:
    return importlib.import_module("draplugin.compat")


def _old_attribute(instance: object, name: str) -> object:
    if not name.startswith("_"):
        _compat()  # Loading it adds the old attributes to their classes.
    return object.__getattribute__(instance, name)


def _old_global(module: ModuleType, name: str) -> object:
    # `from package import submodule` asks the package first, and so do tools that look for private attributes.
    is_submodule = "__path__" in vars(module) and PathFinder.find_spec(f"{module.__name__}.{name}", module.__path__)
    if name.startswith("_") or is_submodule or module.__name__ == "draplugin.compat":
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    return _compat().find(module.__name__, name)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_old_global, module)


class _Finder:
    """Finds our modules as usual, and lets compat.py supply any module or name that is missing."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("draplugin."):
            return None
        if (spec := PathFinder.find_spec(name, path, target)) is None:
            return cast(ModuleSpec | None, _compat().old_module(name))
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
