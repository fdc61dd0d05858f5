"""MPS pods with NVIDIA's real control daemon. The GPUs are fake, so no MPS server runs."""

import os
import shutil

import pytest

from tests.cluster.asking import ask, checks, with_result
from tests.cluster.test_sharing import example
from tests.fast.driver.configs import mps
from tests.harness import images, nvidia
from tests.waiting import eventually

pytestmark = pytest.mark.gates(since=34)
# On two cores, the old and new pods of an upgrade then fill the node, and leave no room for the retirer.
VALUES = ("fakeGpus.count=2", "mps.enabled=true", "mps.resources.requests.cpu=250m")


def asking(command, how=""):
    """The daemon drops a command when another client, such as the supervisor, connects."""
    return f"timeout 60 sh -c 'until echo {command} | {how} /usr/bin/nvidia-cuda-mps-control | grep .; do :; done'"


def limits(pod, container="main"):
    commands = ("get_default_active_thread_percentage", "get_default_device_pinned_mem_limit 0")
    return pod.run("; ".join(map(asking, commands)), container).split()


def daemons(cluster):
    return cluster.attempt("pgrep", "-f", "^/mnt/bin/nvidia-cuda-mps-control -f")[1].split()


def test_mps_pods_keep_their_daemon_through_crashes_an_upgrade_and_an_uninstall(cluster, chart, workloads):
    chart.install(*VALUES)
    shutil.copy(nvidia.driver_root() / "usr/bin/nvidia-cuda-mps-control", chart.hardware.root / "real")
    (chart.hardware.root / "real").replace(chart.hardware.root / "usr/bin/nvidia-cuda-mps-control")
    with example(workloads, "mps", images.PLAIN) as (pod,):
        assert limits(pod) == limits(pod, "second") == ["50.0", "10G"]
        assert pod.run("rm -rf /tmp/*; " + asking("get_default_active_thread_percentage", "env -i")) == "50.0"
        pod.run("touch /dev/shm/seen")
        (daemon,) = daemons(cluster)
        assert (
            os.listdir(cluster.path(f"/proc/{daemon}/root/dev/shm"))
            == ["seen"]
            == pod.run("ls /dev/shm", "second").split()
        )
        assert list(chart.hardware.compute_modes().values()) == [3]
        assert not with_result(checks(cluster)[1], "fail")

        cluster.run("kill", "-KILL", daemon)
        eventually(lambda: "the MPS control daemon died" in str(pod.events()), "the pod's Event")
        assert limits(pod) == ["50.0", "10G"]
        (daemon,) = daemons(cluster)

        before = set(chart.pids("mps"))
        cluster.run("kill", "-KILL", min(before, key=int), *chart.pids("driver"))
        eventually(lambda: set(chart.pids("mps")) - before, "the next supervisor")
        chart.helm(
            "upgrade", "draplugin", "charts/draplugin", "--wait", *chart.values(*VALUES, "podAnnotations.new=pods")
        )
        chart.says("mps", "staying until these claims have ended: default/mps-gpu")
        eventually(lambda: ask(cluster, "status")[0] == 0, "the new pods", interval=1)
        later = workloads.running(
            workloads.template(config=[{"opaque": {"driver": "gpu.nvidia.com", "parameters": mps()}}])
        )

        chart.uninstall()
        assert (limits(pod), daemon in daemons(cluster), len(chart.pods("mps"))) == (["50.0", "10G"], True, 1)
        later.delete().goes()
        eventually(lambda: not chart.pods("mps") and len(chart.hardware.compute_modes()) == 1, "the newer pod to go")
    chart.wait_until_nothing_is_left()
    assert (daemons(cluster), chart.hardware.compute_modes()) == ([], {})
    assert os.listdir(cluster.path("/dev/shm/draplugin-gpu.nvidia.com")) == []
    mounts = cluster.run("cat", "/proc/1/mountinfo")
    assert ("/draplugin-mps/" in mounts, "/draplugin-gpu.nvidia.com" in mounts) == (False, False)
