"""NVIDIA's real driver files in real pods. Only NVML's answers are made up, since there is no GPU."""

import json
import shutil
import socket
from contextlib import chdir, contextmanager

import pytest

from tests.cluster.asking import ask, checks
from tests.cluster.install import NAMESPACE, Install
from tests.cluster.workloads import Pod, Workloads
from tests.harness import config, images, nvidia, tools
from tests.waiting import eventually

REAL = ("fakeGpus.count=0", r"nodeSelector.kubernetes\.io/hostname=node1")
TRITONS_SEARCH = "from triton.backends.nvidia.driver import libcuda_dirs; print(*libcuda_dirs())"
NO_DEVICE = 100
HOOK_DIR = "/var/lib/draplugin/gpu.nvidia.com"


def tag(image):
    return f"image.tag={image.partition(':')[2]}"


def start(workloads, name, container, **options):
    spec = workloads.spec(**options)
    spec["containers"][0] |= container
    workloads.cluster.request("POST", "/api/v1/namespaces/default/pods", {"metadata": {"name": name}, "spec": spec})
    return Pod(workloads, name).wait_until_running()


def confined_pod(workloads, name, *, has_old_libcuda=True):
    directories = {"tests": nvidia.SOURCES, "triton": nvidia.triton()}
    container = {
        "securityContext": {"runAsUser": 1000, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": each, "mountPath": f"/opt/{each}", "readOnly": True} for each in directories],
    }
    volumes = [{"name": each, "hostPath": {"path": str(path)}} for each, path in directories.items()]
    if not has_old_libcuda:
        container["volumeMounts"].append({"name": "empty", "mountPath": "/usr/local/cuda/compat"})
        volumes.append({"name": "empty", "emptyDir": {}})
    return start(workloads, name, container, image=images.WORKLOAD, volumes=volumes)


def libcuda_of(pod):
    """After checking that all of NVIDIA's libraries load, and that Triton finds libcuda."""
    seen = json.loads(pod.run("python3 /opt/tests/vendor_libraries.py"))
    assert seen["loaded"] == dict.fromkeys(seen["loaded"], "ok")
    assert seen["cuInit"] == NO_DEVICE
    directory = pod.run(f"PYTHONPATH=/opt/triton python3 -c '{TRITONS_SEARCH}'").split()[0]
    return pod.run(f"stat -Lc %s {directory}/libcuda.so.1"), pod.run(f"stat -Lc %s {seen['libcuda'][0]}")


def restart_container(pod):
    def status():
        return pod.get()["status"]["containerStatuses"][0]

    before = status()["restartCount"]
    pod.cluster.attempt("kubectl", "exec", pod.name, "--", "sh", "-c", "kill 1")
    eventually(lambda: (now := status())["restartCount"] > before and "running" in now["state"], "the restart")


@pytest.fixture
def real_libcuda():
    """Its size, twice: as Triton finds it, and as the loader does."""
    (library,) = nvidia.driver_root().glob("usr/lib/**/libcuda.so.*.*")
    return (str(library.stat().st_size),) * 2


@pytest.mark.repeat
def test_with_the_images_hook_a_pod_loads_them_also_after_an_uninstall(cluster, chart, workloads, real_libcuda):
    cluster.load(images.WITH_HOOK, images.WORKLOAD)
    chart.install(*REAL, tag(images.WITH_HOOK), f"nvidiaDriverRoot={nvidia.driver_root()}")
    pod = confined_pod(workloads, "with-hook")
    assert libcuda_of(pod) == real_libcuda
    assert pod.run("echo $TRITON_LIBCUDA_PATH") == ""
    (hook,) = cluster.path(HOOK_DIR).iterdir()
    on_node = f"{HOOK_DIR}/{hook.name}"
    assert checks(cluster)[1]["cdi-hook"]["detail"] == f"node1: containers are set up by {on_node}"

    status, body = ask(cluster, "selftest")
    (failed,) = (row for row in body["gpus"] if row["result"] != "skipped")
    assert (status, failed["result"]) == (3, "failed")
    assert failed["detail"].startswith("cuInit failed with CUDA_ERROR_NO_DEVICE (100)")

    chart.uninstall()
    restart_container(pod)
    assert libcuda_of(pod) == real_libcuda
    pod.delete().goes()
    chart.wait_until_nothing_is_left()
    assert not cluster.path(HOOK_DIR).exists()


def test_a_pod_in_a_user_namespace_starts_with_the_hook(new_cluster):
    # Only containerd 2 has user namespaces.
    with new_cluster(containerd="2") as cluster:
        if cluster.kubelet.minor < 33:
            pytest.skip("user namespaces are on by default from 1.33")
        cluster.load(images.WITH_HOOK)
        Install(cluster).install(*REAL, tag(images.WITH_HOOK), f"nvidiaDriverRoot={nvidia.driver_root()}")
        pod = Workloads(cluster).running(image=images.PLAIN, hostUsers=False)
        assert pod.run("cat /proc/self/uid_map").split()[1] != "0"
        assert "libcuda.so.1" in pod.run("/sbin/ldconfig -p")
        assert (pod.gpu_nodes(), "v1beta1" in pod.run("cat /run/kubernetes.io/*/*/*/*/*")) == (["nvidia0"], True)
        pod.delete().goes()


@pytest.mark.repeat
def test_with_no_hook_a_pod_loads_them_and_doctor_warns(cluster, chart, workloads, real_libcuda):
    cluster.load(images.WORKLOAD)
    chart.install(*REAL, f"nvidiaDriverRoot={nvidia.driver_root()}", "cdiHook=none")
    pod = confined_pod(workloads, "no-hook", has_old_libcuda=False)
    assert libcuda_of(pod) == real_libcuda
    # This is what the warning is about.
    assert "/usr/local/cuda/compat/libcuda.so.1" in confined_pod(workloads, "old").run("/sbin/ldconfig -p")
    check = checks(cluster)[1]["cdi-hook"]
    assert (check["result"], "cdiHook is none" in check["detail"]) == ("warn", True)


@pytest.mark.repeat
def test_under_runc_1_1_a_pods_environment_reaches_the_hook_until_the_upgrade(cluster, chart, workloads):
    assert "runc version 1.1." in tools.run(tools.old_runc(), "--version")
    runtime_class = {"metadata": {"name": config.OLD_RUNC}, "handler": config.OLD_RUNC}
    cluster.request("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime_class)
    values = (*REAL, f"nvidiaDriverRoot={nvidia.bare_driver_root()}", f"cdiHook={nvidia.SOURCES}/hook.sh")
    chart.install_release(images.FIRST_RELEASE, *values)
    seen_by_hooks = cluster.path("/run/hook-environments")
    marked = {"env": [{"name": "MARKER", "value": "from-the-pod"}]}
    pod = start(workloads, "marked", marked, image=images.PLAIN, runtimeClassName=config.OLD_RUNC)
    assert "from-the-pod" in seen_by_hooks.read_text()

    chart.upgrade(*values)
    chart.wait_until_ready()
    eventually(lambda: "NVIDIA_CTK_DEBUG" in next(cluster.path("/run/cdi").glob("*.json")).read_text(), "the new spec")
    seen_by_hooks.unlink()
    restart_container(pod)
    start(workloads, "new", marked, image=images.PLAIN, runtimeClassName=config.OLD_RUNC)
    assert seen_by_hooks.read_text().count("NVIDIA_CTK_DEBUG") == 4
    assert "from-the-pod" not in seen_by_hooks.read_text()
    cluster.request("DELETE", f"/apis/node.k8s.io/v1/runtimeclasses/{config.OLD_RUNC}")


@contextmanager
def daemon(root, name="nvidia-persistenced"):
    (directory := root / "run" / name).mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with chdir(directory):  # The whole path is too long for a socket.
            listener.bind("socket")
        listener.listen()
        yield
    shutil.rmtree(directory)


def test_the_driver_reaches_nvidias_daemons_and_so_sees_a_reset_and_resets_an_a100(cluster, chart):
    chart.install("fakeGpus.count=2", "fakeGpus.model=a100-80", "health.pollSeconds=1", "health.settleSeconds=0")
    in_the_pod = (
        "kubectl",
        "exec",
        "-n",
        NAMESPACE,
        chart.pods("driver")[0]["metadata"]["name"],
        "--",
        "python3",
        "-c",
    )
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('/var/run/nvidia-persistenced/socket')"
    with daemon(chart.hardware.root):
        eventually(lambda: cluster.attempt(*in_the_pod, connect)[0] == 0, "the socket")
    with daemon(chart.hardware.root):
        eventually(lambda: cluster.attempt(*in_the_pod, connect)[0] == 0, "the new socket")
        chart.on_node("fake", "xid", "gpu-1", "119")
        chart.says("driver", "gpu-1 is Unhealthy: XID 119")
        eventually(lambda: '"counters": [null' not in (chart.state / "health.json").read_text(), "its counters")
        chart.repair()
        chart.says("driver", "gpu-1 is Healthy")
    with daemon(chart.hardware.root, "nvidia-fabricmanager"):
        connect = connect.replace("persistenced", "fabricmanager")
        eventually(lambda: cluster.attempt(*in_the_pod, connect)[0] == 0, "Fabric Manager's socket")
        assert chart.on_node("gpu", "reset", "gpu-0").endswith("done\n")
