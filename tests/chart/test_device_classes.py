"""Which DeviceClasses get an extended resource, by the server's version and by who renders the chart."""

import pytest
import yaml

from draplugin.gpu.fake.models import MODELS
from tests.chart.rendering import CHART

ARGO_CD = "--api-versions=resource.k8s.io/v1/DeviceClass"


def resources(objects):
    classes = (item for item in objects.values() if item["kind"] == "DeviceClass")
    return {item["spec"].get("extendedResourceName"): item["metadata"]["name"] for item in classes}


@pytest.mark.parametrize(
    ("values", "version", "flags", "expected"),
    [
        ("", "1.34.3", [], (True, False)),
        ("dynamicMig: true", "1.34.3", [], (True, False)),
        ("dynamicMig: true", "1.35.1-gke.100", [ARGO_CD], (False, False)),
        ("deviceClass: {extendedResourceGate: true}", "1.34.3", [ARGO_CD], (True, True)),
        ("", "1.36.0-eks-1", [ARGO_CD], (True, True)),
        ("deviceClass: {extendedResourceName: ''}", "1.36.0", [], (False, False)),
        ("deviceClass: {extendedResourceName: null}", "1.36.0", [], (False, False)),
        ("deviceClass: {extendedResourceName: ' Auto '}", "1.36.0", [], (True, True)),
        ("driverName: gpu.example.com", "1.36.0", [], (False, False)),
        (
            "{driverName: gpu.example.com, deviceClass: {extendedResourceName: nvidia.com/gpu}}",
            "1.36.0",
            [],
            (True, True),
        ),
        ("fakeGpus: {count: 1}", "1.36.0", [ARGO_CD], (False, False)),
        ("{fakeGpus: {count: 1}, deviceClass: {extendedResourceName: nvidia.com/fake}}", "1.36.0", [], (False, False)),
        ("{driverName: b.io, deviceClass: {extendedResourceName: nvidia.com/b}}", "1.36.0", [], (False, False)),
    ],
)
def test_resource_names_are_left_out_where_they_would_be_in_the_way(render, values, version, flags, expected):
    found = resources(render(values, *flags, kube_version=version))
    assert ("nvidia.com/gpu" in found, "nvidia.com/mig-1g.10gb" in found) == expected


def test_a_profiles_resource_is_spelled_as_the_device_plugins(render):
    values = "deviceClass: {extendedResourceName: example.com/gpu, migProfiles: [1g.10gb+me]}"
    objects = render(values, kube_version="1.36.0")
    selector, _ = objects[f"DeviceClass/{resources(objects)['example.com/mig-1g.10gb.me']}"]["spec"]["selectors"]
    assert selector["cel"]["expression"].endswith(".profile == '1g.10gb+me'")


@pytest.mark.parametrize(
    ("values", "order", "narrowed"),
    [
        ("", ["gpu.nvidia.com", "extended.gpu.nvidia.com"], [False, True]),
        ("deviceClass: {sharedQuota: true}", ["extended.gpu.nvidia.com", "gpu.nvidia.com"], [True, True]),
    ],
)
def test_the_class_with_the_name_leaves_out_old_kubelets_and_comes_after_the_other(render, values, order, narrowed):
    objects = render(values, kube_version="1.36.0")
    classes = [item for item in objects.values() if item["kind"] == "DeviceClass"][:2]
    assert [item["metadata"]["name"] for item in classes] == order
    assert ["noExtendedResources" in str(item["spec"]) for item in classes] == narrowed
    assert resources(objects)["nvidia.com/gpu"] == order[1]
    assert [item["metadata"]["annotations"]["argocd.argoproj.io/sync-wave"] for item in classes] == ["-2", "-1"]


@pytest.mark.parametrize("version", ["1.33.4", "1.34.3", "1.36.0"])
@pytest.mark.parametrize("values", ["dynamicMig: true", "deviceClass: {sharedQuota: true, extendedResourceGate: true}"])
def test_every_name_leaves_out_old_kubelets_and_the_extended_class_is_empty_without_one(render, values, version):
    api = "resourceApiVersion=resource.k8s.io/" + ("v1beta2" if version == "1.33.4" else "v1")
    objects = render(values, f"--set={api}", kube_version=version)
    specs = {name: item["spec"] for name, item in objects.items() if item["kind"] == "DeviceClass"}
    assert all("noExtendedResources" in str(spec) for spec in specs.values() if "extendedResourceName" in spec)
    extended = specs["DeviceClass/extended.gpu.nvidia.com"]
    assert ({"cel": {"expression": "false"}} in extended["selectors"]) == ("extendedResourceName" not in extended)


def test_a_release_with_no_name_keeps_its_profiles_classes(render):
    objects = render("{driverName: b.io, dynamicMig: true}", kube_version="1.36.0")
    assert "extendedResourceName" not in objects["DeviceClass/1g.5gb.mig.b.io"]["spec"]


def test_a_shared_quota_is_refused_where_it_would_leave_out_every_node(render):
    with pytest.raises(ValueError, match=r"sharedQuota needs Kubernetes 1\.36"):
        render("deviceClass: {sharedQuota: true}")


def test_every_plain_profile_of_the_known_models_is_listed():
    known = {profile.name for model in MODELS.values() for profile in model.mig_profiles if profile.name.endswith("gb")}
    assert set(yaml.safe_load((CHART / "values.yaml").read_text())["deviceClass"]["migProfiles"]) == known
