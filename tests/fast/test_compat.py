"""Every module, class and function of version 0.1.0 still imports, and takes the arguments that it took."""

import ast
import importlib
import inspect
import io
import subprocess
import sys
import tarfile
import warnings
from pathlib import Path

import pytest

from draplugin.compat import MOVED, renamed_keywords
from tests.harness.images import RELEASED_COMMIT

REPO = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def released_modules():
    archive = subprocess.check_output(["git", "-C", REPO, "archive", RELEASED_COMMIT, "draplugin"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        return {
            name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): ast.parse(
                files.extractfile(name).read()
            )
            for name in files.getnames()
            if name.endswith(".py") and not name.endswith("__main__.py")
        }


RELEASED = released_modules()


def definitions(parent):
    kinds = (ast.FunctionDef, ast.ClassDef)
    return [each for each in parent.body if isinstance(each, kinds) and not each.name.startswith("_")]


def constants(module):
    assignments = (each for each in module.body if isinstance(each, ast.Assign | ast.AnnAssign))
    targets = (each.targets[0] if isinstance(each, ast.Assign) else each.target for each in assignments)
    return [each.id for each in targets if isinstance(each, ast.Name) and each.id[0].isupper()]


def parameters(definition, skip=0):
    """The names of those that could be passed by position, and of those that had to be passed by keyword."""
    if isinstance(definition, ast.FunctionDef):
        return [each.arg for each in definition.args.args[skip:]], [each.arg for each in definition.args.kwonlyargs]
    for member in definition.body:
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            return parameters(member, skip=1)
    if any("dataclass" in ast.unparse(each) for each in definition.decorator_list):
        fields = (each for each in definition.body if isinstance(each, ast.AnnAssign))
        return [each.target.id for each in fields if "init=False" not in ast.unparse(each)], []
    return None


def assert_takes(target, positional, keyword_only):
    signature = inspect.signature(target)
    function = target.__init__ if inspect.isclass(target) else target
    for by_position in (positional, []):
        keywords = dict.fromkeys(positional[len(by_position) :] + keyword_only)
        if getattr(function, "__code__", None) and function.__code__.co_filename.endswith("deprecation.py"):
            keywords = renamed_keywords(keywords, signature.parameters)
        signature.bind(*by_position, **keywords)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_module_keeps_its_names_and_their_parameters(name):
    module = importlib.import_module(name)
    assert [each for each in constants(RELEASED[name]) if not hasattr(module, each)] == []
    for definition in definitions(RELEASED[name]):
        target = getattr(module, definition.name)
        if taken := parameters(definition):
            assert_takes(target, *taken)
        if isinstance(definition, ast.ClassDef) and not getattr(target, "_is_protocol", False):
            for method in definitions(definition):
                found = getattr(target, method.name)
                if inspect.isfunction(found) and not method.decorator_list:
                    assert_takes(found, *parameters(method))


@pytest.mark.parametrize("module", MOVED)
def test_each_old_name_warns_at_the_line_that_uses_it(module):
    imported = importlib.import_module(f"draplugin.{module}")
    names = {each.partition("=")[0] for names in MOVED[module].values() for each in names.split()}
    # A module that still exists may itself import a name that has moved out of it.
    for name in names - vars(imported).keys():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            getattr(imported, name)
        assert [(each.category, each.filename) for each in caught] == [(DeprecationWarning, __file__)], name


def test_an_old_program_still_runs(node):
    script = """
from pathlib import Path
from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import Claim, Grant
from draplugin.claims.records import Record, decode, encode
from draplugin.paths import NodePaths

record = Record(claim=Claim("uid"), grants=(Grant("gpu", "gpu-0"),), boot_id="boot", hold=1)
assert decode(encode(record)).grants[0].device == "gpu-0"
paths = NodePaths(Path.cwd(), Path.cwd() / "cdi", "gpu.nvidia.com")
paths.create()
checkpoint = Checkpoint(paths)
checkpoint.hold("uid")
checkpoint.release("uid")
assert not checkpoint.holds.uids()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=node.paths.kubelet_dir, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "DeprecationWarning: the attribute release is deprecated" in result.stderr


def test_the_table_is_not_loaded_by_todays_names():
    script = """
import importlib, pkgutil, sys, draplugin
for module in pkgutil.walk_packages(draplugin.__path__, "draplugin."):
    if module.name not in ("draplugin.compat", "draplugin.__main__"):
        importlib.import_module(module.name)
sys.exit("draplugin.compat" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-W", "error::DeprecationWarning", "-c", script]).returncode == 0


def test_a_name_that_never_existed_is_missing_as_usual():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("draplugin.kubelet.nothing")
    assert not hasattr(importlib.import_module("draplugin.kubelet.door"), "Nothing")


def test_no_other_file_names_a_module_that_is_gone():
    gone = (name for name in MOVED if not any((REPO / "draplugin").glob(name.replace(".", "/") + "*")))
    pattern = "|".join(rf"draplugin\.{name}\b|\b{name.replace('.', '/')}\.py" for name in gone)
    found = subprocess.run(["git", "-C", REPO, "grep", "-lE", pattern], capture_output=True, text=True)
    assert set(found.stdout.split()) <= {"draplugin/compat.py", "tests/fast/test_compat.py"}, found.stdout
    assert found.returncode in (0, 1), found.stderr
