"""Run this node's MPS control daemons: one for each claim that the driver asks one for.

When it is told to stop, it stays until the claims of its own daemons have ended. It needs root and the host's PIDs.
"""

import socket
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import replace

from draplugin.cli.common.host import (
    add_host_arguments,
    add_mps_shm_argument,
    machine_with_changes,
    mps_shm_dir,
)
from draplugin.cli.common.options import add_node_arguments, node_settings, option, stop_signal
from draplugin.cluster.quantity import quantity
from draplugin.gpu.scanner import Machine
from draplugin.loops import Loop
from draplugin.mps.clean_up import CleanUp
from draplugin.mps.supervisor import Supervisor
from draplugin.ops.node.undo import end_unprepared_mps_daemons, undo_unprepared
from draplugin.plugin.probes import serve_probes
from draplugin.plugin.watchdog import MountedDirectories, Watchdog, is_in_pod


def size(text: str) -> int:
    with suppress(ValueError):
        if (count := int(quantity(text))) >= 1 << 20:
            return count
    raise ArgumentTypeError(f"{text!r} is not a size of at least 1Mi, such as 4Gi")


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)
    add_host_arguments(parser)
    add_mps_shm_argument(parser)
    option(parser, "--mps-shm-size", size, "4Gi", "the bound on each claim's /dev/shm")
    option(parser, "--pod-name", str, None, "tells its daemons from those of another pod; by default the host name")
    parser.add_argument("--drain", action="store_true", help="drain in the place of a process that has crashed")


def run(arguments: Namespace) -> None:
    wait_for_stop = stop_signal()
    settings = node_settings(arguments)
    paths = settings.paths

    def machine() -> Machine:
        """It loads no kernel module, since that may have been unloaded for an upgrade."""
        return replace(machine_with_changes(arguments, paths), load_module=None)

    clean_up = CleanUp(
        paths=paths,
        changes=machine().changes,
        end_daemons=lambda: end_unprepared_mps_daemons(paths, machine()),
        undo=lambda: undo_unprepared(paths, machine()),
    )
    pod, shm = arguments.pod_name or socket.gethostname(), mps_shm_dir(arguments)
    supervisor = Supervisor(paths=paths, shm=shm, shm_bytes=arguments.mps_shm_size, pod=pod, clean_up=clean_up)
    if settings.probe_port:
        serve_probes(settings.probe_port, {"/readyz": supervisor.why_not_ready})
    if is_in_pod():
        mounts = MountedDirectories(paths.state.parent, shm)
        Loop(
            "checking on this process", Watchdog(mounts.why_stale, mounts.why_stale, supervisor.will_be_restarted).step
        ).start()
    supervisor.run(None if arguments.drain else wait_for_stop)
