"""The steps of kubernetes/kubernetes#129402, with another vendor's driver, and then `draplugin rescue`."""

import pytest

from tests.foreign_plugin import example_driver
from tests.harness import images
from tests.waiting import eventually

DRIVER = "gpu.example.com"
RESCUE = ["draplugin", "rescue", f"--driver-name={DRIVER}", f"--image={images.DRIVER}"]


def rescuers(cluster):
    label = "?labelSelector=app.kubernetes.io/component%3Drescue"
    return cluster.items(f"/apis/batch/v1/jobs{label}") + cluster.items(f"/api/v1/pods{label}")


@pytest.mark.parametrize("by", ["command", pytest.param("manifest", marks=pytest.mark.repeat)])
def test_rescue_frees_stuck_pods_and_removes_itself_after_the_last(cluster, workloads, by):
    with example_driver(cluster, DRIVER):
        claim = workloads.template(workloads.request(device_class=DRIVER))
        stuck, running = workloads.running(claim), workloads.running(claim)
        if by == "command":
            status, output = cluster.attempt(*RESCUE)
            assert (status, f"{DRIVER} is alive on node node1" in output) == (1, True)
    stuck.delete()
    eventually(lambda: any(f'/{stuck.name}"' in line for line in workloads.failed_calls()), "the pod to stick")

    if by == "command":
        output = cluster.run(*RESCUE)
        assert f"released claim default/{stuck.name}" in output
        assert "cannot be undone" in output
        assert "stays until the node's last claim is released" in output
    else:
        cluster.run("kubectl", "apply", "-f", "-", input=cluster.run(*RESCUE, "--print", "--node=node1"))
    stuck.goes()
    assert rescuers(cluster)
    running.delete().goes()
    eventually(lambda: not rescuers(cluster), "the Job to remove itself")
    assert list(cluster.path(f"{cluster.kubelet_dir}/plugins/{DRIVER}/draplugin/run").iterdir()) == []
