"""Names that a release had keep importing."""

import importlib

import pytest

from draplugin.compat import MOVED


@pytest.mark.parametrize("old", MOVED)
def test_a_moved_name_imports_with_a_warning(old):
    module, _, name = old.rpartition(".")
    with pytest.warns(DeprecationWarning, match="has moved to"):
        assert getattr(importlib.import_module(module), name) is getattr(importlib.import_module(MOVED[old]), name)
