"""Whose pods a driver evicts, and when. tests/cluster/test_healing.py has the real controllers and policies."""

import time
from types import SimpleNamespace

import pytest

from draplugin.cluster.api import Api
from draplugin.cluster.informer import NodeCache
from draplugin.demo.node import NODE_NAME
from draplugin.driver.remediation import node_taint
from draplugin.driver.remediation.node_taint import EvictingTaint
from draplugin.gpu.fake import faults
from draplugin.names import TOLERATION_ANNOTATION
from tests.fast.helpers import QUICK, free_port, probe, says, taints
from tests.waiting import eventually

EVICT = (*QUICK, "--evict=true")


@pytest.fixture(autouse=True)
def on_a_version_that_gets_no_execute(node):
    node.api.git_version = "v1.36.2"


def add_pod(node, name, claim=None):
    pod = node.api.put("pods", {"metadata": {"namespace": "default", "name": name}, "spec": {"nodeName": NODE_NAME}})
    found = claim_object(node, claim or name)
    found["status"]["reservedFor"] = [{"resource": "pods", "name": name, "uid": pod["metadata"]["uid"]}]
    node.api.put("resourceclaims", found)


def claim_object(node, name):
    return node.api.items("resourceclaims", {"fieldSelector": f"metadata.name={name}"})[0]


def allocated(node, name, device, *, shared=False, tolerates=None, **result):
    claim = node.allocate(name, device)
    found = claim_object(node, name)
    found["metadata"] |= {} if shared else {"ownerReferences": [{"kind": "Pod", "name": name}]}
    found["metadata"] |= {"annotations": {TOLERATION_ANNOTATION: tolerates}} if tolerates else {}
    found["status"]["allocation"]["devices"]["results"][0] |= result
    node.api.put("resourceclaims", found)
    add_pod(node, name)
    return claim


def running(node, *arguments, **options):
    claim = allocated(node, *arguments, **options)
    assert node.prepare(claim).error == ""
    return claim


def pods(node):
    return {pod["metadata"]["name"] for pod in node.api.items("pods")}


def resets(node):
    """A fake GPU counts its power-on as one."""
    return sum(gpu.resets - 1 for gpu in node.hardware.read().gpus)


def node_taints(node):
    return [taint["key"] for taint in node.api.items("nodes")[0].get("spec", {}).get("taints", [])]


def test_only_the_pods_of_the_failed_gpu_go_and_not_for_degraded_unknown_or_a_cordon(node, command):
    driver = node.driver(*EVICT)
    for index, name in enumerate(["failed", "degraded", "cordoned", "unknown"]):
        running(node, name, f"gpu-{index}")
    running(node, "admin", "gpu-0", adminAccess=True)
    command("fake", "fault", "gpu-1", "thermal")
    command("fake", "fault", "gpu-3", "no-access")
    # After that fault, which shows only when a GPU is opened: a cordon has the others opened anew.
    command("gpu", "cordon", "gpu-2")
    eventually(lambda: [gpu.health for gpu in node.report().gpus][1::2] == ["Degraded", "Unknown"], "the verdicts")
    command("fake", "fault", "gpu-0", "recovery-action")
    eventually(lambda: "EvictionByGPUFailure" in str(node.api.items("events")), "the Event")
    assert pods(node) == {"degraded", "cordoned", "unknown", "admin"}
    assert "default/failed" in command("gpu", "history", "gpu-0").partition("Evicted")[2]
    # With NoExecute, Kubernetes would evict the admin's pod.
    eventually(lambda: taints(node, "gpu-0") == [("unhealthy", "recovery-action", "NoSchedule")], "the taint")
    says(driver, "evicted pod")
    assert (node_taints(node), driver.log.count("evicted pod")) == ([], 1)


def test_one_mig_instances_fault_evicts_only_its_pod(node):
    uuid = node.plug_in(1).gpus[0].uuid
    faults.partition(node.hardware, uuid, ["3g.40gb", "3g.40gb"])
    node.driver(*EVICT, gpus=1, devices=2)
    for start in (0, 4):
        running(node, f"at-{start}", f"gpu-0-mig-3g40gb-9-{start}")
    failed = node.hardware.read().gpus[0].instances[0]
    faults.raise_xid(node.hardware, uuid, 95, instance=failed.id)
    eventually(lambda: pods(node) == {f"at-{4 - failed.start}"}, "the eviction")


