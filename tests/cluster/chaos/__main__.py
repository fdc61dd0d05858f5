"""`make chaos`: pods churn on a real cluster while faults strike, and the promises are checked from outside."""

import argparse
import sys
from functools import partial

from draplugin.claims.folder import Folder
from draplugin.claims.journal import Journal
from tests.cluster.chaos.run import run
from tests.cluster.install import Install
from tests.cluster.workloads import Workloads
from tests.harness import host
from tests.harness.cluster import Cluster

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("version")
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4])
parser.add_argument("--seconds", type=int, default=420, help="of faults, for each seed")
arguments = parser.parse_args()
if reason := host.why_not():
    sys.exit(f"This machine cannot host a cluster ({reason}).")
for seed in arguments.seeds:
    with Cluster(arguments.version, all_gates=True) as cluster:
        install = Install(cluster)
        try:
            run(install, Workloads(cluster), seed, arguments.seconds, partial(print, flush=True))
        except BaseException:
            print(cluster.attempt("kubectl", "get", "pods,resourceclaims", "-A")[1], cluster.logs("kubelet", 80))
            for entry in Journal(Folder(install.state)).entries()[-300:]:
                print(*entry.values())
            raise
