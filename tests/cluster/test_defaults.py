"""Ordinary pods and ordinary mistakes, under default settings."""

import pytest

from tests.cluster.asking import checks, detail, stuck
from tests.cluster.install import NAMESPACE
from tests.cluster.test_node_trouble import SLOW_TO_STOP, container_id, force_delete_in_its_grace_period, let_it_stop
from tests.waiting import eventually

METADATA = "/var/run/kubernetes.io/dra-device-attributes"


def with_volume(workloads, claim, path, volume, **mount):
    spec = workloads.spec(claim, volumes=[{"name": "it"} | volume])
    spec["containers"][0]["volumeMounts"] = [{"name": "it", "mountPath": path} | mount]
    return workloads.place(spec).wait_until_running()


def test_a_pod_with_a_read_only_volume_where_the_metadata_would_go_starts(install, workloads):
    shared, empty = workloads.claim(), {"emptyDir": {}}
    writable = with_volume(workloads, shared, "/var/run", empty)
    assert writable.run(f"ls {METADATA}") == "resourceclaims"
    for pod in (
        with_volume(workloads, workloads.template(), "/var/run/", {"hostPath": {"path": "/run"}}, readOnly=True),
        with_volume(workloads, workloads.template(), "/var/run/kubernetes.io", {"downwardAPI": {}}),
        # The kubelet sends no prepare for this one.
        with_volume(workloads, shared, "/var/run", empty, readOnly=True),
    ):
        assert len(pod.gpu_nodes()) == 1


def test_an_upgrade_cannot_move_what_the_node_has_stored(cluster, install, workloads):
    def refusal(setting):
        with pytest.raises(RuntimeError) as refused:
            install.upgrade(setting)
        return str(refused.value)

    pod = workloads.running()
    assert "driverName cannot change from gpu.nvidia.com to gpu.nvidia.co" in refusal("driverName=gpu.nvidia.co")
    assert "kubeletDir cannot change" in refusal("kubeletDir=/var/lib/elsewhere")
    assert "cdiDir cannot change from /var/run/cdi to /etc/cdi" in refusal("cdiDir=/etc/cdi")
    # As Argo CD would.
    applying = ("kubectl", "apply", "--server-side", "--force-conflicts", "--dry-run=server", "-f", "-")
    assert "driverName cannot change" in cluster.attempt(*applying, input=install.template("driverName=a.io"))[1]
    assert "cdiDir cannot change" in cluster.attempt(*applying, input=install.template("cdiDir=/etc/cdi"))[1]
    workloads.running().delete().goes()

    pod.delete().goes()
    cluster.run("kubectl", "delete", "validatingadmissionpolicybinding", f"draplugin-driver.{NAMESPACE}.places")
    wrong = install.template("kubeletDir=/var/lib/elsewhere")
    eventually(
        lambda: cluster.attempt(*applying[:4], "-l", "app.kubernetes.io/component=shim", "-f", "-", input=wrong)[0] == 0
    )
    cluster.run(
        "kubectl",
        "-n",
        NAMESPACE,
        "set",
        "env",
        "daemonset/draplugin-driver",
        "DRAPLUGIN_KUBELET_DIR=/var/lib/elsewhere",
    )
    assert checks(cluster)[1]["kubelet-dir"]["fix"] == f"keep kubeletDir={cluster.kubelet_dir}"
    eventually(lambda: "the old driver still works" in checks(cluster)[1]["install"]["detail"], "doctor", interval=1)
    cluster.run("kubectl", "-n", NAMESPACE, "rollout", "undo", "daemonset/draplugin-driver", "daemonset/draplugin-shim")


