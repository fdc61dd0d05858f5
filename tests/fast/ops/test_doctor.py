"""What `doctor` concludes of clusters that the test cluster cannot be."""

from argparse import Namespace

import pytest

from draplugin.cli.common.diagnostics import for_this_cluster
from draplugin.cluster.brake import STATE
from draplugin.ops.doctor.checks import check_releases
from draplugin.ops.doctor.collect import parse_gates
from draplugin.ops.doctor.model import DryRun, Facts, Plan
from draplugin.ops.view.components import INSTANCE_LABEL
from tests.fast import objects as o

BARE = {"slices": [], "classes": [], "our_pods": []}


def daemonset(component, **settings):
    pod = o.our_pod(component, **settings)
    status = {"desiredNumberScheduled": 1, "currentNumberScheduled": 1}
    return {"metadata": pod["metadata"], "spec": {"template": pod}, "status": status}


def conclusions(name, snapshot=None, plan=None, **facts):
    facts = {"server_version": "v1.34.3", "api_versions": ("v1",)} | facts
    checks = check_releases([Facts(Plan(o.DRIVER, **plan or {}), snapshot or o.snapshot(**BARE), **facts)])
    return [check for check in checks if check.name == name]


def result(name, *arguments, **facts):
    (check,) = conclusions(name, *arguments, **facts)
    return check.result


def on(**node):
    return o.snapshot(nodes=[o.node(**node)], **BARE)


def test_nodes_are_grouped_by_what_is_true_of_them():
    versions = ["v1.31.9", "v1.33.4", "v1.34.1-eks-1", "v1.34.2", "v1.34.2"]
    nodes = [
        o.node(f"n{n}", kubelet=each, labels={"nvidia.com/gpu.present": "true"}) for n, each in enumerate(versions)
    ]
    checks = conclusions("kubelet-version", o.snapshot(nodes=[*nodes, o.node("cpu", kubelet="v1.30.0")], **BARE))
    expected = [("fail", ("n0",)), ("warn", ("n1",)), ("fail", ("n2",)), ("ok", ("n3", "n4"))]
    assert [(check.result, check.nodes) for check in checks] == expected


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        ("containerd://2.0.4-k3s2", "ok"),
        ("containerd://1.7.27", "unknown"),
        ("containerd://1.6.20", "fail"),
        ("cri-o://1.32.1", "ok"),
        ("docker://27.1.0", "unknown"),
    ],
)
def test_cdi(runtime, expected):
    assert result("cdi", on(runtime=runtime)) == expected


def test_with_no_dra_api_it_still_answers():
    assert result("api", api_versions=()) == "fail"
    assert result("gate/DynamicResourceAllocation", server_version="v1.31.0", api_versions=()) == "fail"


def test_a_gate_that_is_off_fails_only_if_the_install_needs_it():
    name = "gate/DRAPartitionableDevices"
    gates = parse_gates('# HELP\nkubernetes_feature_enabled{name="DRAPartitionableDevices",stage="ALPHA"} 0\n')
    assert result(name) == "unknown"
    assert result(name, server_gates=gates, daemonsets=[daemonset("driver", DYNAMIC_MIG="false")]) == "warn"
    assert result(name, server_gates=gates, daemonsets=[daemonset("driver", DYNAMIC_MIG="true")]) == "fail"
    assert result("gate/DRAAdminAccess", server_gates=gates, server_version="v1.40.0") == "ok"
    assert result("kubelet-gates", kubelet_gates={"n1": {"DynamicResourceAllocation": False}}) == "fail"


