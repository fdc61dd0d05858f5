"""See and steer a node's GPUs: on the node as root, or from anywhere with --node.

A GPU is named by its device name, UUID, index or PCI address. list, cordon, uncordon, clear and reset also take many
GPUs, with --all, -l, --xid or --code. A change to many shows them and asks first, and exits with 1 if it fails for any.

  draplugin gpu list --node gpu-node-1
  draplugin gpu cordon gpu-3 --reason "fan noise" --node gpu-node-1
  draplugin gpu drain gpu-3 --node gpu-node-1 && draplugin gpu reset gpu-3 --node gpu-node-1
  draplugin gpu clear --xid 48 -l pool=training
  draplugin gpu cordon --code thermal --reason "ticket 12" --yes && draplugin gpu uncordon --reason "ticket 12"
  draplugin gpu pause && upgrade-the-nvidia-driver && draplugin gpu resume
"""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict, replace

import msgspec

from draplugin.cli.common.diagnostics import signals_as_ctrl_c
from draplugin.cli.common.many_gpus import add_choice_arguments, is_for_many, run_for_many
from draplugin.cli.common.node_output import say_gpus, say_history
from draplugin.cli.common.on_node import add_where_arguments, ask_node, local_paths, pass_to_node
from draplugin.cli.common.output import add_output_argument, is_for_program, say, say_body
from draplugin.cluster.api import Api
from draplugin.driver.devices import gpu_of
from draplugin.driver.reports import GpuRow
from draplugin.errors import Problem
from draplugin.gpu.model import canonical
from draplugin.health.overrides import Overrides
from draplugin.health.timeline import Happening
from draplugin.ops.drain_gpu import GpuDrain
from draplugin.ops.node.gpus import NodeGpus, find_gpu

_ACTIONS = {
    "list": "show the driver's mode, and each GPU's health",
    "history": "show a GPU's faults, evictions, resets and cordons, and its serial number",
    "cordon": "allocate a GPU to no new claim, and let go of it; this lasts through reboots",
    "drain": "cordon a GPU, evict its pods within their PodDisruptionBudgets, and wait for them to go",
    "reset": "reset a GPU that no container has, put back its settings, and test it",
    "uncordon": "end a cordon",
    "clear": "forget a GPU's past faults, or a GPU that was removed",
    "pause": "let go of NVML and offer no GPUs, so that the NVIDIA driver can be unloaded",
    "resume": "end a pause",
}
_MOST_REASON_BYTES = 4096
_FOR_THE_NODE = ("list", "pause", "resume")
_FOR_MANY = ("list", "cordon", "uncordon", "clear", "reset")
_HAPPENINGS = {"cordon": Happening.CORDONED, "uncordon": Happening.UNCORDONED, "clear": Happening.CLEARED}


def reason(text: str) -> str:
    if (size := len(json.dumps(text))) > _MOST_REASON_BYTES:
        raise ArgumentTypeError(f"it takes {size} bytes to store, and the limit is {_MOST_REASON_BYTES}: shorten it")
    return text


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name not in _FOR_THE_NODE:
            action.add_argument("gpu", nargs="?" if name in _FOR_MANY else None)
        if name in ("cordon", "drain"):
            action.add_argument("--reason", type=reason, default="", help="shown by 'gpu list' and 'gpu history'")
        if name in ("list", "history"):
            add_output_argument(action)
        add_where_arguments(action)
        if name in _FOR_MANY:
            add_choice_arguments(action, name)
        action.set_defaults(refuse=action.error)


def run(arguments: Namespace) -> int:
    if vars(arguments).get("selector") == "":
        arguments.refuse("-l is empty: for every node, give --all")
    if arguments.action not in _FOR_THE_NODE and arguments.gpu is None and not is_for_many(arguments):
        arguments.refuse("name a gpu, or choose many with --all, -l, --xid or --code")
    if is_for_many(arguments):
        return run_for_many(arguments, ["draplugin", "gpu", arguments.action, *_flags(arguments)])
    if vars(arguments).get("dry_run"):
        arguments.refuse("--dry-run looks at the cluster: give --node, --all, -l, --xid or --code")
    if arguments.action == "drain":
        return _drain(arguments)
    if arguments.node:
        return _on_node(arguments, arguments.action)
    node = NodeGpus(local_paths(arguments))
    match arguments.action:
        case "list":
            _list(node, arguments.output)
        case "history":
            _history(node, arguments.gpu, arguments.output)
        case "reset":
            gpu = node.find(node.find(arguments.gpu).uuid)  # The name of a MIG instance means its GPU.
            node.reset(gpu, arguments.timeout, say)
            say(f"reset {gpu.name}: done")
        case _:
            _override(node, arguments)
    return 0


def _flags(arguments: Namespace) -> list[str]:
    return [f"--{name}={value}" for name, value in vars(arguments).items() if name in ("reason", "timeout")]


def _on_node(arguments: Namespace, action: str) -> int:
    gpu = [] if action in _FOR_THE_NODE else [arguments.gpu]
    return pass_to_node(arguments, ["gpu", action, *_flags(arguments)], gpu)


def _override(node: NodeGpus, arguments: Namespace) -> None:
    row = None if arguments.action in _FOR_THE_NODE else node.find(arguments.gpu)
    if row:
        node.timeline.add(row.uuid, _HAPPENINGS[arguments.action], row.name, getattr(arguments, "reason", ""))
    done = node.override(lambda overrides: _changed(overrides, arguments, row.uuid if row else ""), arguments.timeout)
    what = f"{arguments.action} {row.name}" if row else arguments.action
    say(f"{what}: done" if done else f"{what}: saved for when the driver starts")


def _drain(arguments: Namespace) -> int:
    if not arguments.node:
        raise Problem("a drain evicts pods with your own credentials, so run it where kubectl works, and give --node")
    api = Api(arguments.kubeconfig, arguments.context)
    status, output, errors = ask_node(api, arguments, ["gpu", "list", "--output=json"], ["driver"])
    if status:
        raise Problem(errors.strip().removeprefix("draplugin: "))
    row = find_gpu(msgspec.convert(json.loads(output)["gpus"], list[GpuRow]), arguments.gpu)
    arguments.reason = arguments.reason or row.cordon or ""
    if status := _on_node(arguments, "cordon"):
        return status
    drain = GpuDrain(api=api, driver_name=arguments.driver_name, node=arguments.node, gpu=gpu_of(row.name), say=say)
    # The drain may have tainted the node, and removes that taint on its way out.
    with signals_as_ctrl_c():
        if not drain.run(arguments.timeout):
            raise Problem(f"{drain.gpu} is not drained after {arguments.timeout} s. It stays cordoned; run this again")
    say(f"drain {drain.gpu}: done")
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
    if is_for_program(output):
        rows = [asdict(row) for row in report.gpus]
        say_body(output, {"driver_running": running, "mode": report.mode, "why": report.why, "gpus": rows})
        return
    say_gpus(report.mode, report.why, report.gpus, has_driver=running, wide=output == "wide")


def _history(node: NodeGpus, text: str, output: str) -> None:
    try:
        row = node.find(node.find(text).uuid)
    except Problem:
        # A card that was removed and cleared has left the report, and its UUID still leads to its history.
        if not ((uuid := canonical(text)) and (entries := node.timeline.entries(uuid))):
            raise
        row = GpuRow(gpu_of(entries[-1].device), uuid, None, None, None, "Removed", "", None)
    entries = node.timeline.entries(row.uuid)
    if is_for_program(output):
        say_body(output, {"gpu": asdict(row), "history": list(map(asdict, entries))})
    else:
        say_history(row, entries, wide=output == "wide")
