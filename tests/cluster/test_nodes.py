"""What shows only with more than one node."""

import pytest

from tests.cluster.asking import ask
from tests.cluster.install import Install
from tests.cluster.workloads import on
from tests.waiting import eventually


@pytest.mark.repeat
def test_a_reboot_ends_a_fault_and_after_an_uninstall_each_node_is_asked(cluster, chart, workloads):
    with cluster.another_node() as node2:
        there = Install(cluster, node2)
        chart.install("fakeGpus.count=2", "health.settleSeconds=0")
        there.wait_until_ready()
        status, body = ask(cluster, "selftest")
        assert (status, [row["node"] for row in body["gpus"]]) == (0, ["node1", "node1", "node2", "node2"])
        pod = workloads.running(workloads.only("gpu-0"), **on(node2))
        there.on_node("fake", "xid", "gpu-1", "119")
        eventually(lambda: there.offered() == ["gpu-0"], "the fault")

        node2.reboot(while_off=node2.wait_until_missed)
        eventually(lambda: there.offered() == ["gpu-0", "gpu-1"], "the new boot ID to end the fault")
        pod.wait_for(lambda: cluster.attempt("kubectl", "exec", pod.name, "--", "ls", "/dev/nvidia0")[0] == 0, "again")

        # The retirer is on the first node, and asks the second's shim over the pod network.
        cluster.run("kubectl", "cordon", node2.name)
        cluster.run("kubectl", "delete", "pods", "-n=draplugin", "-l=app.kubernetes.io/component=retirer")
        chart.uninstall()
        chart.says("retirer", "on node2, these claims are not released yet")
        pod.delete().goes()
        there.wait_until_nothing_is_left()
