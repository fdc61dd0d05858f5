"""`make bench`: one table of figures from a real cluster, beside the targets. It asserts nothing."""

import argparse
import statistics
import sys
from collections import defaultdict
from functools import partial

from tests.cluster.bench.calls import Calls
from tests.cluster.bench.closeness import close_gpus
from tests.cluster.bench.healing import a_gpu_fails_under_a_job
from tests.cluster.bench.mig import instances_on_demand
from tests.cluster.bench.recovery import Recovery
from tests.cluster.bench.rest import cost_of_a_node
from tests.cluster.install import Install
from tests.cluster.workloads import Workloads
from tests.harness import host
from tests.harness.cluster import Cluster

PARTS = {
    "rest": lambda *stage: partial(cost_of_a_node, *stage),
    "calls": lambda *stage: Calls(*stage).beside_the_baseline,
    "mig": lambda *stage: partial(instances_on_demand, *stage),
    "soak": lambda *stage: Calls(*stage).soak,
    "growth": lambda *stage: Calls(*stage).in_a_crowd,
    "recovery": lambda *stage: Recovery(*stage).run,
    "healing": lambda *stage: partial(a_gpu_fails_under_a_job, *stage),
    "closeness": lambda *stage: partial(close_gpus, *stage),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--samples", type=int, default=3)
    arguments = parser.parse_args()
    if reason := host.why_not():
        sys.exit(f"This machine cannot host a cluster ({reason}).")
    figures = defaultdict(list)

    def note(what, target, value, unit="s"):
        figures[what, unit, target].append(value)

    try:
        with Cluster(arguments.version, gates=True) as cluster:
            install, workloads = Install(cluster), Workloads(cluster)
            install.install()
            for name in arguments.only or PARTS:
                print(f"{name}...", file=sys.stderr)
                PARTS[name](install, workloads, note)(arguments.samples)
                workloads.clear()
    finally:
        print(f"| Kubernetes {arguments.version} | Unit | Median | Worst | Target |\n|---|---|---|---|---|")
        for (what, unit, target), values in figures.items():
            print(f"| {what} | {unit} | {statistics.median(values):.4g} | {max(values):.4g} | {target or ''} |")


main()
