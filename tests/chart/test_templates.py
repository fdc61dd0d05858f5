"""What Helm 3 and 4 make of the chart, with no cluster."""

import pytest
import yaml

import draplugin
from draplugin.cli.serve import model
from draplugin.gpu.fake.models import MODELS
from draplugin.ops.uninstall.helm import Release
from tests.chart.rendering import CHART, environment, pod, rendered


@pytest.mark.parametrize("values", ["", "fakeGpus: {count: 8}", "shim: {enabled: false}"])
def test_lint(helm, values):
    assert "0 chart(s) failed" in helm("lint", "--strict", values=values)


def test_the_chart_and_the_package_have_one_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == draplugin.__version__


@pytest.mark.parametrize(("release", "prefix"), [("draplugin", "draplugin"), ("my.gpus", "my.gpus-draplugin")])
def test_the_retirer_knows_exactly_what_is_kept(render, release, prefix):
    def plural(kind):
        return kind.lower().replace("policy", "policie", kind.endswith("Policy")) + "s"

    kept = {
        f"{plural(item['kind'])}/{item['metadata']['name']}"
        for item in render("networkPolicy: {create: true}\nmps: {enabled: true}", release=release).values()
        if item["metadata"].get("annotations", {}).get("helm.sh/resource-policy") == "keep"
        and item["metadata"]["annotations"]["argocd.argoproj.io/sync-options"] == "Prune=false"
        and item["metadata"]["annotations"]["kustomize.toolkit.fluxcd.io/prune"] == "disabled"
    }
    assert kept == {"/".join(path.split("/")[-2:]) for path in Release("gpus", prefix).kept}


@pytest.mark.parametrize("part", ["driver", "shim"])
def test_node_pods_outlast_the_workloads(render, part):
    objects = render()
    daemonset = objects[f"DaemonSet/draplugin-{part}"]["spec"]
    assert daemonset["updateStrategy"]["rollingUpdate"] == {"maxSurge": "25%", "maxUnavailable": 0}
    assert (
        daemonset["template"]["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/enable-ds-eviction"]
        == "false"
    )
    assert pod(objects, part)["tolerations"] == [{"operator": "Exists"}]
    quota = objects["ResourceQuota/draplugin-shim"]["spec"]["scopeSelector"]["matchExpressions"][0]["values"]
    assert quota == [pod(objects, part)["priorityClassName"]] == ["system-node-critical"]


def test_values_as_people_type_them(render):
    objects = render("""
kubeletDir: " /var/lib/k0s//kubelet/ "
nvidiaDriverRoot: "/opt/$(HOME): x"
image: {tag: 20260101}
shim: {image: {repository: other/shim}, resources: null}
fakeGpus: null
deviceClass: null
driver: null
retirer: null
tolerations: null
cdiHook: null
priorityClassName: null
""")
    assert environment(objects)["DRAPLUGIN_KUBELET_DIR"] == "/var/lib/k0s/kubelet"
    assert environment(objects)["DRAPLUGIN_DRIVER_ROOT"] == "/opt/$$(HOME): x"
    assert [pod(objects, part)["containers"][0]["image"] for part in ("driver", "shim")] == [
        "draplugin:20260101",
        "other/shim:20260101",
    ]
    assert [name for name in objects if name.startswith(("DeviceClass", "ResourceQuota"))] == []


def test_each_fake_model_passes_both_the_schema_and_the_flag(render):
    for typed in (*MODELS, "A100 80GB"):
        assert model(environment(render(f"fakeGpus: {{count: 1, model: {typed}}}"))["DRAPLUGIN_FAKE_MODEL"]) in MODELS


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ("kubeletdir: /x", "kubeletdir"),
        ("kubeletDir: var/lib/kubelet", "kubeletDir"),
        ("kubeletDir: null", "kubeletDir"),
        ("fakeGpus: {count: 65}", "count"),
        ("fakeGpus: {model: gtx}", "model"),
        ("image: {tag: 1.10}", "tag"),
        ("driverName: GPU_driver", "driverName"),
        ("maxSurge: 0%", "maxSurge"),
    ],
)
def test_a_bad_value_is_refused_by_name(render, values, name):
    with pytest.raises(ValueError, match=f"(?s)specifications of the schema.*{name}"):
        render(values)


def test_the_device_class_is_in_the_servers_version(render):
    def version(values="", *flags):
        return render(values, *flags)["DeviceClass/gpu.nvidia.com"]["apiVersion"].removeprefix("resource.k8s.io/")

    assert version() == "v1"
    assert version("", "--api-versions=resource.k8s.io/v1beta1/DeviceClass") == "v1beta1"
    assert version("resourceApiVersion: resource.k8s.io/v1beta2") == "v1beta2"


@pytest.mark.parametrize(
    "values",
    ["health: {evict: true}", "nodeGroups: [{name: a, nodeSelector: {a: b}, health: {nodeCondition: true}}]"],
)
def test_a_right_that_only_the_admission_policy_confines_is_refused_without_it(values):
    with pytest.raises(ValueError, match=r"health\.\w+ needs admissionPolicy.create"):
        rendered(f"{values}\nadmissionPolicy: {{create: false}}")


def test_a_pods_digest_changes_only_with_its_own_template():
    def digests(values):
        objects = rendered(f"shim: {{image: {{tag: pinned}}}}\n{values}")
        templates = (objects[f"DaemonSet/draplugin-{part}"]["spec"]["template"] for part in ("driver", "shim"))
        found = [template["metadata"]["annotations"]["draplugin/template"] for template in templates]
        assert found[0] in str(objects["ValidatingAdmissionPolicy/draplugin-driver.gpus.rollout"])
        assert found[1] in str(objects["ValidatingAdmissionPolicy/draplugin-shim.gpus"])
        return found

    before, after = digests(""), digests("image: {tag: next}\nmaxSurge: 1")
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, True]


@pytest.mark.parametrize("directory", ["/opt", "/opt/draplugin/", "/var/lib/kubelet", "/"])
def test_a_hook_directory_that_is_not_ours_alone_is_refused(directory):
    with pytest.raises(ValueError, match="must be a directory of its own"):
        rendered(f"hookDir: {directory}")
