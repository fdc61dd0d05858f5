"""Before an install, `draplugin doctor` has to assume what the chart will do."""

import yaml

from draplugin.ops.doctor.admission import PRIORITY_CLASS, RESOURCES
from draplugin.ops.doctor.facts import GPU_LABELS
from tests.harness import tools


def test_doctor_assumes_the_charts_defaults():
    rendered = tools.run(
        tools.helm(4), "template", tools.REPO / "charts/draplugin", "--show-only=templates/daemonsets.yaml"
    )
    pods = [found["spec"]["template"]["spec"] for found in yaml.safe_load_all(rendered)]
    (driver,) = (pod for pod in pods if pod["containers"][0]["name"] == "driver")
    terms = driver["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    labels = {each["key"]: each.get("values", [None])[0] for term in terms for each in term["matchExpressions"]}
    assert labels == GPU_LABELS
    assert (driver["priorityClassName"], driver["containers"][0]["resources"]) == (PRIORITY_CLASS, RESOURCES)
