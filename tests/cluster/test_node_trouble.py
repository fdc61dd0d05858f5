"""The node, its disk, the kubelet or the API server is in trouble while GPU pods run."""

import dataclasses
from contextlib import contextmanager

import pytest

from tests.cluster.install import NAMESPACE, TASKS
from tests.cluster.workloads import PODS
from tests.waiting import eventually

SLOW_TO_STOP = "trap 'until [ -e /done ]; do sleep 0.2; done; exit' TERM; sleep 9999 & wait"


def container_id(pod):
    return pod.get()["status"]["containerStatuses"][0].get("containerID")


def let_it_stop(cluster, pod_container_id):
    name = pod_container_id.removeprefix("containerd://")
    cluster.path(f"{TASKS}/{name}/rootfs/done").touch()


def test_after_a_kubelet_restart_pods_start_and_go(cluster, install, workloads):
    pod = workloads.running()
    cluster.stop("kubelet")
    cluster.start("kubelet")
    pod.delete().goes()
    new = workloads.create()
    # The kubelet may try it before it has found the plugin again.
    new.wait_for(lambda: new.get()["status"]["phase"] == "Running" or new.nudge(), "to run")
    assert new.gpu_nodes()


def test_after_a_reboot_pods_have_their_gpu_and_with_no_nvidia_driver_they_still_go(cluster, install, workloads):
    first, second = workloads.several_running(2)
    gpu, container = first.run("nvidia-smi -L"), container_id(first)
    hardware = install.hardware
    state = hardware.read()
    shuffled = tuple(dataclasses.replace(gpu, minor=7 - gpu.minor) for gpu in state.gpus)

    cluster.reboot(lambda: hardware.write(dataclasses.replace(state, gpus=shuffled)))
    install.says("driver", "found 8 GPUs")
    eventually(lambda: container_id(first) != container or first.nudge(), "the pod to restart", interval=1)
    eventually(lambda: "running" in first.get()["status"]["containerStatuses"][0]["state"], "the pod to run")
    assert first.run("nvidia-smi -L") == gpu

    cluster.reboot(lambda: hardware.write(dataclasses.replace(state, init_error=9)))
    install.says("driver", "offering no GPUs: NVML does not work (Driver Not Loaded)")
    for pod in (first.delete(), second.delete()):
        pod.goes()
    hardware.write(state)
    install.restart("driver")


def test_when_every_pod_gets_sigterm_a_slow_workload_still_goes(cluster, install, workloads):
    pod = workloads.running(script=SLOW_TO_STOP, terminationGracePeriodSeconds=600)
    container = container_id(pod)
    # As in a node's shutdown, nothing takes their place.
    cluster.run("kubectl", "-n", NAMESPACE, "delete", "daemonsets", "--all", "--cascade=orphan")
    pod.delete()
    install.signal("TERM", "driver", "shim")
    cluster.request("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=controller-revision-hash")
    install.says(None, f"staying until these claims are released: default/{pod.name}")
    eventually(lambda: not install.slices(), "the slices to go")
    let_it_stop(cluster, container)
    pod.goes()
    eventually(lambda: not install.pods("driver") + install.pods("shim"), "the last one to leave")


def test_unprepare_succeeds_with_the_api_server_down(cluster, install, workloads):
    pod = workloads.running(script=SLOW_TO_STOP)
    container = container_id(pod)
    pod.delete()
    eventually(lambda: "Stopping container main" in pod.events(), "the kubelet to hear of the deletion")
    cluster.stop("apiserver")
    let_it_stop(cluster, container)
    eventually(lambda: not pod.files(), "the unprepare")
    cluster.start("apiserver")
    pod.goes()


@pytest.mark.parametrize(
    "lost", ["clusterrolebindings", pytest.param("serviceaccounts", marks=pytest.mark.repeat)], ids=["403", "401"]
)
def test_unprepare_succeeds_with_the_api_server_refusing(cluster, chart, workloads, lost):
    chart.install()
    pod = workloads.running()
    cluster.run("kubectl", "-n", NAMESPACE, "delete", lost, "-l", "app.kubernetes.io/component in (driver,shim)")
    status = "403" if lost == "clusterrolebindings" else "401"

    def refused():
        cluster.request("DELETE", f"/apis/{cluster.resource_api}/resourceslices")
        return f"the API server answered {status}" in chart.log("driver")

    eventually(refused, "the driver to be refused", interval=1)
    pod.delete().goes()


