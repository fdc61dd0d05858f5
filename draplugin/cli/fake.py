"""Break, mend, partition and load fake GPUs: on the node as root, or from anywhere with --node.

draplugin fake xid gpu-0 79
draplugin fake fault gpu-1 thermal --node kind-worker
draplugin fake repair
draplugin fake mig gpu-0 3g.40gb 1g.10gb 1g.10gb
draplugin fake load gpu-0 85 --memory 40Gi
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress

from draplugin.cli.common.on_node import add_where_arguments, local_paths, pass_to_node
from draplugin.cli.common.options import between
from draplugin.cli.common.output import say
from draplugin.cluster.quantity import quantity
from draplugin.errors import Problem
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.load import instance_named, set_load
from draplugin.ops.node.gpus import NodeGpus


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    xid = actions.add_parser("xid", help="raise an XID; 79 also takes the GPU off the bus")
    lose = actions.add_parser("lose", help="take a GPU off the bus, with no event")
    fault = actions.add_parser("fault", help="give a GPU a fault that raises no XID")
    hang = actions.add_parser("hang", help="make every NVML call hang")
    repair = actions.add_parser("repair", help="end the hang, and mend and reset one GPU or all")
    mig = actions.add_parser("mig", help="make MIG instances as an admin would; with no profile, leave MIG mode")
    load = actions.add_parser("load", help="make a GPU look busy to `top` and the metrics; 0 ends that")
    for action in (xid, lose, fault, mig):
        action.add_argument("gpu")
    load.add_argument("gpu", help="a GPU, or a MIG device as `status` names it")
    load.add_argument("what", metavar="PERCENT", type=percent, help="its use, from 0 to 100")
    load.add_argument("--memory", type=memory, help="how much is in use, such as 40Gi (default: that percentage)")
    load.add_argument("--instance", type=between(0, 14), help="in MIG mode: the instance, by its ID")
    load.add_argument("--video", action="store_true", help="load the video decoder, and run no kernels")
    mig.add_argument("profiles", nargs="*", type=str.lower)
    xid.add_argument("--instance", type=between(0, 14), help="attribute it to this MIG instance, by its ID")
    xid.add_argument("--pid", type=between(1, 1 << 22), help="name this process of the node as its cause")
    xid.add_argument("--process", help="with --pid: the name of that process")
    xid.add_argument("what", metavar="XID", type=between(1, 999))
    fault.add_argument("what", type=str.lower, choices=faults.FAULTS)
    repair.add_argument("gpu", nargs="?")
    for action in (xid, lose, fault, hang, repair, mig, load):
        add_where_arguments(action)
    parser.set_defaults(
        gpu=None, what=None, profiles=[], instance=None, memory=None, video=False, pid=None, process=None
    )


def percent(text: str) -> int:
    return between(0, 100)(text.strip().removesuffix("%"))


def memory(text: str) -> int:
    with suppress(ValueError):
        if (size := int(quantity(text.strip().removesuffix("B")))) >= 0:
            return size
    raise ArgumentTypeError(f"{text!r} is not an amount of memory, such as 512Mi or 40Gi")


def run(arguments: Namespace) -> int:
    if arguments.node:
        words = [str(word) for word in (arguments.gpu, arguments.what, *arguments.profiles) if word is not None]
        options = ("instance", "memory", "pid", "process")
        flags = [f"--{name}={value}" for name in options if (value := vars(arguments)[name]) is not None]
        flags += ["--video"] if arguments.video else []
        return pass_to_node(arguments, ["fake", arguments.action, *flags], words)
    paths = local_paths(arguments)
    hardware, node = FakeHardware(paths.fake_hardware), NodeGpus(paths)
    names = {row.uuid: row.name for row in node.report().gpus}
    try:
        fakes = {gpu.uuid for gpu in hardware.read().gpus}
    except FileNotFoundError:
        fakes = set()
    gpu, _, part = arguments.gpu.lower().partition("-mig-") if arguments.action == "load" else (arguments.gpu, "", "")
    uuid = node.find(gpu).uuid if gpu else ""
    if not fakes or (uuid and uuid not in fakes):
        raise Problem("this works only on fake GPUs: install the chart with fakeGpus.count")
    match arguments.action:
        case "xid":
            faults.raise_xid(hardware, uuid, arguments.what, arguments.instance, arguments.pid, arguments.process or "")
        case "lose":
            faults.lose(hardware, uuid)
        case "fault":
            faults.add_fault(hardware, uuid, arguments.what)
        case "mig":
            faults.partition(hardware, uuid, arguments.profiles)
        case "load":
            instance = instance_named(hardware, uuid, part) if part else arguments.instance
            set_load(hardware, uuid, arguments.what, arguments.memory, instance, is_video=arguments.video)
        case "hang":
            faults.hang(hardware)
        case "repair":
            for blocked in faults.repair(hardware, [uuid] if uuid else fakes):
                say(f"{names.get(blocked, blocked)} is mended but not reset, since the driver has it open.")
    return 0
