"""Run this node's MPS control daemons: one for each claim that the driver asks one for.

When it is told to stop, it stays until the claims of its own daemons have ended. It needs root and the host's PIDs.
"""

import socket
from argparse import ArgumentParser, Namespace

from draplugin.cli.common.host import (
    add_host_arguments,
    add_mps_shm_argument,
    machine_with_changes,
    mps_shm_dir,
    the_machine,
)
from draplugin.cli.common.options import add_node_arguments, node_settings, option, stop_signal
from draplugin.mps.supervisor import Supervisor
from draplugin.ops.node.undo import undo_unprepared
from draplugin.plugin.probes import serve_probes


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)
    add_host_arguments(parser)
    add_mps_shm_argument(parser)
    option(parser, "--pod-name", str, None, "tells its daemons from those of another pod; by default the host name")
    parser.add_argument("--drain", action="store_true", help="drain in the place of a process that has crashed")


def run(arguments: Namespace) -> None:
    stop = stop_signal()
    if arguments.drain:
        stop.set()
    settings = node_settings(arguments)
    paths = settings.paths
    supervisor = Supervisor(
        paths=paths,
        shm=mps_shm_dir(arguments),
        pod=arguments.pod_name or socket.gethostname(),
        changes=the_machine(arguments, paths, fake=False).changes,
        undo=lambda: undo_unprepared(paths, machine_with_changes(arguments, paths)),
    )
    if settings.probe_port:
        serve_probes(settings.probe_port, {"/readyz": supervisor.why_not_ready})
    supervisor.run(stop)