@pytest.mark.parametrize(
    ("directory", "how"),
    [
        ("/run/cdi", "rm -r"),
        # No mv of /run/cdi: containerd goes on watching a directory that was moved, and sees no spec in the new one.
        pytest.param("plugins/gpu.nvidia.com/draplugin", "mv", marks=pytest.mark.repeat),
        pytest.param("plugins", "rm -r", marks=pytest.mark.repeat),
    ],
)
def test_pods_go_and_start_after_a_directory_is_made_anew(cluster, install, workloads, directory, how):
    pod, before = workloads.running(), {part: install.pids(part) for part in ("driver", "shim")}
    path = directory if directory.startswith("/") else f"{cluster.kubelet_dir}/{directory}"
    cluster.run("sh", "-c", f"until {how} {path} {path}.old; [ ! -e {path} ]; do :; done; mkdir -p {path}")
    eventually(lambda: all(install.pids(part) not in ([], pids) for part, pids in before.items()), "the restarts")
    install.wait_until_ready()
    eventually(lambda: list(cluster.path("/run/cdi").iterdir()), "the running pod's spec")
    assert workloads.running().gpu_nodes() not in ([], pod.gpu_nodes())
    pod.delete().goes()
    cluster.run("rm", "-rf", f"{path}.old")


@pytest.mark.gates(since=34)
def test_with_shares_a_pod_gets_what_it_asked_for_or_is_told(cluster, chart, workloads):
    def part(memory, **more):
        return workloads.request(capacity={"requests": {"memory": memory}}, **more)

    chart.install("fakeGpus.count=2")
    whole = workloads.running(workloads.template(part("20Gi")))
    eventually(lambda: "asks for 20Gi of memory, and has all of gpu-0" in str(whole.events()), "the Event")
    whole.delete().goes()
    chart.upgrade("fakeGpus.count=2", "consumableShares=memory")
    chart.wait_until_ready()

    apart = {"constraints": [{"distinctAttribute": "gpu.nvidia.com/uuid"}]}
    pod = workloads.create(workloads.template(part("1Gi", count=2)))
    if cluster.minor < 36:
        assert "was given 2 shares of gpu-0" in detail(stuck(cluster, {pod.name: "prepare-failed"}), pod)
        pod.delete().goes()
        pod = workloads.create(workloads.template(part("1Gi", count=2), **apart))
    assert pod.wait_until_running().gpu_nodes() == ["nvidia0", "nvidia1"]
    pod.delete().goes()

    classes = f"/apis/{cluster.resource_api}/deviceclasses"
    by_name = {"selectors": [{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}]}
    cluster.request("POST", classes, {"metadata": {"name": "by-name"}, "spec": by_name})
    pod = workloads.create(
        workloads.template(workloads.request(device_class="by-name", tolerations=[{"operator": "Exists"}]))
    )
    if cluster.kubelet.minor < 35:
        eventually(lambda: "matches an entry that is not a GPU" in str(pod.events()), "the refusal")
        assert "matches an entry that is not a GPU" in cluster.attempt("draplugin", "why", pod.name)[1]
        assert [claim for claim in cluster.items(workloads.claims_path) if claim["status"].get("allocation")] == []
    else:
        assert pod.wait_until_running().gpu_nodes()
    cluster.request("DELETE", f"{classes}/by-name")


@pytest.mark.gates(since=34)
@pytest.mark.repeat
def test_a_force_deleted_pods_share_is_not_booked_again_while_its_container_runs(cluster, chart, workloads):
    def share(memory):
        return workloads.template(workloads.request(capacity={"requests": {"memory": memory}}))

    chart.install("fakeGpus.count=1", "consumableShares=memory")
    old = workloads.running(share("60Gi"), script=SLOW_TO_STOP, terminationGracePeriodSeconds=600)
    container = container_id(old)
    force_delete_in_its_grace_period(old)
    eventually(lambda: not old.files(), "the kubelet's own clean-up")
    workloads.running(share("10Gi"))
    new = workloads.create(share("60Gi"))
    new.wait_for(lambda: "pod still runs" in chart.log("driver"), "to wait")
    let_it_stop(cluster, container)
    eventually(lambda: new.get()["status"]["phase"] == "Running" or new.nudge(), "it to start", interval=1)
