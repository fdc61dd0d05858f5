"""Beside Argo CD, node autoscalers and NVIDIA's ComputeDomain plugin. None of them runs; what each writes is here."""

import json

import pytest
import yaml

from tests import recipes
from tests.cluster.asking import checks
from tests.cluster.install import NAMESPACE
from tests.foreign_plugin import example_driver
from tests.waiting import eventually

COMPUTE_DOMAIN = "compute-domain.nvidia.com"
TRACKING = "argocd.argoproj.io/tracking-id"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def differences(sent, stored, path=""):
    """The fields that were sent and are not stored so. Like Argo CD, this takes an empty value for none."""
    if isinstance(sent, dict) and isinstance(stored, dict):
        return [each for key in sent for each in differences(sent[key], stored.get(key), f"{path}.{key}")]
    if isinstance(sent, list) and isinstance(stored, list) and len(sent) == len(stored):
        return [each for pair in zip(sent, stored, strict=True) for each in differences(*pair, f"{path}[]")]
    return [] if sent == stored or not (sent or stored) else [path]


def test_what_argo_cd_renders_is_what_the_server_stores(cluster, install):
    def out_of_sync(*flags):
        # Under another name, so that the server takes each object for a new one.
        manifest = install.helm("template", "argo", "charts/draplugin", "--set=driverName=argo.example.com", *flags)
        answer = cluster.run("kubectl", "create", "--dry-run=server", "-o=json", "-f", "-", input=manifest)
        sent = list(filter(None, yaml.safe_load_all(manifest)))
        stored = json.loads("[" + answer.replace("\n}\n{", "\n},{") + "]")
        return [each for pair in zip(sent, stored, strict=True) for each in differences(*pair, pair[0]["kind"])]

    as_argo_cd = (f"--kube-version={cluster.version}", f"--api-versions={cluster.resource_api}/DeviceClass")
    assert out_of_sync(*as_argo_cd) == []
    if cluster.minor in (34, 35):
        with_name = "--set=deviceClass.extendedResourceName=example.com/gpu"
        assert out_of_sync(*as_argo_cd, with_name) == []
        wrongly_told = out_of_sync(*as_argo_cd, with_name, "--set=deviceClass.extendedResourceGate=true")
        assert set(wrongly_told) == {"DeviceClass.spec.extendedResourceName"}


def define(cluster, kind):
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    spec = {"group": "karpenter.sh", "scope": "Cluster", "names": {"kind": kind, "plural": plural}}
    definition = {"metadata": {"name": f"{plural}.karpenter.sh"}, "spec": spec | {"versions": [version]}}
    cluster.request("POST", DEFINITIONS, definition)
    eventually(lambda: cluster.attempt("kubectl", "get", "--raw", f"/apis/karpenter.sh/v1/{plural}")[0] == 0, plural)


@pytest.mark.no_gates
def test_doctor_finds_each_neighbours_trap_and_is_content_with_the_recipes(cluster, install):
    if cluster.minor < 34:
        pytest.skip("extendedResourceName came with Kubernetes 1.34")

    def results():
        found = checks(cluster)[1]
        return {name: found[name]["result"] for name in ("cluster-autoscaler", "karpenter", "argo-cd")}

    def apply_class(**more):
        spec = {
            "selectors": cluster.get(f"/apis/{cluster.resource_api}/deviceclasses/gpu.nvidia.com")["spec"]["selectors"]
        }
        metadata = {"name": "synced", "annotations": {TRACKING: "app"}}
        body = {"apiVersion": cluster.resource_api, "kind": "DeviceClass", "metadata": metadata, "spec": spec | more}
        cluster.run("kubectl", "apply", "-f", "-", input=json.dumps(body))

    gpu_label, exemption = recipes.exemptions()[1]
    status = {"metadata": {"name": "cluster-autoscaler-status"}}
    cluster.request("POST", "/api/v1/namespaces/kube-system/configmaps", status)
    for kind in ("NodePool", "NodeClaim"):
        define(cluster, kind)
    cluster.request("POST", "/apis/karpenter.sh/v1/nodepools", recipes.manifest("NodePool"))
    cluster.run("kubectl", "label", "node/node1", f"{gpu_label}=nvidia-h100", "karpenter.sh/nodepool=on-demand")
    cluster.run("kubectl", "annotate", "-n", NAMESPACE, "ds/draplugin-driver", f"{TRACKING}=app")
    apply_class(extendedResourceName="example.com/gpu")
    assert results() == {"cluster-autoscaler": "warn", "karpenter": "warn", "argo-cd": "warn"}

    cluster.run("kubectl", "label", "--overwrite", "node/node1", exemption, "karpenter.sh/nodepool=draplugin")
    apply_class()
    assert results() == {"cluster-autoscaler": "ok", "karpenter": "ok", "argo-cd": "ok"}

    labels = (gpu_label, exemption.partition("=")[0], "karpenter.sh/nodepool")
    cluster.run("kubectl", "label", "node/node1", *(f"{label}-" for label in labels))
    cluster.run("kubectl", "annotate", "-n", NAMESPACE, "ds/draplugin-driver", f"{TRACKING}-")
    cluster.request("DELETE", f"/apis/{cluster.resource_api}/deviceclasses/synced")
    cluster.request("DELETE", "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status")
    cluster.request("DELETE", DEFINITIONS)


def test_a_pod_gets_our_gpu_and_a_compute_domain_channel(cluster, install, workloads):
    def device(kind):
        fields = {"attributes": {"type": {"string": kind}, "id": {"int": 0}}}
        return {"name": f"{kind}-0"} | ({"basic": fields} if cluster.minor == 32 else fields)

    with example_driver(cluster, COMPUTE_DOMAIN, [device("channel"), device("daemon")]):
        channel = workloads.template(workloads.request(device_class=COMPUTE_DOMAIN))
        pod = workloads.running(workloads.template(), channel)
        assert ("channel-0" in pod.devices(), len(pod.gpu_nodes())) == (True, 1)
        assert checks(cluster)[1]["rivals"]["result"] == "ok"
        assert (install.in_front(), len(install.offered())) == ("shim", 8)
        pod.delete().goes()
