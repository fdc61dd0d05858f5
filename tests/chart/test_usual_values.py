"""The values that every chart has, node groups, and values as people type them."""

import argparse
import json
import re

import pytest

from draplugin.cli import serve
from tests.chart.rendering import environment, pod

USUAL = """
nameOverride: unused
fullnameOverride: gpus
commonLabels: {team: platform, app.kubernetes.io/part-of: "1.0"}
podLabels: {tier: node}
podAnnotations: {example.com/note: "a: b"}
serviceAccount: {annotations: {example.com/role: gpus}}
extraEnv: [{name: SITE, value: "1: $x"}]
extraArgs: [--nvml-seconds=90]
extraVolumes: [{name: scratch, emptyDir: {}}]
extraVolumeMounts: [{name: scratch, mountPath: /scratch}]
logLevel: " Warn "
networkPolicy: {create: true}
"""


def test_each_usual_value_reaches_every_object_that_it_is_for(render):
    objects = render(USUAL + "mps: {enabled: true}\nmetrics: {enabled: true, podMonitor: {create: true}}")
    assert {item["metadata"]["labels"]["team"] for item in objects.values()} == {"platform"}
    assert [name for name in objects if not re.match(r"DeviceClass/|\w+/gpus-", name)] == []
    accounts = [item["metadata"]["annotations"] for item in objects.values() if item["kind"] == "ServiceAccount"]
    assert [each["example.com/role"] for each in accounts] == ["gpus"] * 3
    templates = {name: item["spec"]["template"] for name, item in objects.items() if "template" in item.get("spec", {})}
    assert len(templates) == 4
    for name, template in templates.items():
        (container,), is_driver = template["spec"]["containers"], name.endswith("driver")
        assert {"team": "platform", "tier": "node"}.items() <= template["metadata"]["labels"].items()
        assert template["metadata"]["annotations"]["example.com/note"] == "a: b"
        assert template["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
        assert {"name": "DRAPLUGIN_LOG_LEVEL", "value": " Warn "} in container["env"]
        assert ["SITE" in str(container), "args" in container, "scratch" in str(template)] == [is_driver] * 3
    assert "DaemonSet/my-gpu-dra-driver" in render("nameOverride: dra", release="my-gpu")


def test_the_network_policy_lets_the_retirer_reach_the_shims_port(render):
    objects = render("networkPolicy: {create: true}")
    policy = objects["NetworkPolicy/draplugin-retirer"]["spec"]
    retirer = objects["Deployment/draplugin-retirer"]["spec"]["template"]["metadata"]["labels"]
    shim = objects["DaemonSet/draplugin-shim"]["spec"]["template"]["metadata"]["labels"]
    ports = [{"protocol": "TCP", "port": pod(objects, "shim")["containers"][0]["ports"][0]["containerPort"]}]
    assert policy["podSelector"]["matchLabels"].items() == retirer.items() & shim.items()
    assert policy["ingress"] == [{"from": [{"podSelector": {"matchLabels": retirer}}], "ports": ports}]
    assert {"to": [{"podSelector": {"matchLabels": shim}}], "ports": ports} in policy["egress"]


def test_the_network_policy_lets_top_through_from_where_it_is_told(render):
    objects = render("networkPolicy: {create: true, topFrom: [{ipBlock: {cidr: 10.0.0.0/28}}]}")
    ports = [{"protocol": "TCP", "port": pod(objects, "driver")["containers"][0]["ports"][0]["containerPort"]}]
    rule = {"from": [{"ipBlock": {"cidr": "10.0.0.0/28"}}], "ports": ports}
    assert rule in objects["NetworkPolicy/draplugin-retirer"]["spec"]["ingress"]


def test_a_group_overrides_only_what_it_sets_and_the_release_has_what_any_group_needs(render, monkeypatch):
    objects = render("""
fakeGpus: {count: 2}
dynamicMig: false
excludeGpus: [1]
health: {xids: {"13": ignore, "31": ignore}, requireFabric: true}
nodeGroups:
  - name: real
    nodeSelector: {pool: a}
    fakeGpus: {count: 0}
    excludeGpus: []
    dynamicMig: true
    consumableShares: " Memory "
    mps: {enabled: true}
    health: {evict: true, requireFabric: false, settleSeconds: 0, xids: {"31": " Unhealthy"}}
  - {name: plain, nodeSelector: {pool: b}, health: null, dynamicMig: null, excludeGpus: null}
""")
    for name, value in environment(objects).items():
        monkeypatch.setenv(name, value or "")
    serve.add_arguments(parser := argparse.ArgumentParser())
    real, plain, rest = serve.groups_of(parser.parse_args([]))
    assert (real.gpus.fake_count, real.gpus.excluded, real.sharing.shares, real.mps.enabled) == (0, (), "memory", True)
    assert (real.health.evict, real.health.fabric_seconds, real.health.settle_seconds) == (True, None, 0)
    assert json.loads(environment(objects)["DRAPLUGIN_NODE_GROUPS"])[0]["flags"]["xids"].endswith(
        "31=ignore,31=Unhealthy,"
    )
    assert (plain.health, plain.sharing, plain.gpus) == (rest.health, rest.sharing, rest.gpus)
    assert (rest.gpus.fake_count, rest.gpus.excluded, rest.health.evict) == (2, ("1",), False)
    assert {"DaemonSet/draplugin-mps", "DeviceClass/monitor.gpu.nvidia.com"} <= objects.keys()
    assert {"name": "host", "hostPath": {"path": "/", "type": "Directory"}} in pod(objects)["volumes"]
    assert any("pods" in rule["resources"] for rule in objects["ClusterRole/draplugin-driver.gpus"]["rules"])


def test_the_nodes_of_a_group_with_fake_gpus_need_no_gpu_label(render):
    objects = render("nodeGroups: [{name: a, nodeSelector: {pool: a}, fakeGpus: {count: 1}}]")
    terms = pod(objects, "shim")["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert terms["nodeSelectorTerms"][-1] == {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["a"]}]}


def test_an_image_is_what_was_typed(render):
    def image(values, *flags):
        return pod(render(values, *flags))["containers"][0]["image"]

    assert image("image: {repository: ' r.example:5000/d ', tag: '1.0 '}") == "r.example:5000/d:1.0"
    assert image("", "--set=image.tag=0") == "draplugin:0"


MISTAKES = {
    "image: {tag: 1.0}": "image.tag has been read as the number 1, .* put it in quotes",
    "shim: {image: {tag: 0123456}}": "shim.image.tag has been read as the number 42798",
    "image: {tag: 1234e56}": "image.tag has been read as the number",
    "image: {tag: 0123456701}": "image.tag has been read as the number",
    "image: {tag: 'v1 rc'}": "tag",
    "image: {repository: 'r.example/d:1'}": "image.repository .* has a tag or a digest",
    "mps: {image: {repository: 'https://r.example/d'}}": "mps.image.repository .* is not an image's name",
    "image: {repository: r.example/d/}": "image.repository .* is not an image's name",
    f"driverName: {'g' * 48}": "driverName and kubeletDir are 1 bytes too long",
    "fullnameOverride: My GPUs": "fullnameOverride",
    "podLabels: {app.kubernetes.io/name: x}": "podLabels may not set app.kubernetes.io/name",
    "commonLabels: {version: 1.0}": "version",
    "extraEnv: [{name: DRAPLUGIN_EVICT, value: 'true'}]": "extraEnv may not set DRAPLUGIN_EVICT",
    "extraArgs: [--kubelet-dir=/x]": "extraArgs may not set --kubelet-dir",
    "mps: {enforceShares: true}": "mps.enforceShares needs mps.enabled",
    "nodeGroups: [{name: a, nodeSelector: {gpu: true}}]": "gpu",
    "nodeGroups: [{name: a, nodeSelector: {p: 'a '}}]": "nodeSelector",
    "nodeGroups: [{name: a, nodeSelector: {p: a}, kubeletDir: /x}]": "kubeletDir",
    "nodeGroups: [{name: a, nodeSelector: {p: a}}, {name: a, nodeSelector: {p: b}}]": "two groups named a",
}


@pytest.mark.parametrize("values", MISTAKES)
def test_what_cannot_work_is_refused_by_name(render, values):
    with pytest.raises(ValueError, match=MISTAKES[values]):
        render(values)
