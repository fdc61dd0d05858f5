"""Undo what unprepared claims have left on a node's GPUs: MIG instances, MIG mode, time slices and compute modes.

A running driver does this by itself, so it is needed only if one was dead at an uninstall. What a pod still
holds, and what draplugin did not make, is left alone. It exits with 0 if nothing of ours is left, and with 1 otherwise.

  sudo draplugin undo
  kubectl debug node/NODE -it --profile=sysadmin --image=IMAGE -- draplugin undo --host-root=/host
"""

from argparse import ArgumentParser, Namespace

from draplugin.cli.common.host import add_host_arguments, machine_with_changes
from draplugin.cli.common.options import add_path_arguments, driver_name, option
from draplugin.cli.common.output import say
from draplugin.gpu.host_files.root import Root
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.node.undo import undo_unprepared
from draplugin.paths import NodePaths


def add_arguments(parser: ArgumentParser) -> None:
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    add_path_arguments(parser)
    add_host_arguments(parser)


def run(arguments: Namespace) -> int:
    host = Root(arguments.host_root)
    kubelet_dir, cdi_dir = (host.local(host.resolve(str(each))) for each in (arguments.kubelet_dir, arguments.cdi_dir))
    paths = NodePaths(kubelet_dir, cdi_dir, arguments.driver_name)
    paths.check_kubelet_dir()
    left = undo_unprepared(paths, machine_with_changes(arguments, paths))
    for line in left or ["Nothing that draplugin changed is left on this node's GPUs."]:
        say(line)
    return 1 if left else 0
