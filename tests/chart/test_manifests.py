"""The values nodeLabels and gpuDirect."""

import argparse

import pytest

from draplugin.cli import serve
from draplugin.driver.publish.labels import KEYS, is_written
from tests.chart.rendering import environment, rendered


def flags(objects, monkeypatch):
    for name, value in environment(objects).items():
        monkeypatch.setenv(name, "node" if value is None else value)
    serve.add_arguments(parser := argparse.ArgumentParser())
    found = parser.parse_args([])
    return found.node_labels, found.mig_strategy, found.gdrcopy, found.gds, found.mofed


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("", (False, "single", False, False, False)),
        # As after --reuse-values from a chart that had neither.
        ("{nodeLabels: null, gpuDirect: null}", (False, "single", False, False, False)),
        (
            "nodeLabels: {enabled: true, migStrategy: ' Mixed'}\n"
            "gpuDirect: {gdrcopy: 'AUTO ', gds: yes, mofed: 'False'}",
            (True, "mixed", None, True, False),
        ),
        (
            "{nodeLabels: {enabled: true, migStrategy: null}, gpuDirect: {gds: null}}",
            (True, "single", False, False, False),
        ),
    ],
)
def test_they_reach_the_driver_as_people_type_them(render, monkeypatch, values, expected):
    assert flags(render(values), monkeypatch) == expected


@pytest.mark.parametrize(
    ("values", "refusal"),
    [
        ("{nodeLabels: {enabled: true}, admissionPolicy: {create: false}}", "nodeLabels.enabled needs admissionPolicy"),
        ("nodeLabels: {migStrategy: both}", "migStrategy"),
        ("gpuDirect: {gds: enabled}", "gds"),
        ("gpuDirect: {rdma: true}", "rdma"),
    ],
)
def test_a_mistake_is_refused_by_name(render, values, refusal):
    with pytest.raises(ValueError, match=refusal):
        render(values)


def test_the_policy_allows_the_labels_that_the_driver_writes():
    policy = rendered()["ValidatingAdmissionPolicy/draplugin-driver.gpus"]
    assert {"name": "gpuLabel", "expression": f'"^{KEYS}$"'} in policy["spec"]["variables"]
    others = ("gpu.present", "gpu.deploy.driver", "mig.config", "mig.config.state", "device-plugin.config")
    assert [key for key in others if is_written(f"nvidia.com/{key}")] == []
