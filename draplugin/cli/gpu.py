"""See and steer a node's GPUs: on the node as root, or from anywhere with --node.

A GPU is named by its device name, UUID, index or PCI address.

  draplugin gpu list --node gpu-node-1
  draplugin gpu cordon gpu-3 --reason "fan noise" --node gpu-node-1
  draplugin gpu pause && upgrade-the-nvidia-driver && draplugin gpu resume
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace

from draplugin.cli.common.node_output import say_gpus
from draplugin.cli.common.on_node import add_where_arguments, local_paths, pass_to_node
from draplugin.cli.common.output import add_output_argument, say, say_json
from draplugin.health.overrides import Overrides
from draplugin.ops.node.gpus import NodeGpus

_ACTIONS = {
    "list": "show the driver's mode, and each GPU's health",
    "cordon": "allocate a GPU to no new claim, and let go of it; this lasts through reboots",
    "uncordon": "end a cordon",
    "clear": "forget a GPU's past faults, or a GPU that was removed",
    "pause": "let go of NVML and offer no GPUs, so that the NVIDIA driver can be unloaded",
    "resume": "end a pause",
}
_FOR_ONE_GPU = ("cordon", "uncordon", "clear")


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in _FOR_ONE_GPU:
            action.add_argument("gpu")
        if name == "cordon":
            action.add_argument("--reason", default="", help="shown by 'gpu list'")
        if name == "list":
            add_output_argument(action)
        add_where_arguments(action)


def run(arguments: Namespace) -> int:
    if arguments.node:
        flags = [
            f"--{name}={value}" for name, value in vars(arguments).items() if name in ("reason", "output", "timeout")
        ]
        gpu = ["--", arguments.gpu] if arguments.action in _FOR_ONE_GPU else []
        return pass_to_node(arguments, ["gpu", arguments.action, *flags, *gpu])
    node = NodeGpus(local_paths(arguments))
    if arguments.action == "list":
        _list(node, arguments.output)
        return 0
    row = node.find(arguments.gpu) if arguments.action in _FOR_ONE_GPU else None
    done = node.override(lambda overrides: _changed(overrides, arguments, row.uuid if row else ""), arguments.timeout)
    what = f"{arguments.action} {row.name}" if row else arguments.action
    say(f"{what}: done" if done else f"{what}: saved for when the driver starts")
    return 0


def _changed(overrides: Overrides, arguments: Namespace, uuid: str) -> Overrides:
    match arguments.action:
        case "cordon":
            return replace(overrides, cordons={**overrides.cordons, uuid: arguments.reason})
        case "uncordon":
            return replace(overrides, cordons={other: why for other, why in overrides.cordons.items() if other != uuid})
        case "clear":
            return replace(overrides, clears={**overrides.clears, uuid: overrides.serial})
    return replace(overrides, paused=arguments.action == "pause")


def _list(node: NodeGpus, output: str) -> None:
    report, running = node.report(), node.driver_is_running()
    if output == "json":
        rows = [asdict(row) for row in report.gpus]
        say_json({"driver_running": running, "mode": report.mode, "why": report.why, "gpus": rows})
        return
    say_gpus(report.mode, report.why, report.gpus, has_driver=running)