def test_a_claim_tolerates_a_fault_for_a_time_or_for_good_across_a_restart(node, command):
    flags = (*EVICT, "--consumable-shares=unlimited")
    driver, of_key = node.driver(*flags, gpus=1), {"key": "gpu.nvidia.com/unhealthy", "effect": "NoExecute"}
    for name, options in {
        "annotated-for-good": {"tolerates": " Forever "},
        "annotated-for-a-time": {"tolerates": "8s"},
        "for-good": {
            "tolerations": [of_key | {"operator": "Exists"}, of_key | {"value": "xid-48", "tolerationSeconds": 1}]
        },
        "for-a-time": {"tolerations": [of_key | {"value": "xid-48", "tolerationSeconds": 8}]},
        "of-another-fault": {"tolerations": [of_key | {"value": "xid-79"}]},
        "of-no-effect": {"tolerations": [{"operator": "Exists"}]},
    }.items():
        running(node, name, "gpu-0", shareID=name, **options)
    began = time.time()
    command("fake", "xid", "gpu-0", "48")
    eventually(lambda: "of-another-fault" not in pods(node), "the first eviction")
    driver.kill()
    node.driver(*flags, gpus=1)
    eventually(lambda: not {"for-a-time", "annotated-for-a-time"} <= pods(node), "a toleration to end")
    assert time.time() - began >= 8
    eventually(lambda: pods(node) == {"annotated-for-good", "for-good"}, "both to end")


def test_a_misspelt_toleration_is_refused_by_name(node):
    node.driver(*EVICT, gpus=1)
    error = node.prepare(allocated(node, "job", "gpu-0", tolerates="a while")).error
    assert f"{TOLERATION_ANNOTATION} is 'a while': use forever, or a time" in error


def test_what_polling_finds_just_after_a_start_evicts_nobody_if_it_passes(node, command):
    driver = node.driver(*EVICT, "--settle-seconds=3600", gpus=2)
    running(node, "passing", "gpu-0")
    running(node, "failed", "gpu-1")
    command("fake", "fault", "gpu-0", "failing-queries")
    eventually(lambda: taints(node, "gpu-0") == [("unhealthy", "failing-queries", "NoSchedule")], "the fault")
    command("fake", "repair", "gpu-0")
    says(driver, "gpu-0 is Unhealthy: repaired")
    command("fake", "xid", "gpu-1", "48")
    eventually(lambda: "NoExecute" in str(taints(node, "gpu-1")), "the eviction")
    assert (pods(node), taints(node, "gpu-0")[0][2]) == ({"passing"}, "NoSchedule")


def test_the_node_is_tainted_until_a_shared_claim_has_moved_and_replacements_are_evicted_ever_later(node, command):
    node.api.put("nodes", {"metadata": {"name": NODE_NAME}, "spec": {"taints": [{"key": "theirs"}]}})
    node.driver(*EVICT, gpus=1)
    claim, evicted_at = running(node, "shared", "gpu-0", shared=True), []
    command("fake", "xid", "gpu-0", "48")
    for number in range(3):
        eventually(lambda: not pods(node), "the eviction")
        evicted_at.append(time.time())
        assert (node_taints(node), taints(node, "gpu-0")[0][2]) == (["theirs", "gpu.nvidia.com/evicting"], "NoSchedule")
        add_pod(node, f"tolerates-the-nodes-taint-{number}", "shared")
    assert evicted_at[2] - evicted_at[0] > 10
    node.unprepare(claim)
    node.api.put("resourceclaims", claim_object(node, "shared") | {"status": {}})
    eventually(lambda: node_taints(node) == ["theirs"], "the taint to go")


def test_the_nodes_taint_outlives_no_driver(node, command):
    driver = node.driver(*EVICT, gpus=1)
    node.shim("--patience=2")
    claim = running(node, "shared", "gpu-0", shared=True)
    command("fake", "xid", "gpu-0", "48")
    eventually(lambda: node_taints(node) and not pods(node), "the taint")
    driver.kill()
    eventually(lambda: not node_taints(node), "the shim to remove it")

    node.unprepare(claim)
    left = {"taints": [{"key": "gpu.nvidia.com/evicting", "effect": "NoSchedule"}]}
    node.api.put("nodes", {"metadata": {"name": NODE_NAME}, "spec": left})
    node.driver(*EVICT, gpus=1)
    eventually(lambda: not node_taints(node), "the next driver to remove it")


def test_pods_are_evicted_without_the_nodes_taint_if_that_is_refused(node, command):
    driver = node.driver(*EVICT, gpus=1)
    running(node, "shared", "gpu-0", shared=True)
    node.api.interfere = lambda method, path: 403 if method == "PATCH" and "/nodes/" in path else None
    command("fake", "xid", "gpu-0", "48")
    eventually(lambda: not pods(node), "the eviction")
    says(driver, "cannot taint the node")


def test_the_nodes_taint_expires_and_is_not_set_again_at_once(node, monkeypatch):
    cache = NodeCache(api=Api(node.kubeconfig), node_name=NODE_NAME)
    node.paths.create()
    taint = EvictingTaint(settings=SimpleNamespace(paths=node.paths, node_name=NODE_NAME), cache=cache)
    assert (taint.ensure(), taint.has_expired(), node_taints(node)) == (False, False, ["gpu.nvidia.com/evicting"])
    monkeypatch.setattr(node_taint, "LONGEST_SECONDS", 0)
    assert taint.has_expired()
    taint.remove()
    assert (taint.ensure(), node_taints(node)) == (True, [])


