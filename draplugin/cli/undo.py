"""Undo what unprepared claims have left on a node's GPUs: MIG instances, MIG mode and time slices.

A running driver does this by itself, so it is needed only after an uninstall. What a pod still holds, and what
draplugin did not make, is left alone. It exits with 0 if nothing of ours is left, and with 1 otherwise.

  sudo draplugin undo
  kubectl debug node/NODE -it --profile=sysadmin --image=IMAGE -- draplugin undo --host-root=/host
"""

from argparse import ArgumentParser, Namespace

from draplugin.cli.common.host import add_host_arguments, the_machine
from draplugin.cli.common.options import add_path_arguments, driver_name, option
from draplugin.cli.common.output import say
from draplugin.gpu.fake.hardware import FakeHardware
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
    machine = the_machine(arguments, paths, fake=False)
    if paths.fake_hardware.exists() and {g.uuid for g in FakeHardware(paths.fake_hardware).read().gpus} & {
        *machine.changes.uuids()
    }:
        machine = the_machine(arguments, paths, fake=True)
    left = undo_unprepared(paths, machine)
    for line in left or ["Nothing that draplugin changed is left on this node's GPUs."]:
        say(line)
    return 1 if left else 0
