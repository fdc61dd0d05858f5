"""The slice's annotation tells `status` the model of a GPU that has left the slice, and since when."""

from draplugin.ops.status.nodes import node_statuses
from tests.fast import objects as o
from tests.fast.helpers import QUICK, mode_becomes, says
from tests.waiting import eventually


def gpus(node):
    """From the annotation alone, as on a cluster with no device taints."""
    slices = [each | {"spec": each["spec"] | {"devices": []}} for each in node.api.items("resourceslices")]
    (status,) = node_statuses(o.snapshot(nodes=[o.node("demo-node")], slices=slices, our_pods=[]), o.DRIVER)
    return status.gpus


def test_the_model_and_the_times_are_written_once_and_outlast_the_driver(node, command):
    driver = node.driver(*QUICK, gpus=3)
    command("fake", "xid", "gpu-0", "79")
    command("gpu", "cordon", "gpu-1")
    eventually(lambda: [gpu.state for gpu in gpus(node)][:2] == ["Failed", "Cordoned"], "both to be published")
    failed, cordoned, well = gpus(node)
    assert {gpu.product for gpu in gpus(node)} == {"NVIDIA H100 80GB HBM3"}
    assert (bool(failed.health_since), bool(cordoned.state_since), well.health_since) == (True, True, None)

    driver.kill()
    says(node.start("serve", "--fake-gpus=3", *QUICK), "mode is Partial")
    command("gpu", "cordon", "gpu-2")
    mode_becomes(node, "Partial")
    eventually(lambda: gpus(node)[2].state == "Cordoned", "the new driver to publish")
    assert [gpu.state_since for gpu in gpus(node)[:2]] == [failed.state_since, cordoned.state_since]
