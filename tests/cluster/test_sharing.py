"""The files under examples/, applied as they are but for the image, with the real scheduler allocating."""

import json
from contextlib import contextmanager

import pytest

from tests.cluster.asking import ask
from tests.cluster.workloads import Pod
from tests.fast.driver.test_config import gpu_config
from tests.foreign_plugin import example_driver
from tests.harness import images, tools
from tests.waiting import eventually

pytestmark = pytest.mark.gates(since=34)


@contextmanager
def example(workloads, name, image=images.BUSYBOX):
    """Its pods, running; afterwards they have gone."""
    cluster = workloads.cluster
    manifest = (tools.REPO / f"examples/{name}.yaml").read_text().replace("debian:13-slim", image)
    # A new namespace takes no pod until it has its service account.
    eventually(lambda: cluster.attempt("kubectl", "apply", "-f", "-", input=manifest)[0] == 0, "the example to apply")
    items = json.loads(cluster.run("kubectl", "get", "-f", "-", "-o=json", input=manifest))
    metadata = [item["metadata"] for item in items.get("items", [items]) if item["kind"] == "Pod"]
    pods = [Pod(workloads, each["name"], each["namespace"]).wait_until_running() for each in metadata]
    yield pods
    for pod in pods:
        pod.delete()
    for pod in pods:
        pod.goes()
    cluster.run("kubectl", "delete", "--wait=false", "--ignore-not-found", "-f", "-", input=manifest)


def instances(install):
    return sorted(each.profile for gpu in install.hardware.read().gpus for each in gpu.instances)


def mig_request(workloads, profile, **more):
    where = f"device.attributes['gpu.nvidia.com'].profile == '{profile}'"
    return workloads.template(workloads.request(device_class="mig.nvidia.com", where=where, **more))


def test_static_mig_time_slicing_extended_resources_and_a_monitor_work_side_by_side(chart, workloads):
    chart.install("fakeGpus.count=3")
    chart.on_node("fake", "mig", "gpu-0", "1g.10gb", "1g.10gb")
    with (
        example(workloads, "static-mig") as (mig,),
        example(workloads, "time-slicing") as sliced,
        example(workloads, "extended-resource") as (legacy,),
    ):
        assert mig.run("ls /dev/nvidia-caps").split() == ["nvidia-cap12", "nvidia-cap13"]
        assert mig.run("nvidia-smi -L").count("MIG Device") == 1
        assert sliced[0].gpu_nodes() == sliced[1].gpu_nodes() != legacy.gpu_nodes() != []
        with example(workloads, "admin-access") as (monitor,):
            assert monitor.gpu_nodes() == ["nvidia1", "nvidia2"]
            legacy.delete().goes()
            workloads.running().delete().goes()
        assert list(chart.hardware.time_slices().values()) == [3]
    eventually(lambda: not chart.hardware.time_slices(), "the time slice to be undone")
    assert instances(chart) == [19, 19]


