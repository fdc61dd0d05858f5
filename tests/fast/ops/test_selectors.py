"""The part of CEL that `why` evaluates. Beyond it, it must say that it cannot tell rather than guess."""

import pytest

from draplugin.ops.why.cel import Subject, matches

GPU = Subject(
    "d",
    {
        "attributes": {"name": {"string": "NVIDIA A100"}, "cc": {"version": "8.0.0"}, "k8s.io/numa": {"int": 1}},
        "capacity": {"memory": {"value": "40Gi", "requestPolicy": {}}},
    },
)
NAME = "device.attributes['d'].name"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"device.driver == 'd' &&\n  {NAME} == \"NVIDIA A100\" // why not", True),
        (f"{NAME} == 'a && !b'", False),
        (f"!({NAME} in ['T4', 'L4'])", True),
        (f"{NAME}.lowerAscii().matches('^.*a100.*$')", True),
        ("device.attributes['k8s.io']['numa'] >= 2", False),
        ("device.capacity['d'].memory.compareTo(quantity('42G')) > 0", True),
        ("device.attributes['d'].cc.isGreaterThan(semver('10.0.0'))", False),
        ("has(device.attributes['d'].profile)", False),
        ("device.attributes['d'].profile == 'x'", None),
        ("device.attributes['d'].profile == 'x' && device.driver == 'other'", False),
        ("device.attributes['d'].profile == 'x' || true", True),
        ("true ? true : false", None),
        ("cel.bind(a, device.attributes['d'], a.name == 'x')", None),
        (f"{NAME}.matches('(.*)*x')", None),
        (NAME + ".matches('a{99999999999}')", None),
        ("device.capacity['d'].memory.isLessThan(quantity('1e999999999'))", True),
        (f"{NAME}.__class__ == 1", None),
        ("print('run')", None),
        pytest.param("!" * 9000 + "true", None, id="deep"),
    ],
)
def test_a_selector(expression, expected):
    assert matches(expression, GPU) is expected
