"""`make bench`: how long recovery takes on a real cluster, beside the targets. It asserts nothing."""

import re
import statistics
import sys
import time
from collections import defaultdict
from datetime import datetime

from tests.cluster.install import Install
from tests.cluster.workloads import Workloads
from tests.harness import host
from tests.harness.cluster import Cluster
from tests.waiting import eventually

SAMPLES = 3


def seconds_until(condition, since=None):
    since = since or time.time()
    end = time.monotonic() + 300
    while not condition() and time.monotonic() < end:
        time.sleep(0.02)
    return time.time() - since


class Bench:
    def __init__(self, cluster):
        self.cluster, self.install, self.workloads = cluster, Install(cluster), Workloads(cluster)
        self.figures = defaultdict(list)

    def note(self, what, target, value, unit="s"):
        self.figures[what, f"{target} {unit}" if target else "", unit].append(value)

    def deletion(self, what, target, pod):
        # Counted from the request, a moment before the container's exit: it leaves at once on SIGTERM.
        pod.delete()
        self.note(f"Pod goes: {what}", target, seconds_until(lambda: pod.get() is None))

    def at_rest(self):
        self.deletion("all is well", None, self.workloads.running())
        (pid,) = self.install.pids("shim")
        kib = re.search(r"Pss:\s+(\d+)", self.cluster.run("cat", f"/proc/{pid}/smaps_rollup"))[1]
        self.note("Shim's memory (PSS)", 30, int(kib) / 1024, "MiB")
        (found,) = self.install.slices()
        self.cluster.request("DELETE", f"/apis/{self.cluster.resource_api}/resourceslices/{found['metadata']['name']}")
        self.note("Wiped slice is back", 2, seconds_until(self.install.offered))

    def driver_dead(self):
        pod = self.workloads.running()
        with self.install.kept_down("driver"):
            killed = time.time()
            self.deletion("driver dead", 3, pod)
            self.note("Slices go: driver dead", 30, seconds_until(lambda: not self.install.slices(), killed))

    def driver_returns(self):
        with self.install.kept_down("driver"):
            pod = self.workloads.create()
            time.sleep(10)
        eventually(lambda: self.install.pids("driver"), interval=0.02)
        self.note(
            "Held pod runs, from the driver's start",
            3,
            seconds_until(lambda: pod.get()["status"]["phase"] == "Running"),
        )

    def driver_frozen(self):
        pod = self.workloads.running()
        self.install.signal("STOP", "driver")
        self.deletion("driver frozen", 5, pod)
        self.install.signal("CONT", "driver")

    def shim_dead(self):
        pod = self.workloads.running()
        with self.install.kept_down("shim"):
            self.deletion("shim dead", 3, pod)
        self.install.wait_until_ready()
        (pod,) = self.install.pods("shim")
        container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        started = self.cluster.path(f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}/init.pid").stat()
        line = next(line for line in reversed(self.install.log("shim").splitlines()) if "took over" in line)
        self.note(
            "Shim serves, from its start", 1.5, datetime.fromisoformat(line.split()[0]).timestamp() - started.st_mtime
        )

    def shim_frozen(self):
        pod = self.workloads.running()
        self.install.signal("STOP", "shim")
        self.deletion("shim frozen", 60, pod)
        self.cluster.attempt("kill", "-CONT", *self.install.pids("shim"))

    def uninstalled(self):
        first, last = self.workloads.several_running(2)
        began = time.time()
        self.install.helm("uninstall", "draplugin")
        self.note("helm uninstall returns", None, time.time() - began)
        self.deletion("just uninstalled", 3, first)
        self.install.says("retirer", "not released yet")
        self.deletion("long uninstalled", 3, last)
        self.note("Nothing is left, from the last claim", 90, seconds_until(lambda: not self.install.objects()))
        self.install.install()

    def run(self):
        self.install.install()
        faults = (self.driver_dead, self.driver_returns, self.driver_frozen, self.shim_dead, self.shim_frozen)
        for scenario in (self.at_rest, *faults, self.uninstalled) * SAMPLES:
            print(f"{scenario.__name__}...", file=sys.stderr)
            scenario()
            self.install.wait_until_ready()
            self.workloads.clear()
        print(f"| Kubernetes {self.cluster.version}, {SAMPLES} runs | Median | Worst | Target |\n|---|---|---|---|")
        for (what, target, unit), values in self.figures.items():
            print(f"| {what} | {statistics.median(values):.1f} {unit} | {max(values):.1f} {unit} | {target} |")


if __name__ == "__main__":
    if reason := host.why_not():
        sys.exit(f"This machine cannot host a cluster ({reason}).")
    with Cluster(sys.argv[1]) as cluster:
        Bench(cluster).run()
