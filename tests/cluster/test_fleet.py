"""What a platform engineer sets: node groups, the values that every chart has, and the check of configs."""

import json
import re

import pytest

from draplugin.claims.model import AllocatedDevice
from draplugin.cluster.claims import Allocation, Config
from draplugin.driver.prepare.config import configured
from draplugin.errors import Problem
from tests.chart.test_usual_values import USUAL
from tests.cluster.asking import ask, checks, with_result
from tests.cluster.install import NAMESPACE
from tests.fast.driver.configs import CONFIGS, mps
from tests.fast.driver.test_metadata import in_both_versions
from tests.harness import tools
from tests.harness.cluster import ApiFailure
from tests.waiting import eventually

pytestmark = pytest.mark.gates(since=34)
METADATA = "/var/run/kubernetes.io/dra-device-attributes"
RECIPE = re.search(r"```yaml\n(.*?)```", (tools.REPO / "docs/node-groups.md").read_text(), re.DOTALL)[1]


def config(parameters, *requests):
    return [{"requests": requests, "opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]


def refusal(cluster, path, spec):
    try:
        cluster.request("POST", f"{path}?dryRun=All", {"metadata": {"name": "tried"}, "spec": spec})
    except ApiFailure as failure:
        return re.search('would refuse this config: [^"]*', str(failure))[0]
    return None


def drivers_refusal(parameters, device):
    try:
        configured(Allocation((AllocatedDevice("gpu", device),), (Config(parameters, ("gpu",)),)))
    except Problem as problem:
        return str(problem)
    return None


def check_configs(cluster, workloads):
    """With MPS on, and mistakes denied."""
    claims, classes = workloads.claims_path, f"/apis/{cluster.resource_api}/deviceclasses"
    verdicts = []
    for parameters in CONFIGS:
        for device_class, device in (("gpu.nvidia.com", "gpu-0"), ("mig.nvidia.com", "gpu-0-mig-1g10gb-19-0")):
            devices = {"requests": [workloads.request(device_class=device_class)], "config": config(parameters, "gpu")}
            verdicts.append(
                (parameters, refusal(cluster, claims, {"devices": devices}), drivers_refusal(parameters, device))
            )
    assert [each for each in verdicts if bool(each[1]) != bool(each[2])] == []
    assert 20 < sum(not each[1] for each in verdicts) < len(verdicts) / 2

    misspelt, expected = config(mps(multiuser=True)), "the field multiuser is unknown"
    template = {"spec": {"devices": {"requests": [workloads.request()], "config": misspelt}}}
    assert expected in refusal(cluster, claims.replace("resourceclaims", "resourceclaimtemplates"), template)
    assert expected in refusal(cluster, classes, {"config": [{"opaque": misspelt[0]["opaque"]}]})
    assert not refusal(cluster, classes, {"config": [{"opaque": misspelt[0]["opaque"] | {"driver": "other.example"}}]})


def test_a_mistake_in_a_config_is_a_warning_or_a_refusal_and_never_blocks_a_deletion(cluster, chart, workloads):
    chart.install("fakeGpus.count=1")
    opaque = config(mps())[0]["opaque"]
    manifest = {"apiVersion": cluster.resource_api, "kind": "DeviceClass", "metadata": {"name": "old"}}
    status, output = cluster.attempt(
        "kubectl", "apply", "-f-", input=json.dumps(manifest | {"spec": {"config": [{"opaque": opaque}]}})
    )
    assert (status, bool(re.search("Warning: .*the strategy MPS needs the chart value mps.enabled", output))) == (
        0,
        True,
    )
    classes = f"/apis/{cluster.resource_api}/deviceclasses"
    cluster.request("PATCH", f"{classes}/old", {"spec": {"config": [{"opaque": opaque | {"parameters": {}}}]}})
    claim = workloads.claim(config=config(mps(multiuser=True)))

    # The policy alone is enough here, and the pods need no rollout.
    policy = chart.helm(
        "template",
        "draplugin",
        "charts/draplugin",
        "-s",
        "templates/config-policy.yaml",
        *chart.values("mps.enabled=true", "admissionPolicy.configMistakes=Deny"),
    )
    cluster.run("kubectl", "apply", "-f-", input=policy)
    tried = ({"config": [{"opaque": opaque | {"parameters": each}}]} for each in ({}, mps()))
    wrong, right = tried
    eventually(lambda: refusal(cluster, classes, wrong) and not refusal(cluster, classes, right), "the new policy")
    check_configs(cluster, workloads)

    pod = workloads.create(claim)
    pod.wait_for(lambda: "'sharing.mpsConfig.multiuser' is unknown" in str(pod.events()), "to be refused")
    pod.delete().goes()
    cluster.run("kubectl", "delete", "resourceclaim", claim["resourceClaimName"])
    cluster.run("kubectl", "label", "deviceclass/old", "still=editable")
    cluster.run("kubectl", "delete", "deviceclass/old")


@pytest.mark.repeat
def test_a_node_follows_its_labels_and_the_commands_work_with_every_usual_value(cluster, chart, workloads, tmp_path):
    (values := tmp_path / "values.yaml").write_text(USUAL + RECIPE)
    chart.helm(
        "install",
        "draplugin",
        "charts/draplugin",
        "--create-namespace",
        "-f",
        values,
        *chart.values("fakeGpus.count=3"),
    )
    chart.wait_until_ready()
    processes = chart.pids("driver")

    def move_to(pool):
        cluster.run("kubectl", "label", "node", cluster.name, f"pool={pool}", "--overwrite")
        eventually(lambda: f'"nodeGroup": "{pool}"'.replace('"', '\\"') in json.dumps(chart.slices()), pool)

    try:
        move_to("notebooks")
        eventually(lambda: all(each.get("allowMultipleAllocations") for each in chart.devices().values()), "shares")
        share = workloads.running(workloads.template(workloads.request(capacity={"requests": {"memory": "8Gi"}})))
        assert share.run("echo get_default_device_pinned_mem_limit 0 | nvidia-cuda-mps-control") == "8192M"
        metadata = in_both_versions(
            share.run(f"cat {METADATA}/resourceclaimtemplates/c0/gpu/gpu.nvidia.com-metadata.json")
        )
        ((device,),) = (request["devices"] for request in metadata["requests"])
        assert (metadata["podClaimName"], device["attributes"]) == (
            "c0",
            chart.devices()[share.devices()[0]]["attributes"],
        )

        move_to("inference")
        instance = workloads.running(workloads.claim(workloads.request(device_class="mig.nvidia.com")))
        assert instance.run(f"ls {METADATA}/resourceclaims") == instance.claims()[0]["metadata"]["name"]
        assert not instance.devices()[0].startswith(("gpu-0", share.devices()[0]))
        assert share.run("echo get_default_device_pinned_mem_limit 0 | nvidia-cuda-mps-control") == "8192M"
        assert re.search(r"node1 +inference +yes +Ready +Ready", cluster.attempt("draplugin", "status")[1])

        move_to("staging")
        share.delete().goes()
        instance.delete().goes()
        eventually(
            lambda: [d["attributes"]["productName"]["string"] for d in chart.devices().values()] == ["NVIDIA L4"] * 2,
            "L4s",
        )
        assert chart.pids("driver") == processes
        assert (ask(cluster, "status")[0], ask(cluster, "status", "--node", cluster.name)[0]) == (0, 0)
        assert not with_result(checks(cluster)[1], "fail")
        assert "now the active driver" not in chart.log("driver")
        assert (
            cluster.run("kubectl", "exec", "-n", NAMESPACE, "daemonset/gpus-driver", "--", "printenv", "SITE")
            == "1: $x\n"
        )
        pod = workloads.running()
        chart.uninstall()
        assert "NetworkPolicy/gpus-retirer" in chart.objects()
        assert pod.name in cluster.attempt("draplugin", "uninstall")[1]
        pod.delete().goes()
        chart.wait_until_nothing_is_left()
    finally:
        cluster.run("kubectl", "label", "node", cluster.name, "pool-")
