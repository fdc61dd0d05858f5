"""`make chaos`: pods churn on a real cluster while faults strike, and the promises are checked from outside."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.cluster.chaos.run import run
from tests.cluster.install import Install
from tests.cluster.workloads import Workloads
from tests.harness import host
from tests.harness.cluster import Cluster


def say(line):
    """In one write, since each node's faults have a thread of their own."""
    print(f"{line}\n", end="", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("version", help="of Kubernetes, or a directory with its programs")
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4])
parser.add_argument("--seconds", type=int, default=420, help="of faults, for each seed")
parser.add_argument("--containerd", default="1", help="1, 2 or a directory with containerd in it")
arguments = parser.parse_args()
if reason := host.why_not():
    sys.exit(f"This machine cannot host a cluster ({reason}).")
for seed in arguments.seeds:
    cluster = Cluster(arguments.version, gates=True, containerd=arguments.containerd)
    with cluster, cluster.another_node() as node2:
        install = Install(cluster)
        try:
            run(install, Workloads(cluster), seed, arguments.seconds, say)
        except BaseException:
            print(cluster.attempt("kubectl", "get", "pods,resourceclaims", "-A")[1], cluster.attempt("ps", "-ef")[1])
            cluster.attempt("kill", "-USR1", *install.pids("driver"), *install.pids("shim"))
            print(cluster.attempt("draplugin", "status", "--local", "--journal=0")[1])
            (kept := Path(tempfile.mkdtemp(prefix="draplugin-chaos-")) / "logs").write_text(
                "".join(Install(cluster, node).log() + node.logs(lines=10**6) for node in (cluster, node2))
            )
            for node in cluster.nodes:
                for journal in node.path(f"{cluster.kubelet_dir}/plugins").glob("*/draplugin/journal*"):
                    shutil.copy(journal, kept.with_name(f"{node.name}-{journal.parts[-3]}-{journal.name}"))
            print(f"The logs and the journals are in {kept.parent}.")
            raise
