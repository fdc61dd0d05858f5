"""Calls the chart's pods as the kubelet does, with claims that are allocated by hand."""

import os
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.cluster.claims import Allocation
from draplugin.kubelet.client import Client
from tests.cluster.install import GPUS
from tests.fast.claims.test_checkpoint import set_kubelet_checkpoint
from tests.fast.machine import Machine
from tests.waiting import eventually

ROUNDS = 20
CROWD = 1000
SOAK_CYCLES = 20_000
TARGETS = {"Prepare": 1.3, "Unprepare": 1, f"{GPUS} prepares at once": 1.5, "MiB": 85, "threads": 45}


def milliseconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - began) * 1000


def prepare(plugin, claim):
    if error := plugin.prepare([claim])[claim.uid].error:
        raise RuntimeError(error)


def unprepare(plugin, claim):
    plugin.unprepare([claim])


def one_by_one(plugin, claims):
    times = [(milliseconds(prepare, plugin, claim), milliseconds(unprepare, plugin, claim)) for claim in claims]
    return dict(zip(("Prepare", "Unprepare"), map(statistics.median, zip(*times, strict=True)), strict=True))


def all_at_once(plugin, claims):
    with ThreadPoolExecutor(GPUS) as threads:

        def together(call, batch):
            list(threads.map(call, [plugin] * GPUS, batch))

        batches = [claims[at : at + GPUS] for at in range(0, len(claims), GPUS)]
        times = [[milliseconds(together, call, batch) for call in (prepare, unprepare)] for batch in batches]
    names = (f"{GPUS} prepares at once", f"{GPUS} unprepares at once")
    return dict(zip(names, map(statistics.median, zip(*times, strict=True)), strict=True))


def reconcile_milliseconds(size):
    """In this process, since a pass that finds all well leaves no trace to time it by."""

    class Shared(Machine):
        def _read(self, claim, seconds):
            return Allocation((AllocatedDevice("gpu", "gpu-0", share=claim.uid),))

    with closing(Shared()) as machine:
        uids = [f"claim-{number}" for number in range(size)]
        for uid in uids:
            machine.prepare(uid)
        set_kubelet_checkpoint(machine, *uids)
        return milliseconds(machine.reconciler._step)


class Calls:
    def __init__(self, install, workloads, note):
        self.cluster, self.install, self.workloads, self.note = install.cluster, install, workloads, note

    def allocated(self, device, shared=False):
        name = self.workloads.claim()["resourceClaimName"]
        result = {"request": "gpu", "driver": "gpu.nvidia.com", "pool": "node1", "device": device}
        results = [result | ({"shareID": str(uuid.uuid4())} if shared else {})]
        path = f"{self.workloads.claims_path}/{name}"
        self.cluster.request("PATCH", f"{path}/status", {"status": {"allocation": {"devices": {"results": results}}}})
        return Claim(self.cluster.get(path)["metadata"]["uid"], "default", name)

    def allocate(self, count, shared=False):
        return [self.allocated(f"gpu-{number % GPUS}", shared) for number in range(count)]

    def plugin(self):
        (endpoint,) = self.install.state.glob("run/endpoint-*.sock")
        link = self.cluster.home / "plugin.sock"  # The real path is too long from out here.
        link.unlink(missing_ok=True)
        link.symlink_to(endpoint)
        return Client(link)

    def beside_the_baseline(self, samples):
        socket, claims = self.cluster.home / "baseline.sock", self.allocate(GPUS * ROUNDS)
        with self.cluster.background("python", "-m", "tests.cluster.bench.baseline", str(socket)):
            eventually(socket.exists)
            with Client(socket) as baseline, self.plugin() as ours:
                for measure in [one_by_one, all_at_once] * samples:
                    theirs, mine = measure(baseline, claims), measure(ours, claims)
                    for what, figure in mine.items():
                        self.note(what, None, figure, "ms")
                        self.note(f"{what}: baseline", None, theirs[what], "ms")
                        self.note(f"{what}: ratio", TARGETS.get(what), figure / theirs[what], "x")
        for part, target in (("driver", None), ("shim", 30)):
            self.note(f"Memory after those calls (PSS): {part}", target, self.install.usage(part)["MiB"], "MiB")
            self.note(f"Threads just after those calls: {part}", None, self.install.usage(part)["threads"], "")

    def in_a_crowd(self, samples):
        self.install.upgrade("consumableShares=unlimited")
        self.install.wait_until_ready()
        crowd, claims = self.allocate(CROWD, shared=True), self.allocate(GPUS * ROUNDS, shared=True)
        for size in (GPUS, CROWD // 2, CROWD):
            with self.plugin() as plugin:
                for claim in crowd[:size]:
                    prepare(plugin, claim)
                # Each claim gets its health condition once, in the background.
                path = self.workloads.claims_path
                eventually(lambda: sum("devices" in c["status"] for c in self.cluster.items(path)) >= size, interval=2)  # noqa: B023
                for _ in range(samples):
                    for what, figure in one_by_one(plugin, claims).items():
                        self.note(f"{what} beside {size} claims", None, figure, "ms")
                    self.note(
                        f"A full pass of the reconciler over {size} claims", None, reconcile_milliseconds(size), "ms"
                    )
            self.note(
                f"`status` beside {size} claims",
                None,
                milliseconds(self.cluster.attempt, "draplugin", "status", "--local") / 1000,
            )
            self.install.restart("driver")
            self.install.wait_until_ready()
            self.note(
                f"Driver is active, beside {size} claims", None, self.install.seconds_to("driver", "is now the active")
            )
        with self.plugin() as plugin:
            plugin.unprepare(crowd)
        self.install.upgrade()
        self.install.wait_until_ready()

    def soak(self, _samples):
        claims = self.allocate(GPUS * ROUNDS)
        with self.plugin() as plugin:
            for cycle in range(1, SOAK_CYCLES + 1):
                for call in (prepare, unprepare):
                    call(plugin, claims[cycle % len(claims)])
                if cycle in (SOAK_CYCLES // 10, SOAK_CYCLES):
                    eventually(lambda: not os.listdir(self.install.state / "claims"))
                    usages = [self.install.usage(part) for part in ("driver", "shim")]
                    for unit in ("MiB", "threads", "descriptors"):
                        total = sum(each[unit] for each in usages)
                        self.note(f"Driver and shim after {cycle} cycles", TARGETS.get(unit), total, unit)
                    self.note(f"Driver and shim after {cycle} cycles", None, len(self.install.files()), "files")