def test_a_dry_run_says_what_it_would_do_and_does_none_of_it(node, command):
    port = free_port()
    node.driver(*QUICK, "--dry-run=true", f"--metrics-port={port}", gpus=2)
    running(node, "job", "gpu-0")
    for gpu in ("gpu-0", "gpu-1"):
        command("fake", "xid", gpu, "48")
    wanted = ["would evict pod default/job, and reset it once it is free", "would reset it once it is free"]
    eventually(lambda: [gpu.reason.rpartition("dry run: ")[2] for gpu in node.report().gpus] == wanted, "the remarks")
    about = [event["involvedObject"]["name"] for event in node.api.items("events") if "DryRun" in event["reason"]]
    assert "job" in about
    assert 'draplugin_dry_run_actions_total{action="evict",gpu="gpu-0"} 1.0' in probe(port, "/metrics")[1]
    assert "DryRun" in command("gpu", "history", "gpu-1")
    assert (pods(node), resets(node)) == ({"job"}, 0)
    assert taints(node, "gpu-1") == [("unhealthy", "xid-48", "NoSchedule")]


def test_with_a_brake_that_cannot_be_asked_nothing_is_evicted_reset_or_tainted_no_execute(node, command):
    node.driver(*EVICT, "--auto-reset=true", "--brake=nowhere/brake", gpus=2)
    running(node, "job", "gpu-0")
    for gpu in ("gpu-0", "gpu-1"):
        command("fake", "xid", gpu, "119")
    eventually(lambda: all("waits for the fleet's brake" in gpu.reason for gpu in node.report().gpus), "the remarks")
    assert (pods(node), resets(node)) == ({"job"}, 0)
    assert taints(node, "gpu-1") == [("unhealthy", "xid-119", "NoSchedule")]
    assert "done" in command("gpu", "reset", "gpu-1")


def test_a_pending_remap_evicts_nobody_and_is_reset_when_the_gpu_is_next_free(node, command):
    node.driver(*EVICT, "--auto-reset=true", gpus=2)
    claim = running(node, "job", "gpu-0")
    command("fake", "fault", "gpu-0", "remap-pending")
    eventually(lambda: list(node.offered()) == ["gpu-1"], "the GPU to be kept from the next claim")
    assert (pods(node), resets(node)) == ({"job"}, 0)
    node.unprepare(claim)
    eventually(lambda: resets(node) == 1 and len(node.offered()) == 2, "the reset")


def test_a_pending_remap_does_not_withhold_a_gpu_whose_monitor_would_never_leave(node, command):
    node.driver(*EVICT, "--auto-reset=true", gpus=1)
    running(node, "admin", "gpu-0", adminAccess=True)
    command("fake", "fault", "gpu-0", "remap-pending")
    eventually(lambda: "no controller replaces its pods" in node.report().gpus[0].reason, "the reason")
    eventually(lambda: node.offered() and "not offered" not in node.report().gpus[0].reason, "the GPU to be offered")


def test_a_monitor_that_does_not_go_is_resumed_and_fails_the_reset(node, command):
    label = "nvidia.com/gpu.deploy.dcgm"
    node.api.put("nodes", {"metadata": {"name": NODE_NAME, "labels": {label: "true"}}})
    spec = {"nodeName": NODE_NAME, "nodeSelector": {label: "true"}}
    node.api.put("pods", {"metadata": {"namespace": "default", "name": "dcgm"}, "spec": spec})
    node.driver(*EVICT, "--auto-reset=true", "--patience=0", gpus=1)
    command("fake", "xid", "gpu-0", "119")
    eventually(lambda: "dcgm has yet to let go of it; reboot the node" in node.report().gpus[0].reason, "the verdict")
    eventually(lambda: node.api.items("nodes")[0]["metadata"]["labels"][label] == "true", "the label")
    assert resets(node) == 0


def test_a_budget_keeps_only_a_pod_that_can_run_and_the_verdict_says_so(node, command):
    node.driver(*EVICT, gpus=3)
    node.api.interfere = lambda method, path: 429 if path.endswith("/eviction") else None
    for index, name in enumerate(["shared", "unready", "dead"]):
        running(node, name, f"gpu-{index}", shared=name == "shared")
        command("fake", "xid", f"gpu-{index}", "48")
    eventually(lambda: node_taints(node), "the taint")
    eventually(lambda: all("PodDisruptionBudget" in gpu.reason for gpu in node.report().gpus), "the remarks")
    eventually(lambda: not node_taints(node), "the taint to go, since the claim cannot move")
    eventually(lambda: "GPUEvictionWaits" in str(node.api.items("events")), "the Event")
    (unready,) = node.api.items("pods", {"fieldSelector": "metadata.name=unready"})
    node.api.put("pods", unready | {"status": {"conditions": [{"type": "Ready", "status": "False"}]}})
    command("fake", "xid", "gpu-2", "95")
    eventually(lambda: pods(node) == {"shared"}, "the evictions")
