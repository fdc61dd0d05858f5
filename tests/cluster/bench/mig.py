"""What a dynamic MIG instance costs of our own. The fake NVML answers at once."""

import statistics
import time

from tests.cluster.bench.calls import Calls, milliseconds, prepare
from tests.waiting import eventually

TARGET_MILLISECONDS = 100
SEVEN = [f"gpu-0-mig-1g10gb-19-{start}" for start in range(7)]
ROUNDS = 4
# Long enough for what a change causes in the background, such as the scan that follows it.
BACKGROUND_SECONDS = 6


def instances_on_demand(install, workloads, note, samples):
    def is_untouched():
        return not any(gpu.mig_mode for gpu in install.hardware.read().gpus) and not changes()

    def changes():
        return list(install.state.with_name("draplugin-changes").glob("*.json"))

    def processor_milliseconds():
        time.sleep(BACKGROUND_SECONDS)
        return install.usage("driver")["seconds"] * 1000

    install.upgrade("dynamicMig=true")
    install.wait_until_ready()
    calls = Calls(install, workloads, note)
    claims = list(map(calls.allocated, SEVEN))
    with calls.plugin() as plugin:
        for _ in range(samples * ROUNDS):
            before = processor_milliseconds()
            first, *others = times = [milliseconds(prepare, plugin, claim) for claim in claims]
            used = processor_milliseconds() - before
            note("A MIG instance: the mean of seven on one GPU", TARGET_MILLISECONDS, statistics.mean(times), "ms")
            note("A MIG instance: the first, which turns MIG mode on", TARGET_MILLISECONDS, first, "ms")
            note("A MIG instance: each further one", TARGET_MILLISECONDS, statistics.median(others), "ms")
            note("A MIG instance: processor time of driver and workers", TARGET_MILLISECONDS, used / len(SEVEN), "ms")
            plugin.unprepare(claims)
            eventually(is_untouched, "the instances to be destroyed")
    note("Memory with dynamicMig (PSS): driver", None, install.usage("driver")["MiB"], "MiB")
    install.upgrade()
    install.wait_until_ready()
