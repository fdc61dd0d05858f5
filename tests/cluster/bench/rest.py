"""What a node costs when little happens: processor time, memory, and requests to the API server."""

import time

from tests.waiting import eventually

REST_SECONDS = 60


def cost_of_a_node(install, workloads, note, samples):
    def requests_during(action):
        before = len(install.requests())
        action()
        time.sleep(3)
        return len(install.requests()) - before

    def restart():
        install.restart("driver")
        install.wait_until_ready()

    def one_pod():
        pod = workloads.running()
        time.sleep(2)
        pod.delete().goes()

    def processor_seconds():
        return sum(install.usage(part)["seconds"] for part in ("driver", "shim"))

    for _ in range(samples):
        with install.kept_down("shim"):
            with install.kept_down("driver"):
                # Or the old pod's container might come back first, and register.
                install.restart("driver")
                eventually(lambda: ["ErrImageNeverPull" in str(pod) for pod in install.pods("driver")] == [True])
            note("Driver is registered, from a cold start", 1.5, install.seconds_to("driver", "registered with"))
        install.wait_until_ready()
        note("API requests: a driver starts", None, requests_during(restart), "")
        note("API requests: one pod", None, requests_during(one_pod), "")
        before, began = processor_seconds(), time.monotonic()
        note("API requests: a minute at rest", None, requests_during(lambda: time.sleep(REST_SECONDS - 3)), "")
        note(
            "Driver and shim at rest",
            0.5,
            100 * (processor_seconds() - before) / (time.monotonic() - began),
            "% of a core",
        )
        for part, target in (("driver", None), ("shim", 30)):
            note(f"Memory at rest (PSS): {part}", target, install.usage(part)["MiB"], "MiB")
            note(f"Threads at rest: {part}", None, install.usage(part)["threads"], "")
