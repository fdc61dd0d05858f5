"""The steps of kubernetes/kubernetes#129402, with another vendor's driver, and then `draplugin rescue`."""

from contextlib import contextmanager

import pytest

from tests.harness import images
from tests.waiting import eventually

DRIVER = "gpu.example.com"
RESCUE = ["draplugin", "rescue", f"--driver-name={DRIVER}", f"--image={images.DRIVER}"]


@contextmanager
def example_driver(cluster):
    api = f"/apis/{cluster.resource_api}"
    devices = [{"name": f"gpu-{n}"} | ({"basic": {}} if cluster.minor == 32 else {}) for n in range(2)]
    pool = {"name": "node1", "generation": 1, "resourceSliceCount": 1}
    socket = f"{cluster.kubelet_dir}/plugins_registry/example.sock"
    with cluster.background("python", "-m", "tests.foreign_plugin", socket, DRIVER) as log:
        eventually(lambda: "registered" in log.read_text(), "the example driver to register")
        selector = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
        cluster.request(
            "POST", f"{api}/deviceclasses", {"metadata": {"name": DRIVER}, "spec": {"selectors": [selector]}}
        )
        spec = {"driver": DRIVER, "nodeName": "node1", "pool": pool, "devices": devices}
        cluster.request("POST", f"{api}/resourceslices", {"metadata": {"name": "example"}, "spec": spec})
        yield
    cluster.request("DELETE", f"{api}/deviceclasses/{DRIVER}")
    cluster.request("DELETE", f"{api}/resourceslices/example")


def rescuers(cluster):
    label = "?labelSelector=app.kubernetes.io/component%3Drescue"
    return cluster.items(f"/apis/batch/v1/jobs{label}") + cluster.items(f"/api/v1/pods{label}")


@pytest.mark.parametrize("by", ["command", "manifest"])
def test_rescue_frees_stuck_pods_and_removes_itself_after_the_last(cluster, workloads, by):
    with example_driver(cluster):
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
