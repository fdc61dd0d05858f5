"""One seeded run. The seed fixes the faults and the kinds of pod; how they interleave is up to the machine."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

from draplugin.storage.journal import Journal
from draplugin.storage.safe_dir import SafeDir
from tests.cluster.chaos.churn import JOBS, Churn
from tests.cluster.chaos.cpu_shares import favour_pods
from tests.cluster.chaos.schedule import Schedule
from tests.cluster.healing import HEALING_ALL
from tests.cluster.install import GPUS, Install
from tests.harness import tools
from tests.waiting import eventually


def run(install, workloads, seed, seconds, say=print):
    with ExitStack() as stack:
        for node in install.cluster.nodes:
            node.reboot(partial(stack.enter_context, _small_disk(Install(install.cluster, node).state)))
        return _run(install, workloads, seed, seconds, say)


@contextmanager
def _small_disk(directory):
    """It is mounted from outside while the node is off, and so outlasts reboots as a disk does."""
    directory.mkdir(parents=True, exist_ok=True)
    tools.run("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", directory)
    try:
        yield
    finally:
        tools.run("umount", "--lazy", directory)


def _run(install, workloads, seed, seconds, say):
    # With shares by capacity, a GPU is exclusive only by booking all of it. Half the seeds have them.
    by_capacity = seed % 2 == 1
    settings = ["dynamicMig=true", "mps.enabled=true", *HEALING_ALL, "health.pollSeconds=2"]
    if by_capacity:
        settings.append("consumableShares=memory")
    installs = [install, *(Install(install.cluster, node) for node in install.cluster.nodes[1:])]
    install.install(*settings)
    for each in installs:
        eventually(lambda each=each: sum("-" not in name[4:] for name in each.offered()) == GPUS, "all GPUs")
        favour_pods(each.node)
    churn, done = Churn(installs, workloads, random.Random(f"pods {seed}"), by_capacity), threading.Event()

    def say_when(what):
        say(f"{time.strftime('%T')}, after {churn.created.total()} pods: {what}")

    schedule = Schedule(installs, workloads, settings, seed, say_when)

    def keep_churning():
        while not done.wait(0.25):
            churn.step()

    with ThreadPoolExecutor() as threads:
        churning, end = threads.submit(keep_churning), time.monotonic() + seconds
        try:
            schedule.run_while(lambda: time.monotonic() < end and not churning.done())
        finally:
            done.set()
            # A broken promise comes first: once the churn has stopped, a fault may wait in vain.
            churning.result()

    install.cluster.request("DELETE", f"{JOBS}?propagationPolicy=Background")
    eventually(lambda: churn.step(winding_down=True) == 0, "the last pods to go", seconds=300)

    for each in installs:
        _check_nothing_is_left_of_claims(each)
    install.uninstall()
    for each in installs:
        each.wait_until_nothing_is_left()
    say(
        f"Seed {seed}: {churn.created.total()} pods, of which {len(churn.ran)} ran "
        f"({sum(name.startswith('mps-') for name in churn.ran)} with MPS); "
        f"{schedule.struck.total()} faults; "
        f"Terminating for {churn.longest_terminating:.0f} s at most."
    )
    return churn, schedule.struck


def _check_nothing_is_left_of_claims(install):
    def is_untouched():
        hardware = install.hardware
        is_partitioned = any(gpu.mig_mode or gpu.instances for gpu in hardware.read().gpus)
        return not (hardware.time_slices() or hardware.compute_modes() or is_partitioned)

    eventually(is_untouched, "the hardware to be as it was")
    eventually(lambda: not [file for file in install.files() if "claim" in str(file)], "the claims' files to go")
    eventually(lambda: not install.cluster.get(f"/api/v1/nodes/{install.node.name}")["spec"].get("taints"), "no taint")
    for state in install.state.parents[1].glob("*/draplugin"):
        assert [entry for entry in Journal(SafeDir(state)).entries() if "traceback" in entry] == []
