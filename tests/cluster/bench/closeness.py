"""How well connected the GPUs are that pods get, on a host with two sockets and four pairs joined by NVLink bridges.

Pods that ask for nvidia.com/gpu come and go at random, one at a time. The same sequence is then played to two rules.
"""

import itertools
import random
import statistics
from functools import cache

from tests.cluster.install import GPUS
from tests.waiting import eventually

EVENTS_PER_SAMPLE = 100
SIZES, WEIGHTS = (1, 2, 4), (5, 3, 2)


def score(gpus):
    """As NVIDIA's device plugin counts: 100 for each of a pair's 12 links, and 50, 20 or 10 for its PCI path."""
    return sum(1250 if a // 2 == b // 2 else 20 if a // 4 == b // 4 else 10 for a, b in itertools.combinations(gpus, 2))


@cache
def best_division(free, size):
    if len(free) < size:
        return score(free), ()
    rests = ((one, tuple(gpu for gpu in free if gpu not in one)) for one in itertools.combinations(free, size))
    divisions = ((one, *best_division(rest, size)) for one, rest in rests)
    return max(((score(one) + total, (one, *sets)) for one, total, sets in divisions), key=lambda each: each[0])


def by_the_plugins_rule(free, size, chance):
    """Single GPUs all tie, and the kubelet lists the free ones in no order."""
    return [chance.choice(free)] if size == 1 else max(best_division(free, size)[1], key=score)


def events(count):
    """Each is a pod's number and its size, or 0 for its end."""
    chance, running = random.Random(0), {}
    for number in range(count):
        (size,) = chance.choices(SIZES, WEIGHTS)
        if running and (chance.random() < 0.5 or sum(running.values()) + size > GPUS):
            del running[ended := chance.choice(list(running))]
            yield ended, 0
        else:
            running[number] = size
            yield number, size


def play(sequence, start, end=lambda number: None):
    """The scores of the sets by their size, and for single GPUs whether they broke a pair when they need not have."""
    held, results = {}, {size: [] for size in SIZES}
    for number, size in sequence:
        if not size:
            del held[number]
            end(number)
            continue
        free = tuple(gpu for gpu in range(GPUS) if not any(gpu in gpus for gpus in held.values()))
        held[number] = gpus = start(number, size, free)
        has_spare = any(gpu ^ 1 not in free for gpu in free)
        results[size].append(score(gpus) if size > 1 else 100 * (has_spare and gpus[0] ^ 1 in free))
    return results


def close_gpus(install, workloads, note, samples):
    def start(number, size, _):
        pods[number] = pod = workloads.limited(size).wait_until_running()
        return [int(name.removeprefix("gpu-")) for name in pod.devices()]

    def writes():
        return sum(each["metadata"]["generation"] for each in install.slices())

    install.upgrade("fakeGpus.model=a100-pcie")
    install.wait_until_ready()
    eventually(lambda: str(install.devices()).count("pcieSwitch") == GPUS, "the other host")
    pods, sequence, before, chance = {}, list(events(samples * EVENTS_PER_SAMPLE)), writes(), random.Random(0)
    rules = {
        "draplugin": play(sequence, start, lambda number: pods.pop(number).delete().goes()),
        "the device plugin's rule": play(sequence, lambda _, size, free: by_the_plugins_rule(free, size, chance)),
        "a fixed order": play(sequence, lambda _, size, free: free[:size]),
    }
    for size, (rule, results) in itertools.product((2, 4, 1), rules.items()):
        what = f"pods of {size} GPUs, mean score" if size > 1 else "pods of 1 GPU that broke a pair beside a spare GPU"
        unit = "points" if size > 1 else "%"
        note(f"Close GPUs: {len(results[size])} {what}: {rule}", None, statistics.mean(results[size]), unit)
    note("Close GPUs: slice writes for each start or end of a pod", None, (writes() - before) / len(sequence), "writes")
    workloads.clear()
    install.upgrade()
    install.wait_until_ready()
