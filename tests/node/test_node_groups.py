"""A driver process follows its node from one group to another."""

import json

from draplugin.demo.node import NODE_NAME
from tests.fast.helpers import QUICK, exits, mode_becomes, says
from tests.waiting import eventually

GROUPS = [
    {"name": "shared", "nodeSelector": {"pool": "a", "zone": "1"}, "flags": {"consumable-shares": "2"}},
    {"name": "fewer", "nodeSelector": {"pool": "a"}, "flags": {"exclude-gpus": "0,1"}},
    {"name": "other", "nodeSelector": {"pool": "b"}, "flags": {"fake-gpus": "1", "fake-model": "l4"}},
]
FLAGS = (f"--node-groups={json.dumps(GROUPS)}", *QUICK)


def label(node, **labels):
    (found,) = node.api.items("nodes")
    found["metadata"]["labels"] = labels
    node.api.put("nodes", found)


def becomes(node, group, *devices):
    def now():
        notes = (
            each["metadata"].get("annotations", {}).get("draplugin/node") for each in node.api.items("resourceslices")
        )
        return [json.loads(note).get("nodeGroup") for note in notes if note], sorted(node.offered())

    eventually(lambda: now() == ([group], list(devices)), f"group {group} with {devices}")


def test_the_first_match_wins_and_a_gpu_goes_only_after_its_claim_even_across_a_restart(node):
    label(node, pool="a", zone="1")
    driver = node.driver(*FLAGS, gpus=3)
    becomes(node, "shared", "gpu-0", "gpu-1", "gpu-2")
    assert node.offered()["gpu-0"]["allowMultipleAllocations"]
    claim = node.running("job", "gpu-0")
    spec = node.spec(claim)

    label(node, pool="a")
    becomes(node, "fewer", "gpu-2")
    assert "allowMultipleAllocations" not in node.offered()["gpu-2"]
    assert (node.prepare(claim).error, node.spec(claim)) == ("", spec)
    driver.kill()
    node.driver(*FLAGS, gpus=3, devices=1)
    assert (node.prepare(claim).error, node.spec(claim)) == ("", spec)
    node.unprepare(claim)
    eventually(lambda: [gpu.name for gpu in node.report().gpus] == ["gpu-2"], "the excluded GPUs to be left alone")

    label(node, pool="b")
    becomes(node, "other", "gpu-0")
    assert [gpu.product for gpu in mode_becomes(node, "Normal").gpus] == ["NVIDIA L4"]
    label(node)
    becomes(node, None, "gpu-0", "gpu-1", "gpu-2")
    mode_becomes(node, "Normal")


def test_a_driver_that_cannot_see_its_node_goes_on_in_the_last_group_or_else_waits(node):
    node.api.remove("nodes", {"metadata": {"name": NODE_NAME}})
    driver = node.start("serve", "--fake-gpus=3", *FLAGS)
    says(driver, "registered with")
    assert not node.paths.fake_hardware.exists()
    node.api.put("nodes", {"metadata": {"name": NODE_NAME, "labels": {"pool": "b"}}})
    becomes(node, "other", "gpu-0")
    driver.kill()
    node.api.remove("nodes", {"metadata": {"name": NODE_NAME}})
    says(node.start("serve", "--fake-gpus=3", *FLAGS), "found 1 GPUs")


def test_a_mistake_in_any_group_is_named_at_the_start(node):
    mistakes = {
        "in node group a, argument --evict: 'maybe' is not true or false": {"flags": {"evict": "maybe"}},
        "in node group a, --node-name is not a flag that a group can set": {"flags": {"node-name": "x"}},
        "unknown field `flag`": {"flag": {}},
    }
    for message, fields in mistakes.items():
        driver = node.start("serve", f"--node-groups={json.dumps([{'name': 'a', 'nodeSelector': {}} | fields])}")
        assert (exits(driver) > 0, message in driver.log) == (True, True)


def test_fake_gpus_serve_no_extended_resource_where_another_group_has_real_ones(node):
    node.driver('--node-groups=[{"name": "real", "nodeSelector": {"a": "b"}, "flags": {"fake-gpus": "0"}}]', gpus=1)
    assert node.offered()["gpu-0"]["attributes"]["noExtendedResources"] == {"string": "fake"}
