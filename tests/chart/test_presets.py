"""The values files for platforms. This shows that they render, and not that they work there."""

import re

import pytest

from tests.chart.rendering import CHART, environment, kept, pod, rendered
from tests.harness import tools

PRESETS = CHART / "presets"
DRIVER_ROOTS = {
    "eks": "/",
    "gke": "/home/kubernetes/bin/nvidia",
    "gpu-operator": "/run/nvidia/driver",
    "openshift": "/run/nvidia/driver",
}


@pytest.mark.parametrize("preset", sorted(PRESETS.iterdir()), ids=lambda file: file.stem)
def test_a_preset_renders_and_says_whether_it_was_tried(render, preset):
    objects = render(preset.read_text())
    assert environment(objects)["DRAPLUGIN_DRIVER_ROOT"] == DRIVER_ROOTS[preset.stem]
    assert re.match(r"# .*\. (NOT )?TRIED on", preset.read_text())
    assert f"presets/{preset.name}" in (tools.REPO / "docs/install.md").read_text()

    # Wherever a driver runs, so must a shim.
    driver, shim = pod(objects), pod(objects, "shim")
    assert shim.get("affinity") == driver.get("affinity")
    assert shim.get("nodeSelector", {}).items() <= driver.get("nodeSelector", {}).items()


@pytest.mark.parametrize("name", ["gpu-operator", "openshift"])
def test_the_gpu_operator_can_send_the_driver_away_but_not_the_shim(render, name):
    values = (PRESETS / f"{name}.yaml").read_text()
    objects = render(values)
    assert pod(objects)["nodeSelector"] == {"nvidia.com/gpu.deploy.client": "true", "kubernetes.io/os": "linux"}
    assert "gpu.deploy.client" not in str(pod(objects, "shim"))
    assert "gpu.deploy.client" not in str(pod(render(values, "--set=driver.nodeSelector=null")))


def test_on_openshift_each_part_may_use_its_scc_and_nothing_more_is_kept(render):
    def sccs(objects):
        return {
            item["metadata"]["labels"]["app.kubernetes.io/component"]: (rule["verbs"], rule["resourceNames"])
            for item in objects.values()
            for rule in item.get("rules", [])
            if rule["resources"] == ["securitycontextconstraints"]
        }

    elsewhere, openshift = render(), render("", "--api-versions=security.openshift.io/v1")
    assert sccs(elsewhere) == {}
    assert sccs(openshift) == {
        "driver": (["use"], ["privileged"]),
        "shim": (["use"], ["privileged"]),
        "retirer": (["use"], ["nonroot-v2"]),
    }
    assert kept(openshift) == kept(elsewhere) != set()


@pytest.mark.parametrize(
    ("name", "labels", "is_selected"),
    [
        ("gke", "gke-no-default-nvidia-gpu-device-plugin=true", False),
        ("gke", "gke-no-default-nvidia-gpu-device-plugin=true cloud.google.com/gke-nvidia-gpu-dra-driver=true", True),
        ("eks", "nvidia.com/gpu.present=true", True),
        ("eks", "nvidia.com/gpu.present=true k8s.amazonaws.com/accelerator=nvidia-l4", False),
        ("eks", "karpenter.k8s.aws/instance-gpu-manufacturer=nvidia", False),
    ],
)
def test_a_preset_leaves_out_nodes_whose_autoscaler_waits_for_a_device_plugin(name, labels, is_selected):
    def holds(key, operator, values=()):
        return (key in node and (not values or node[key] in values)) == (operator in ("In", "Exists"))

    node, spec = dict(each.split("=") for each in labels.split()), pod(rendered((PRESETS / f"{name}.yaml").read_text()))
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    terms = required["nodeSelectorTerms"] if required else [{"matchExpressions": []}]
    has_affinity = any(all(holds(**each) for each in term["matchExpressions"]) for term in terms)
    assert (
        has_affinity and spec["nodeSelector"].items() <= (node | {"kubernetes.io/os": "linux"}).items()
    ) == is_selected
