"""Kubernetes' CEL, as `why` evaluates it. tests/cluster/test_why_oracle.py compares it with the real scheduler."""

import subprocess
import sys
from dataclasses import replace

import pytest

from draplugin.ops.why.cel import Subject, failure, matches

GPU = Subject(
    "d",
    {
        "attributes": {"name": {"string": "NVIDIA A100"}, "cc": {"version": "8.0.0"}, "k8s.io/numa": {"int": 1}},
        "capacity": {"memory": {"value": "40Gi", "requestPolicy": {}}},
    },
)
OWN, MEMORY = "device.attributes['d']", "device.capacity['d'].memory"


@pytest.mark.parametrize(
    "expression",
    [
        f"device.driver == 'd' &&\n  {OWN}.name == \"NVIDIA A100\" // why not",
        f"!({OWN}.name in ['T4', 'L4']) && !device.allowMultipleAllocations",
        f"{OWN}.name.matches('(?i).*a100.*') && !{OWN}.name.matches('(.*)*x')",
        f"cel.bind(a, {OWN}, a.name.lowerAscii().split(' ')[1] == 'a100')",
        f"['H100', 'A100'].exists(each, {OWN}.name.contains(each))",
        f"{OWN}.name.find('(A|H)([0-9]+)') == 'A100' && {OWN}.name.find('[(]x') == ''",
        f"{OWN}.name.findAll('[A-Z]+', 1) == ['NVIDIA']",
        "device.attributes['k8s.io']['numa'] < 1.5",
        f"{MEMORY}.compareTo(quantity('42G')) > 0 && {MEMORY} == quantity('40960Mi')",
        f"{MEMORY}.sub(quantity('39Gi')).add(1).asInteger() == 1073741825",
        f"{MEMORY}.isLessThan(quantity('1e999999999')) && sign({MEMORY}) == 1",
        "!quantity('500m').isInteger() && quantity('1.5k').asApproximateFloat() == 1500.0 && !isQuantity('1K')",
        f"{OWN}.cc.major() == 8 && {OWN}.cc.isLessThan(semver('10.0.0')) && {OWN}.cc == semver('v08', true)",
        "semver('1.0.0-2').isLessThan(semver('1.0.0-10')) && semver('1.0.0-rc').isLessThan(semver('1.0.0+b'))",
        f"{OWN}.cc != '8.0.0' && !isSemver('8.0')",
        f"!has({OWN}.profile) && {OWN}.?profile.orValue('') == '' && !{OWN}[?'profile'].hasValue()",
        "!has(device.attributes['other'].x)",
        "!('other' in device.attributes) || device.attributes['other'].x == 1",
        f"{OWN}.profile == 'x' || true",
        f"!({OWN}.profile == 'x' && device.driver == 'other')",
        "[3, 1].sum() == 4 && [3, 1].min() == 1 && ![3, 1].isSorted() && ['a', 'b', 'a'].lastIndexOf('a') == 2",
        f"sets.contains([1, 2], [1]) && {OWN}.exists(key, value, key == 'name')",
    ],
)
def test_a_selector_that_holds_and_its_opposite(expression):
    assert (matches(expression, GPU), matches(f"!({expression}\n)", GPU)) == (True, False)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        (f"{OWN}.profile == 'x'", "no such key: profile"),
        ("device.attributes['other'].name == 'x'", "no such key: name"),
        (f"{OWN}.cc == '8.0.0'", "compareTo"),
        (f"{OWN}.cc >= 8", "compareTo"),
        (f"size({OWN}.cc) > 0", "compareTo"),
        (f"string({OWN}.cc) != ''", "compareTo"),
        (f"{OWN}.cc <= {OWN}.cc", "compareTo"),
        (f"{OWN}.cc.isLessThan(semver('9.0'))", "three numbers"),
        (f"{MEMORY}.isLessThan(quantity('80GB'))", "'80GB' is not a quantity"),
        (f"{OWN}.name.matches('(')", "regular expression"),
        (f"{OWN}.name", "not true or false"),
    ],
)
def test_a_selector_that_fails(expression, words):
    assert matches(expression, GPU) is None
    assert words in failure(expression, GPU).message


@pytest.mark.parametrize(
    "expression",
    [
        "has(device.attributes['z'].x) || 'z' in device.attributes",
        "isURL('x')",
        "lists.range(100000).all(n, n >= 0)",
        "(" * 9000,
    ],
)
def test_what_the_library_cannot_evaluate_has_no_answer(expression):
    assert (matches(expression, GPU), failure(expression, GPU)) == (None, None)


def test_a_withdrawn_device_is_in_doubt_only_for_what_it_may_have():
    withdrawn = replace(GPU, is_partial=True, unknown=frozenset({"uuid"}))
    for expression in (f"{OWN}.uuid == 'x'", f"has({OWN}.uuid)"):
        assert (matches(expression, withdrawn), failure(expression, withdrawn)) == (None, None)
    assert failure(f"{OWN}.typo == 'x'", withdrawn).missing == "typo"


def test_only_why_loads_the_library():
    script = """
import sys
from draplugin.cli import doctor, serve, shim, status
sys.exit("cel_expr_python" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