def test_dynamic_mig_with_faults_and_an_uninstall(cluster, chart, workloads):
    chart.install("fakeGpus.count=2", "dynamicMig=true")
    with example(workloads, "dynamic-mig") as (pod,):
        assert (instances(chart), pod.run("nvidia-smi -L").count("MIG Device")) == ([9, 19], 2)
        (taken,) = {device.partition("-mig-")[0] for device in pod.devices()}
        whole = workloads.running()
        assert whole.devices() != [taken]
        for claim in (workloads.template(), mig_request(workloads, "7g.80gb")):
            waiting = workloads.create(claim)
            eventually(lambda: "cannot allocate all claims" in str(waiting.events()), "no room")  # noqa: B023
            waiting.delete().goes()
        with example(workloads, "admin-access-dynamic-mig") as (monitor,):
            assert monitor.gpu_nodes() == ["nvidia0", "nvidia1"]
            flags = ("-o=json", "-l", "kubernetes.io/hostname in (node1)")
            body = json.loads(cluster.run("draplugin", "status", *flags))
            (node,), (totals,) = body["nodes"], body["totals"]
            assert (totals["gpus"]["used"], [each["instances"]["used"] for each in totals["mig"]]) == (2, [1, 1])
            assert all(holder["since"] for gpu in node["gpus"] for holder in gpu["holders"])
            assert "is not a label selector" in cluster.attempt("draplugin", "status", "-l", "a in b")[1]
            assert {gpu["name"] for gpu in node["gpus"] if gpu["holders"]} == {
                *pod.devices(),
                *whole.devices(),
                *monitor.devices(),
            }
            assert {gpu["parent"] or gpu["name"] for gpu in node["gpus"]} == {"gpu-0", "gpu-1"}
        large = next(device for device in pod.devices() if "3g40gb" in device)
        (number,) = (each.id for gpu in chart.hardware.read().gpus for each in gpu.instances if each.profile == 9)
        chart.on_node("fake", "xid", taken, "119", f"--instance={number}")
        eventually(lambda: chart.tainted() == [large], "the one instance to be tainted")
        eventually(lambda: f"{large} (GPU-" in str(pod.events()), "the pod's Event")
    eventually(lambda: not instances(chart) and not chart.tainted(), "the instances and the fault to go")
    workloads.running().delete().goes()

    # A new driver remembers no write, so it rests only if it spells everything as the server does.
    pod, slices = workloads.running(mig_request(workloads, "7g.80gb")), chart.slices()
    chart.restart("driver")
    chart.wait_until_ready()
    assert "published" not in chart.current_log("driver")
    assert chart.slices() == slices

    chart.helm("uninstall", "draplugin")
    chart.says("driver", "for a pod that still runs")
    eventually(lambda: not chart.slices(), "the slices to go")
    assert instances(chart) == [0]
    whole.delete().goes()
    pod.delete().goes()
    chart.wait_until_nothing_is_left()
    assert not any(gpu.mig_mode for gpu in chart.hardware.read().gpus)


@pytest.mark.repeat
def test_what_a_driver_that_was_dead_at_the_uninstall_has_left_can_be_undone(cluster, chart, workloads):
    chart.install("fakeGpus.count=1", "dynamicMig=true")
    pod = workloads.running(mig_request(workloads, "7g.80gb"))
    with chart.kept_down("driver"):
        chart.uninstall()
    pod.delete().goes()
    assert instances(chart) == [0]
    debug = ["kubectl", "debug", "node/node1", "--profile=sysadmin", f"--image={images.DRIVER}", "--"]
    cluster.run(*debug, "draplugin", "undo", "--host-root=/host")
    eventually(lambda: not any(gpu.mig_mode for gpu in chart.hardware.read().gpus), "the command to undo it all")


@pytest.mark.repeat
def test_small_instances_fill_one_gpu_and_leave_the_others_whole(cluster, chart, workloads):
    chart.install("fakeGpus.count=4", "dynamicMig=true")

    def gpus(pods):
        return sorted(device.partition("-mig-")[0] for pod in pods for device in pod.devices())

    def placed(*claims):
        pod = workloads.create(*claims)
        return eventually(lambda: pod.devices() and pod, "an allocation")

    template = mig_request(workloads, "1g.10gb")
    small = [placed(template) for _ in range(4)]
    with example(workloads, "extended-resource-mig") as (legacy,):
        assert legacy.run("nvidia-smi -L").count("MIG Device") == 1
        assert gpus([*small, legacy]) == ["gpu-0"] * 5
        large = placed(workloads.template(workloads.request(count=3)))
        assert gpus([large.wait_until_running()]) == ["gpu-1", "gpu-2", "gpu-3"]
        eventually(lambda: instances(chart) == [19] * 5, "all five instances")


@pytest.mark.parametrize(
    ("shares", "third"),
    [("memory", {"requests": {"memory": "30Gi"}}), pytest.param("2", None, marks=pytest.mark.repeat)],
)
def test_namespaces_share_a_gpu_until_it_is_used_up(cluster, chart, workloads, shares, third):
    eventually(lambda: not cluster.get("/api/v1/namespaces/team-a") and not cluster.get("/api/v1/namespaces/team-b"))
    chart.install("fakeGpus.count=1", f"consumableShares={shares}", f"dynamicMig={str(shares == '2').lower()}")
    with example(workloads, "shares") as pods:
        assert [pod.gpu_nodes() for pod in pods] == [["nvidia0"]] * 2
        waiting = workloads.create(workloads.template(workloads.request(capacity=third)))
        eventually(lambda: "cannot allocate all claims" in str(waiting.events()), "the GPU to be used up")
    waiting.wait_until_running().delete().goes()
    if shares == "2":
        pods = [workloads.running(mig_request(workloads, "7g.80gb")) for _ in range(2)]
        pods[0].delete().goes()
        assert (instances(chart), pods[1].run("nvidia-smi -L").count("MIG Device")) == ([0], 1)
    chart.restart("driver")
    chart.wait_until_ready()
    assert "published" not in chart.current_log("driver")


