"""How soon a Job runs again after its GPU has failed, and how soon that GPU is back, on two nodes."""

import time
from datetime import datetime

from draplugin.gpu.fake import faults
from draplugin.health.timeline import Timeline
from draplugin.storage.safe_dir import SafeDir
from tests.cluster.bench.recovery import seconds_until
from tests.cluster.healing import HEALING_ALL, place_of, running_pods, start_job
from tests.cluster.install import Install
from tests.waiting import eventually


def a_gpu_fails_under_a_job(install, workloads, note, samples):
    cluster = install.cluster
    with cluster.another_node() as node2:
        installs = {"node1": install, "node2": Install(cluster, node2)}
        install.upgrade(*HEALING_ALL)
        for each in installs.values():
            each.wait_until_ready()
        for _ in range(samples):
            _once(installs, workloads, note)
            workloads.clear()
    install.upgrade()
    install.wait_until_ready()


def _once(installs, workloads, note):
    pod = start_job(workloads)
    node, gpu = place_of(pod)
    install = installs[node]
    uuid = install.devices()[gpu]["attributes"]["uuid"]["string"]
    (pid,) = install.node.run("pgrep", "-f", "^sh -c trap 'exit 1' TERM").split()[-1:]
    began = time.time()
    faults.raise_xid(install.hardware, uuid, 48)
    to_exit = seconds_until(lambda: not install.node.path(f"/proc/{pid}").exists(), began)
    running_pods(workloads, "training", other_than=[pod])
    note("XID to the container's exit", None, to_exit)
    note("Job runs again, from that exit", 10, time.time() - began - to_exit)
    timeline = Timeline(SafeDir(install.state / "history"))
    eventually(lambda: timeline.entries(uuid)[-1].event == "Healthy" and gpu in install.offered(), "the GPU")
    healthy_at = datetime.fromisoformat(timeline.entries(uuid)[-1].time).timestamp()
    note("GPU is reset and Healthy, from that exit", None, healthy_at - began - to_exit)
    install.on_node("gpu", "clear", gpu)
