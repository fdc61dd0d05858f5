"""When each fault strikes. All nodes have faults of their own at once, and then the cluster has one, and so on."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.cluster.chaos.faults import OF_A_NODE, OF_GPUS_AND_FILES, OF_THE_CLUSTER, Faults

_SECONDS_BETWEEN_FAULTS_OF_THE_CLUSTER = 35


def shuffled_forever(kinds, dice):
    """Each kind has its turn before any comes again."""
    while True:
        yield from dice.sample(kinds, len(kinds))


class Schedule:
    def __init__(self, installs, workloads, settings, seed, say):
        self.struck = Counter()
        self._installs, self._say, self._dice = installs, say, random.Random(f"faults {seed}")
        self._faults = {
            each: Faults(each, workloads, settings, random.Random(f"faults {seed} {each.node.name}"))
            for each in installs
        }
        self._of_a_node = {each: shuffled_forever(OF_A_NODE, faults.dice) for each, faults in self._faults.items()}
        self._of_the_cluster = shuffled_forever(OF_THE_CLUSTER, self._dice)

    def run_while(self, goes_on):
        while goes_on():
            end = time.monotonic() + _SECONDS_BETWEEN_FAULTS_OF_THE_CLUSTER
            _at_once(*(partial(self._strike_node, each, end, goes_on) for each in self._installs))
            if goes_on():
                self._strike_cluster()

    def _strike_node(self, install, end, goes_on):
        while goes_on() and time.monotonic() < end:
            time.sleep(self._faults[install].dice.uniform(0.5, 2))
            self._strike(install, next(self._of_a_node[install]), then_ready=[install])

    def _strike_cluster(self):
        victim, *others = self._dice.sample(self._installs, len(self._installs))
        kind, lesser = next(self._of_the_cluster), self._dice.choice(OF_GPUS_AND_FILES)
        _at_once(
            partial(self._strike, victim, kind, then_ready=self._installs),
            *(partial(self._strike, each, lesser, then_ready=[]) for each in others),
        )
        for each in others:
            each.wait_until_ready()

    def _strike(self, install, kind, then_ready):
        began = time.monotonic()
        self._say(f"{kind} on {install.node.name}")
        getattr(self._faults[install], f"do_{kind}")()
        ended = time.monotonic()
        for each in then_ready:
            each.wait_until_ready()
        self.struck.update([kind])
        self._say(f"  {kind} on {install.node.name} took {ended - began:.0f} + {time.monotonic() - ended:.0f} s")


def _at_once(first, *others):
    """The first runs in this thread, since a rebooted node dies with the thread that powered it on."""
    with ThreadPoolExecutor() as threads:
        futures = [threads.submit(call) for call in others]
        first()
        for future in futures:
            future.result()