@pytest.mark.repeat
def test_a_gpu_is_paired_with_the_nic_behind_its_pcie_root(cluster, install, workloads):
    root = install.devices()["gpu-5"]["attributes"]["resource.kubernetes.io/pcieRoot"]
    nic = {"name": "nic-0", "attributes": {"resource.kubernetes.io/pcieRoot": root}}
    with example_driver(cluster, "nic.example.com", [nic]), example(workloads, "gpu-and-nic") as (pod,):
        assert pod.gpu_nodes() in (["nvidia4"], ["nvidia5"])


def test_a_bad_config_fails_its_pod_by_name_and_the_pod_goes(cluster, install, workloads):
    config = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": gpu_config("Forever")}}]
    pod = workloads.create(workloads.claim(config=config))
    pod.wait_for(lambda: "interval is 'Forever'; allowed: Default, Short" in str(pod.events()), "to be refused")
    pod.delete().goes()


@pytest.mark.repeat
def test_an_rtx_pro_6000_is_offered_with_its_largest_instance_in_every_mode(cluster, chart, workloads):
    chart.install("fakeGpus.count=3", "fakeGpus.model=rtx-pro-6000", "dynamicMig=true", "consumableShares=2")
    chart.on_node("fake", "mig", "gpu-0", "4g.96gb")
    chart.on_node("fake", "mig", "gpu-1", "1g.24gb")
    eventually(lambda: "uuid" in chart.devices()["gpu-0-mig-4g96gb-0-0"]["attributes"], "the admin's instance")
    eventually(lambda: "memorySlice2" in chart.devices()["gpu-1-mig-1g24gb-14-0"]["capacity"], "the small one")
    status, body = ask(cluster, "selftest")
    assert (status, [row["result"] for row in body["gpus"]]) == (0, ["passed"] * 3)
    pod = workloads.running(mig_request(workloads, "1g.24gb+gfx"))
    assert len(pod.run("ls /dev/dri").split()) == 2


@pytest.mark.repeat
def test_on_a_gb10_shares_of_the_hosts_memory_add_up(chart, workloads):
    chart.install("fakeGpus.count=1", "fakeGpus.model=gb10", "consumableShares=memory")
    part = workloads.running(workloads.template(workloads.request(capacity={"requests": {"memory": "8Gi"}})))
    whole = workloads.create()
    eventually(lambda: "cannot allocate all claims" in str(whole.events()), "no room")
    assert part.run("echo $DRAPLUGIN_MEMORY_BYTES") == str(8 << 30)


def test_shares_fill_one_gpu_after_another_and_a_monitor_starts_beside_a_tainted_one(cluster, chart, workloads):
    chart.install("fakeGpus.count=3", "consumableShares=2")
    chart.on_node("fake", "xid", "gpu-2", "119")
    eventually(lambda: chart.tainted() == ["gpu-2"], "the taint")
    assert sorted(pod.devices()[0] for pod in workloads.several_running(4)) == ["gpu-0", "gpu-0", "gpu-1", "gpu-1"]
    workloads.clear()
    # Without padding, the 1.34 scheduler crashes on a count beyond the length of the slice.
    classes = f"/apis/{cluster.resource_api}/deviceclasses"
    cluster.request("POST", classes, {"metadata": {"name": "of-any-type"}, "spec": {}})
    several = workloads.create(workloads.template(workloads.request(count=4, device_class="of-any-type")))
    # On 1.36 one request gets no two shares of one GPU.
    verdict = "2 shares of gpu-0" if cluster.minor < 36 else "cannot allocate all claims"
    several.wait_for(lambda: verdict in str(several.events()), "to be told")
    cluster.request("DELETE", f"{classes}/of-any-type")
    workloads.clear()
    chart.upgrade("fakeGpus.count=3")
    chart.wait_until_ready()
    with example(workloads, "admin-access") as (monitor,):
        assert monitor.gpu_nodes() == ["nvidia0", "nvidia1", "nvidia2"]
