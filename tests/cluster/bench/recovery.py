"""How long recovery takes, and how soon a fault shows."""

import random
import sys
import time

from draplugin.gpu.fake import faults
from tests.cluster.test_health import pod_health
from tests.waiting import eventually


def seconds_until(condition, since=None):
    since = since or time.time()
    end = time.monotonic() + 300
    while not condition() and time.monotonic() < end:
        time.sleep(0.02)
    return time.time() - since


class Recovery:
    def __init__(self, install, workloads, note):
        self.cluster, self.install, self.workloads, self.note = install.cluster, install, workloads, note

    def deletion(self, what, target, pod):
        # Counted from the request, a moment before the container's exit: it leaves at once on SIGTERM.
        pod.delete()
        self.note(f"Pod goes: {what}", target, seconds_until(lambda: pod.get() is None))

    def at_rest(self):
        self.deletion("all is well", None, self.workloads.running())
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
        self.note("Shim serves, from its start", 1.5, self.install.seconds_to("shim", "took over"))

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

    def gpu_faults(self):
        install, claim = self.install, self.workloads.claim()
        pod = self.workloads.running(claim | {"name": claim["resourceClaimName"]})
        (name,) = pod.devices()
        uuids = {name: device["attributes"]["uuid"]["string"] for name, device in install.devices().items()}
        eventually(lambda: pod_health(pod) == {name: "Healthy"})
        began = time.time()
        faults.raise_xid(install.hardware, uuids.pop(name), 119)
        self.note("XID to slice", 1, seconds_until(install.tainted, began))
        self.note("XID to pod status", 1, seconds_until(lambda: pod_health(pod) == {name: "Unhealthy"}, began))
        other, uuid = uuids.popitem()
        time.sleep(random.uniform(2, 7))  # To land anywhere between two polls.
        faults.add_fault(install.hardware, uuid, "remap-failed")
        self.note("Polled fault to slice", 10, seconds_until(lambda: other in install.tainted()))
        install.repair()
        for each in (name, other):
            install.on_node("gpu", "clear", each)
        eventually(lambda: not install.tainted())

    def run(self, samples):
        faults = (self.driver_dead, self.driver_returns, self.driver_frozen, self.shim_dead, self.shim_frozen)
        for scenario in (self.at_rest, self.gpu_faults, *faults, self.uninstalled) * samples:
            print(f"{scenario.__name__}...", file=sys.stderr)
            scenario()
            self.install.wait_until_ready()
            self.workloads.clear()
