"""Rollouts that meet a node on which the old pod is not Ready."""

import json

import pytest

from tests.cluster.install import NAMESPACE, Install, is_ready
from tests.cluster.workloads import on
from tests.waiting import eventually

PARTS = ("driver", "shim")


def names(install):
    pods = (pod["metadata"] for part in PARTS for pod in install.pods(part))
    return {pod["name"] for pod in pods if "deletionTimestamp" not in pod}


def refused_deletions(cluster):
    events = cluster.items(f"/api/v1/namespaces/{NAMESPACE}/events?fieldSelector=reason%3DFailedDelete")
    return str([event["message"] for event in events])


def controller_may_delete(cluster, name):
    account = "--as=system:serviceaccount:kube-system:daemon-set-controller"
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name}?dryRun=All"
    answer = cluster.attempt("kubectl", "delete", account, "--raw", path)[1]
    assert "only one that works" in answer or '"kind":"Pod"' in answer, answer
    return "only one that works" not in answer


def test_a_bad_tag_and_a_reboot_leave_the_working_pods_and_a_dead_node_halts_no_good_rollout(cluster, chart, workloads):
    with cluster.another_node() as node2:
        there = Install(cluster, node2)
        chart.install("fakeGpus.count=2")
        there.wait_until_ready()
        working, pod = names(there), workloads.running(**on(node2))
        chart.upgrade("fakeGpus.count=2", "image.tag=typo", "shim.image.tag=typo")

        def until_the_controller_has_tried():
            node2.wait_until_missed()
            eventually(lambda: all(name in refused_deletions(cluster) for name in working), "the refusals")

        node2.reboot(while_off=until_the_controller_has_tried)
        eventually(lambda: all(there.pids(part) for part in PARTS), "the old pods to run again")
        pod.delete().goes()
        workloads.running(**on(node2)).delete().goes()
        assert working <= names(there)

        node2.stop("kubelet")
        node2.wait_until_missed()
        before = names(chart)
        chart.upgrade("fakeGpus.count=2", "logFormat=json")
        eventually(lambda: names(chart).isdisjoint(before) and names(there).isdisjoint(working), "the rollout")
        node2.start("kubelet")
        for each in (chart, there):
            each.wait_until_ready()


@pytest.mark.repeat
def test_one_crash_in_a_bad_rollout_costs_no_pod_and_a_paused_driver_can_still_be_replaced(cluster, chart, workloads):
    chart.install()
    working = names(chart)
    chart.upgrade("image.tag=typo", "shim.image.tag=typo")
    eventually(lambda: len(names(chart)) == 4, "the pods that cannot start")
    # The controller decides from its cache, so its request can arrive when a crashed pod is Ready again.
    eventually(lambda: not any(controller_may_delete(cluster, name) for name in working), "the Ready pods' protection")
    chart.signal("KILL", *PARTS)
    eventually(lambda: all(name in refused_deletions(cluster) for name in working), "the refusals")
    workloads.running().delete().goes()
    chart.helm("rollback", "draplugin")
    chart.wait_until_ready()
    assert names(chart) == working
    eventually(lambda: all(controller_may_delete(cluster, name) for name in working), "the protection to end")

    chart.on_node("gpu", "pause")
    eventually(lambda: not is_ready(chart.pods("driver")[0]), "the driver to be unready")
    assert not controller_may_delete(cluster, chart.pods("driver")[0]["metadata"]["name"])
    chart.upgrade("logFormat=json")
    eventually(lambda: names(chart).isdisjoint(working), "both pods to be replaced", seconds=240)
    chart.on_node("gpu", "resume")
    chart.wait_until_ready()


def test_a_bad_rollout_costs_no_pod_with_the_retirer_down_or_after_an_uninstall(cluster, chart, workloads):
    chart.install()
    working, pod = names(chart), workloads.running()
    eventually(lambda: all(controller_may_delete(cluster, name) for name in working), "pods at rest to be free to go")
    retirer = eventually(lambda: chart.pids("retire .*"), "the retirer")
    cluster.run("kill", "-STOP", *retirer)
    chart.upgrade("image.tag=typo", "shim.image.tag=typo")
    eventually(lambda: not any(controller_may_delete(cluster, name) for name in working), "the Ready pods' protection")
    cluster.run("kill", "-CONT", *retirer)

    chart.uninstall()
    (shim,) = working & names(chart)
    cluster.reboot()
    pod.delete().goes()
    eventually(lambda: shim in refused_deletions(cluster), "the refusal")
    chart.wait_until_nothing_is_left()


def test_the_retirer_may_mark_only_our_pods(cluster, install):
    def patch(part, body):
        name = install.pods(part)[0]["metadata"]["name"]
        account = f"--as=system:serviceaccount:{NAMESPACE}:draplugin-retirer"
        options = ("--subresource=status", "--dry-run=server", account, f"--patch={json.dumps(body)}")
        return cluster.attempt("kubectl", "-n", NAMESPACE, "patch", "pod", name, *options)[1]

    # kubectl reads a pod before it patches it, which the retirer has no need to.
    cluster.run("kubectl", "-n", NAMESPACE, "create", "role", "read", "--verb=get", "--resource=pods,pods/status")
    binding = ("rolebinding", "read", "--role=read", f"--serviceaccount={NAMESPACE}:draplugin-retirer")
    cluster.run("kubectl", "-n", NAMESPACE, "create", *binding)
    mark = {"status": {"conditions": [{"type": "draplugin/Replaceable", "status": "True"}]}}
    eventually(lambda: "patched" in patch("shim", mark), "a mark to be allowed")
    eventually(lambda: "only write the status of its release" in patch("retirer", mark), "the policy")
    assert "may not change labels" in patch("shim", {"metadata": {"labels": {"a": "b"}}})
    cluster.run("kubectl", "-n", NAMESPACE, "delete", "role/read", "rolebinding/read")
