"""Before an install, `draplugin doctor` has to assume what the chart will do."""

import yaml

from draplugin.ops.doctor.admission import PRIORITY_CLASS, RESOURCES
from draplugin.ops.doctor.model import GPU_LABELS
from tests.harness import tools


def test_doctor_assumes_the_charts_defaults():
    rendered = tools.run(
        tools.helm(4), "template", tools.REPO / "charts/draplugin", "--show-only=templates/driver.yaml"
    )
    driver = yaml.safe_load(rendered)["spec"]["template"]["spec"]
    terms = driver["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    labels = {each["key"]: each.get("values", [None])[0] for term in terms for each in term["matchExpressions"]}
    assert labels == GPU_LABELS
    assert (driver["priorityClassName"], driver["containers"][0]["resources"]) == (PRIORITY_CLASS, RESOURCES)