def test_before_an_install_the_directories_are_judged_by_signs():
    k0s, gke = on(kubelet="v1.34.3+k0s"), on(labels={"cloud.google.com/gke-accelerator": "nvidia-l4"})
    assert conclusions("kubelet-dir", k0s)[0].fix == "set kubeletDir=/var/lib/k0s/kubelet"
    assert result("kubelet-dir", k0s, {"kubelet_dir": "/var/lib/k0s/kubelet"}) == "ok"
    assert conclusions("driver-root", gke)[0].fix == "set nvidiaDriverRoot=/home/kubernetes/bin/nvidia"
    assert result("driver-root", on(labels={"nvidia.com/gpu.deploy.driver": "pre-installed"})) == "ok"
    template = {"spec": {"volumes": [{"hostPath": {"path": "/data/kubelet/plugins_registry/"}}, {"emptyDir": {}}]}}
    csi = {"metadata": o.meta("csi"), "spec": {"template": template}, "status": {"numberReady": 1}}
    assert conclusions("kubelet-dir", daemonsets=[csi])[0].fix == "set kubeletDir=/data/kubelet"


@pytest.mark.parametrize(
    ("driver", "device", "expected"),
    [
        (o.DRIVER, o.gpu("gpu-0"), "fail"),
        ("gpu.other.io", o.gpu("gpu-0"), "fail"),
        ("compute-domain.nvidia.com", {"name": "channel-0"}, "ok"),
    ],
)
def test_only_a_driver_of_gpus_is_a_conflict(driver, device, expected):
    slices = [o.resource_slice(device, driver=driver, ours=False)]
    assert result("rivals", o.snapshot(**BARE | {"slices": slices})) == expected


def fix_in_prod(name, *arguments, **facts):
    (check,) = conclusions(name, *arguments, **facts)
    return for_this_cluster(check.fix, Namespace(kubeconfig=None, context="prod"))


def test_advice_in_words_is_not_taken_for_a_command():
    slices = [o.resource_slice(o.gpu("gpu-0"), ours=False)]
    assert "--context" not in fix_in_prod("rivals", o.snapshot(**BARE | {"slices": slices}))


def test_the_command_that_releases_a_brake_is_for_the_cluster_that_was_checked():
    metadata = o.meta("draplugin-brake", "draplugin", labels={INSTANCE_LABEL: "draplugin"})
    brake = {"metadata": metadata, "data": {STATE: '{"engaged": "3 GPUs had failed"}'}}
    fix = fix_in_prod("brake", daemonsets=[daemonset("driver")], brakes=[brake])
    assert fix == "draplugin brake release -n draplugin --name draplugin-brake --context=prod"


@pytest.mark.parametrize(("running", "expected"), [(["shim"], "ok"), (["driver"], "warn"), ([], "fail")])
def test_a_node_with_claims_needs_a_shim(running, expected):
    assert result("shim", o.snapshot(claims=[o.holding("gpu-0")], our_pods=list(map(o.our_pod, running)))) == expected


def test_quotas():
    gke = DryRun("draplugin", "insufficient quota to match these scopes: [{PriorityClass In [system-node-critical]}]")
    assert result("quota", harmless_dry_run=gke) == result("pod-security", privileged_dry_run=gke) == "ok"
    assert result("quota", harmless_dry_run=gke, daemonsets=[daemonset("driver")]) == "fail"
    nearly_full = {"metadata": o.meta("q"), "spec": {}, "status": {"hard": {"pods": "10"}, "used": {"pods": "8"}}}
    (check,) = conclusions("quota", harmless_dry_run=DryRun("draplugin"), quotas=[nearly_full])
    assert check.detail == "ResourceQuota q has room for 2 more pods, and we need 3"


@pytest.mark.parametrize(("ready_for", "expected"), [(10, "ok"), (600, "fail")])
def test_an_old_pod_that_stays_beside_its_ready_replacement_points_to_the_retirer(ready_for, expected):
    new = o.our_pod("shim")
    new["metadata"]["name"] = "new-shim"
    new["status"]["conditions"][0]["lastTransitionTime"] = o.ago(ready_for)
    snapshot = o.snapshot(our_pods=[o.our_pod("driver"), o.our_pod("shim"), new])
    (check,) = conclusions("install", snapshot, daemonsets=[daemonset("driver"), daemonset("shim")])
    assert (check.result, "retirer" in check.fix) == (expected, expected == "fail")
