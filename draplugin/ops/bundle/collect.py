"""Collects a bundle's files. A part that cannot be read is noted, and the rest is still collected."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from draplugin import __version__
from draplugin.cluster.api import Api
from draplugin.logs import printable
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.bundle.archive import File, Gap, Part
from draplugin.ops.bundle.cluster import ClusterObjects, Scope, read_cluster
from draplugin.ops.bundle.nodes import NodeReader
from draplugin.ops.bundle.objects import object_files, secrets_of_claims, secrets_of_our_pods
from draplugin.ops.bundle.scrub import REDACTED, Scrubber
from draplugin.ops.text import group_by, naturally
from draplugin.ops.threads import concurrently, start
from draplugin.ops.view.components import is_component, role_of
from draplugin.ops.view.objects import labels_of
from draplugin.timing import Deadline

_HOSTNAME = "kubernetes.io/hostname"
_NODES_AT_ONCE = 16
# A command reads the whole cluster, so it gets this many times a node's time.
_TIMEOUTS_FOR_A_COMMAND = 5
_CONTENTS = f"""\
doctor.txt, status*.txt, why.txt  What those commands printed; doctor and why always look at the whole cluster
versions.json, releases.json      Versions, and each Helm release's settings
cluster/                          API objects: pods.json has draplugin's pods, and workloads.json those with claims
nodes/NODE/*.log                  The logs of draplugin's pods, and of their previous containers
nodes/NODE/DRIVER/                The node's state and journal, from its disk
retirers/                         The retirers' logs

Objects have only the fields of an allow-list: no environment, command or arguments, few annotations, and no other
driver's parameters or data. No Secret is in it. In logs and messages, credentials are replaced by {REDACTED}.
The names of nodes, namespaces, pods and images, the nodes' labels, and the GPUs' UUIDs and serial numbers remain.
"""
# All is well, trouble was found, and the cause is not known.
_HAS_ANSWERED = (0, 3, 4)


@dataclass(frozen=True)
class Command:
    """Each has a process of its own, so one that crashes or hangs costs only itself."""

    file_name: str
    words: Sequence[str]

    def __str__(self) -> str:
        return shlex.join(["draplugin", *self.words])


@dataclass
class Collector:
    api: Api
    scope: Scope
    # --kubeconfig and --context, for the commands that are run.
    cluster_flags: Sequence[str]
    scrub: Scrubber
    # Called with the number of nodes that are done, and of all.
    on_progress: Callable[[int, int], None]
    gaps: list[Gap] = field(default_factory=list)

    def files(self) -> Iterator[File]:
        for part in self._parts():
            if isinstance(part, Gap):
                self.gaps.append(Gap(part.what, self.scrub(part.why)))
            else:
                yield part
        yield File(("README.txt",), self._readme())

    def _parts(self) -> Iterator[Part]:
        cluster = read_cluster(self.api, self.scope)
        self.scrub = self.scrub.plus(secrets_of_our_pods(cluster))
        # Our logs never see other drivers' parameters, of which there may be too many to look for in each.
        thorough = self.scrub.plus(secrets_of_claims(cluster))
        seconds = self.scope.seconds * _TIMEOUTS_FOR_A_COMMAND
        reader = NodeReader(self.api, self.scope, self.scrub)
        retirers = (pod for pod in cluster.our_pods if role_of(pod) == "retirer")
        others = [
            *(start(partial(run_command, c, self.cluster_flags, seconds, thorough)) for c in self._commands(cluster)),
            *(start(partial(reader.read_logs, pod, ("retirers",), Deadline(self.scope.seconds))) for pod in retirers),
        ]
        yield from cluster.gaps
        yield from object_files(cluster, thorough)
        yield from self._node_parts(reader, cluster)
        for future in others:
            yield from future.result()

    def _commands(self, cluster: ClusterObjects) -> Iterator[Command]:
        namespace = [f"--namespace={self.scope.namespace}"] if self.scope.namespace else []
        nodes = [f"--selector={selector}"] if (selector := self._selector(cluster)) else []
        yield Command("doctor.txt", ["doctor", *namespace])
        for driver in sorted(cluster.our_drivers) or [DEFAULT_DRIVER_NAME]:
            name = "status.txt" if driver == DEFAULT_DRIVER_NAME else f"status-{driver}.txt"
            yield Command(name, ["status", "--output=wide", f"--driver-name={driver}", *namespace, *nodes])
        yield Command("why.txt", ["why"])

    def _selector(self, cluster: ClusterObjects) -> str | None:
        """`status` takes several nodes only by their labels, and a node's hostname need not be its name."""
        hostnames = [labels_of(node).get(_HOSTNAME, "") for node in cluster.nodes] if self.scope.nodes else []
        return f"{_HOSTNAME} in ({','.join(hostnames)})" if hostnames and all(hostnames) else self.scope.selector

    def _node_parts(self, reader: NodeReader, cluster: ClusterObjects) -> Iterator[Part]:
        pods = group_by(filter(is_component, cluster.our_pods), lambda pod: pod["spec"].get("nodeName"))
        names = sorted(cluster.node_names, key=naturally)
        calls = [partial(reader.read_node, name, cluster.node.get(name), pods[name]) for name in names]
        self.on_progress(0, len(calls))
        for done, parts in enumerate(concurrently(calls, _NODES_AT_ONCE), 1):
            yield from parts
            self.on_progress(done, len(calls))

    def _readme(self) -> str:
        scope = self.scope
        nodes = ", ".join(scope.nodes) or (f"those with the labels {scope.selector}" if scope.selector else "all")
        lines = [
            f"Collected by draplugin {__version__} at {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC.",
            f"Nodes: {nodes}. Namespace of the releases: {scope.namespace or 'any'}. Lines of each log: {scope.lines}.",
            "",
            *_CONTENTS.splitlines(),
            "",
            "Not collected:" if self.gaps else "Everything could be read.",
            *(f"- {gap}" for gap in self.gaps),
        ]
        return "".join(printable(line) + "\n" for line in lines)


def run_command(command: Command, cluster_flags: Sequence[str], seconds: float, scrub: Scrubber) -> list[Part]:
    # In one of our pods, these variables would turn the commands to that pod's node and driver name.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DRAPLUGIN_")}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "draplugin", *command.words, *cluster_flags],
            env=environment | {"COLUMNS": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return [Gap(f"the output of '{command}'", f"it did not end in {seconds:.0f} s (see --timeout)")]
    has_answered = done.returncode in _HAS_ANSWERED
    # With an answer, the errors have only progress, and whatever a kubeconfig's credential plugin has printed.
    errors = "" if has_answered else done.stderr
    file = File((command.file_name,), scrub(f"$ {command}\n{done.stdout}{errors}\nExit code: {done.returncode}\n"))
    why = errors.strip().rpartition("\n")[2].removeprefix("draplugin: ") or f"it ended with {done.returncode}"
    return [file] if has_answered else [file, Gap(f"the output of '{command}'", why)]