@contextmanager
def on_a_disk_of_its_own(cluster, install):
    """Our directory on a small tmpfs, which can be filled or made read-only under the running pods."""
    directory = f"{cluster.kubelet_dir}/plugins/gpu.nvidia.com"
    cluster.run("sh", "-c", f"mkdir -p {directory} && mount -t tmpfs -o size=1m tmpfs {directory}")
    usual, install.state = install.state, cluster.path("/") / f"{directory[1:]}/draplugin"
    try:
        yield directory
    finally:
        install.state = usual
        cluster.run("umount", "--lazy", directory)


def test_unprepare_succeeds_with_our_directory_full_or_read_only(cluster, chart, workloads):
    with on_a_disk_of_its_own(cluster, chart) as directory:
        chart.install()
        first, second = workloads.several_running(2)
        assert "No space left" in cluster.attempt("dd", "if=/dev/zero", f"of={directory}/filler")[1]
        first.delete().goes()
        eventually(lambda: len(list(chart.state.glob("claims/*"))) == 3, "the first record to go")
        ours = [f"{directory}/draplugin/{name}" for name in (".", "claims", "run")]
        cluster.run("chattr", "+i", *ours)
        second.delete().goes()
        chart.says("shim", "is released, but its files will be removed later")
        cluster.run("chattr", "-i", *ours)
        eventually(lambda: not list(chart.state.glob("claims/*")), "the unprepare to be finished")
        chart.uninstall()
        cluster.run("draplugin", "uninstall")


@pytest.mark.repeat
def test_with_damaged_records_running_pods_keep_their_gpus_and_can_go(cluster, install, workloads):
    pods = [workloads.create() for _ in range(3)]
    records = [install.state / f"claims/{p.wait_until_running().claims()[0]['metadata']['uid']}.json" for p in pods]
    damages = (lambda _: b"", lambda whole: whole[:200], lambda whole: whole.replace(b'"gpu-', b'"fpu-'))
    with install.kept_down("driver"):
        for record, damage in zip(records, damages, strict=True):
            record.write_bytes(damage(record.read_bytes()))
    install.wait_until_ready()
    assert all(record.with_suffix(".damaged").exists() for record in records)

    newcomers = [workloads.forced_onto(pod) for pod in pods]
    for new in newcomers:
        new.wait_for(lambda: "is still held by claim" in str(new.events()), "to be refused")  # noqa: B023
    for pod, new in zip(pods, newcomers, strict=True):
        pod.delete().goes()
        new.nudge()
        new.wait_until_running()


def force_delete_in_its_grace_period(pod):
    pod.delete()
    eventually(lambda: "Stopping container main" in pod.events(), "the kubelet to start stopping it")
    pod.cluster.request("DELETE", f"{PODS}/{pod.name}?gracePeriodSeconds=0")


def test_after_a_force_deletion_the_new_pod_waits_for_the_old_container(cluster, install, workloads):
    old = workloads.running(script=SLOW_TO_STOP, terminationGracePeriodSeconds=600)
    container, wanted = container_id(old), workloads.only(old.devices()[0])
    force_delete_in_its_grace_period(old)
    new = workloads.create(wanted)
    new.wait_for(lambda: f"is still held by claim default/{old.name}" in install.log("driver"), "to wait")
    # Within a minute the kubelet unprepares the old claim, though its container still runs.
    eventually(lambda: not old.files(), "the kubelet's own clean-up")
    eventually(lambda: "pod still runs" in install.log("driver") or new.nudge(), "it to go on waiting", interval=1)
    assert list(cluster.path("/run/cdi").iterdir()) == []
    let_it_stop(cluster, container)
    eventually(lambda: new.get()["status"]["phase"] == "Running" or new.nudge(), "it to start", interval=1)


def test_the_reconciler_frees_a_gpu_whose_unprepare_never_comes(cluster, install, workloads):
    pod = workloads.running()
    wanted = workloads.only(pod.devices()[0])
    cluster.stop("kubelet")
    cluster.path(f"{cluster.kubelet_dir}/dra_manager_state").unlink()
    pod.delete("?gracePeriodSeconds=0")
    cluster.start("kubelet")
    pod.goes()
    install.says("driver", "which the kubelet and the API no longer have here")
    assert workloads.running(wanted).gpu_nodes()
