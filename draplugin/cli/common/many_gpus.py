"""`draplugin gpu` for many GPUs at once: it shows them, asks, and then acts on each node."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial

from draplugin.cli.common.diagnostics import add_selector_argument, explaining_bad_selector
from draplugin.cli.common.on_node import executor
from draplugin.cli.common.output import cordon_cell, is_for_program, listed, say, say_aside, say_body, say_fitted
from draplugin.cluster.api import Api
from draplugin.errors import Problem
from draplugin.health.model import Health
from draplugin.ops.node.many import FleetGpu, act_on_all, choose
from draplugin.ops.status.nodes import read_status
from draplugin.ops.text import counted, some


def xids(text: str) -> list[str]:
    found = [re.fullmatch(r"(?:xid[-_ :]*)?([0-9]{1,4})", word.strip().lower()) for word in text.split(",")]
    if not all(found):
        raise ArgumentTypeError(f"{text!r} is not an XID, such as 48, or several, such as 48,79")
    return [f"xid-{int(match[1])}" for match in found if match]


def codes(text: str) -> list[str]:
    words = [re.sub(r"[\s_]+", "-", word.strip().lower()) for word in text.split(",")]
    if not all(re.fullmatch(r"[a-z0-9-]+", word) for word in words):
        raise ArgumentTypeError(f"{text!r} is not a reason code, such as thermal: 'gpu list --all' shows them")
    return [xids(word)[0] if re.fullmatch(r"(xid-?)?[0-9]{1,4}", word) else word for word in words]


def add_choice_arguments(parser: ArgumentParser, action: str) -> None:
    group = parser.add_argument_group("many GPUs, on all nodes unless -l or --node is given")
    group.add_argument("--all", action="store_true", help="every GPU")
    add_selector_argument(group, "nodes")
    add_codes = partial(group.add_argument, dest="codes", action="extend", default=[])
    add_codes("--xid", type=xids, metavar="XID", help="those whose verdict is from this XID, or one of a list")
    spellings = ("--code",) if action.endswith("cordon") else ("--code", "--reason")
    add_codes(*spellings, type=codes, metavar="CODE", help="those whose verdict has this reason code, such as thermal")
    if action == "uncordon":
        group.add_argument("--reason", dest="cordoned_for", metavar="TEXT", help="those cordoned with this --reason")
    if action != "list":
        group.add_argument("-y", "--yes", action="store_true", help="do not ask")
        group.add_argument("--dry-run", action="store_true", help="only show them")


def is_for_many(arguments: Namespace) -> bool:
    given = vars(arguments).get
    has_choice = given("all") or given("selector") or given("codes") or given("cordoned_for") is not None
    return bool(has_choice or (given("dry_run") and arguments.node and arguments.gpu))


def run_for_many(arguments: Namespace, command: Sequence[str]) -> int:
    """`command` is what to run on a node, before a GPU's UUID."""
    api, action = Api(arguments.kubeconfig, arguments.context), arguments.action
    gpus, why_none = _chosen(api, arguments)
    if action == "list":
        if is_for_program(arguments.output):
            say_body(arguments.output, {"gpus": list(map(asdict, gpus))})
        elif gpus:
            _say_gpus(gpus, wide=arguments.output == "wide")
        if not gpus:
            say_aside(why_none)
        return 0
    if not gpus:
        raise Problem(why_none)
    _say_gpus(gpus, wide=False)
    what = f"{action} {counted(len(gpus), 'GPU')} on {counted(len({gpu.node for gpu in gpus}), 'node')}"
    if arguments.dry_run:
        say(f"Would {what}.")
        return 0
    if not (arguments.yes or _confirms(f"{what[0].upper()}{what[1:]}? [y/N] ")):
        raise Problem(f"nothing was changed: to {what}, add --yes")
    on_node, failed = cache(partial(executor, api, arguments, ["driver"])), []
    outcomes = act_on_all(gpus, lambda gpu: on_node(gpu.node)([*command, "--", gpu.uuid]), arguments.timeout)
    for gpu, has_worked, said in outcomes:
        say(f"{gpu.node}: {said}" if has_worked else f"{gpu.node}: {action} {gpu.name} failed: {said}")
        failed += [] if has_worked else [gpu.node]
    if failed:
        raise Problem(f"{action} failed for {len(failed)} of {counted(len(gpus), 'GPU')}, on {some(failed)}")
    return 0


def _chosen(api: Api, arguments: Namespace) -> tuple[list[FleetGpu], str]:
    """The GPUs, and what to say if there is none."""
    with explaining_bad_selector(arguments.selector):
        nodes = read_status(api, arguments.driver_name, arguments.namespace, arguments.selector)
    if not (nodes := [node for node in nodes if arguments.node in (None, node.name)]):
        return [], f"none of these nodes has {arguments.driver_name}: check -l, --node and --driver-name"
    if silent := [node.name for node in nodes if not any(gpu.uuid for gpu in node.gpus)]:
        say_aside(f"Left out, since they publish no GPU; use --node alone for each: {some(silent)}")
    devices = [(node.name, device) for node in nodes for device in node.gpus]
    faulty = (Health.UNHEALTHY, Health.DEGRADED)
    if arguments.codes and (old := [node for node, gpu in devices if gpu.health in faulty and not gpu.code]):
        say_aside(f"Left out, since their drivers are too old to publish reason codes: {some(old)}")
    present, name = sorted({device.code for _, device in devices} - {""}), vars(arguments).get("gpu")
    gpus = list(choose(nodes, arguments.codes, name))
    if absent := [code for code in arguments.codes if code not in present]:
        why = f"no GPU has the reason code {' or '.join(absent)}; these nodes have {', '.join(present) or 'none'}"
        if not gpus:
            return [], why
        say_aside(why)
    if not gpus:
        return [], f"none of these GPUs has the name or UUID {name!r}" if name else "these nodes publish no GPU"
    if arguments.action == "cordon":
        # An earlier cordon keeps its reason, so that undoing this one leaves it.
        return [gpu for gpu in gpus if gpu.cordon is None], "each of these GPUs is cordoned already"
    if arguments.action == "uncordon":
        text = arguments.cordoned_for
        cordons = [(gpu, gpu.cordon.strip().casefold()) for gpu in gpus if gpu.cordon is not None]
        others = f" for {text!r}, only for {some(repr(gpu.cordon) for gpu, _ in cordons)}" if cordons else ""
        gpus = [gpu for gpu, why in cordons if text is None or why == text.strip().casefold()]
        return gpus, f"none of these GPUs is cordoned{others}"
    return gpus, ""


def _say_gpus(gpus: Sequence[FleetGpu], *, wide: bool) -> None:
    def row(gpu: FleetGpu) -> tuple[object, ...]:
        more = (gpu.uuid, gpu.reason) if wide else ()
        return gpu.node, gpu.name, gpu.health, gpu.code, cordon_cell(gpu.cordon), listed(gpu.pods), *more

    headings = ("NODE", "GPU", "HEALTH", "CODE", "CORDON", "HELD BY", *(("UUID", "REASON") if wide else ()))
    say_fitted(headings, map(row, gpus), wide=wide)


def _confirms(question: str) -> bool:
    if sys.stdin and sys.stdin.isatty():
        print(question, end="", file=sys.stderr, flush=True)
        with suppress(EOFError):
            return input().strip().lower() in ("y", "yes")
    return False
