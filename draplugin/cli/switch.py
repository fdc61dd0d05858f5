"""Move nodes from NVIDIA's device plugin or DRA driver to draplugin, or back.

It first reports what would break, and prints the chart values that match the old plugin's config. With no nodes
chosen, that is all. It then moves the chosen nodes a few at a time, checks each with a pod, and stops at the first
failure. A node is cordoned while it is moved. From Kubernetes 1.36, a device plugin's pods run on.

If it is interrupted, run it again. It exits with 0 if all is well, with 3 if a finding or a node fails, and with 1 if
it could not do its work.

  draplugin switch
  draplugin switch --node gpu-node-1 --dry-run
  draplugin switch -l pool=training --parallel 4
  draplugin switch --back --all --drain
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace

from draplugin.cli.common.diagnostics import (
    ALL_IS_WELL,
    FOUND_TROUBLE,
    add_selector_argument,
    explaining_bad_selector,
    for_this_cluster,
    node_names,
    signals_as_ctrl_c,
)
from draplugin.cli.common.options import add_cluster_arguments, between, driver_name, object_name, option
from draplugin.cli.common.output import add_output_argument, is_for_program, say, say_aside, say_body
from draplugin.cli.doctor import say_checks
from draplugin.cluster.api import Api
from draplugin.cluster.slices import is_labelled_ours
from draplugin.cluster.types import JsonObject
from draplugin.errors import Problem
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.doctor.model import Check, Plan, Result
from draplugin.ops.switch.collect import collect_fleet
from draplugin.ops.switch.findings import FORCEABLE, findings
from draplugin.ops.switch.fleet import Fleet, Move, is_switched, is_under_way
from draplugin.ops.switch.run import Switch, steps
from draplugin.ops.switch.values import affinity_for, chart_values
from draplugin.ops.text import naturally, some
from draplugin.ops.view.objects import full_name, name_of
from draplugin.ops.view.snapshot import selector_query


def add_arguments(parser: ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--node", type=node_names, action="extend", help="may be repeated")
    add_selector_argument(which, "nodes")
    which.add_argument("--all", action="store_true", help="every GPU node that has NVIDIA's plugin, or had it")
    parser.add_argument("--back", action="store_true", help="give the nodes back to NVIDIA's plugin")
    parser.add_argument("--dry-run", action="store_true", help="list each node's steps, and change nothing")
    text = "where GPU pods have to go first, evict them, respecting PodDisruptionBudgets"
    parser.add_argument("--drain", "--evict", action="store_true", help=text)
    parser.add_argument("--force", action="store_true", help="even if some workloads would get no GPU on these nodes")
    parser.add_argument("--parallel", type=between(1, 100), default=2, metavar="NODES", help="at once (default: 2)")
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    parser.add_argument("--release", type=object_name, metavar="NAME", help="draplugin's Helm release, if several fit")
    add_cluster_arguments(parser, "the release's namespace (default: any)")
    add_output_argument(parser)


def run(arguments: Namespace) -> int:
    if not arguments.timeout:
        raise Problem("--timeout is 0, which gives no node the time to switch")
    if arguments.selector == "":
        raise Problem("-l is empty: for every node, give --all")
    api = Api(arguments.kubeconfig, arguments.context)
    fleet = collect_fleet(api, Plan(arguments.driver_name, arguments.namespace, release=arguments.release))
    nodes = sorted(fleet.facts.snapshot.nodes, key=lambda node: naturally(name_of(node)))
    every = [fleet.move(node, is_back=arguments.back) for node in nodes]
    chosen = _chosen(api, fleet, every, arguments)
    moves = [move for move in chosen if not move.is_done]
    checks = [_as_asked(check, arguments) for check in findings(fleet, chosen, may_evict=arguments.drain)]
    report: JsonObject = {
        "findings": list(map(asdict, checks)),
        "values": {} if arguments.back else chart_values(fleet, every),
        "old_plugin_values": {full_name(old.daemonset): affinity_for(old) for move in moves for old in move.staying},
        "steps": {move.name: steps(move, may_evict=arguments.drain) for move in moves},
        "already_done": [move.name for move in chosen if move.is_done],
        "failures": {},
    }
    if not is_for_program(arguments.output):
        _say_report(report, checks, arguments)
    if is_blocked := any(check.result == Result.FAIL for check in checks):
        say_aside("Nothing was changed. Mend what fails, and run this again.")
    elif moves and not (arguments.node or arguments.selector or arguments.all):
        say_aside("Nothing was changed. Choose nodes with --node, -l or --all.")
    elif moves and not arguments.dry_run:
        report["failures"] = _move(api, fleet, moves, arguments)
    if is_for_program(arguments.output):
        say_body(arguments.output, report)
    return FOUND_TROUBLE if is_blocked or report["failures"] else ALL_IS_WELL


def _chosen(api: Api, fleet: Fleet, every: list[Move], arguments: Namespace) -> list[Move]:
    if arguments.node:
        fleet.facts.snapshot.check_nodes(arguments.node)
        by_name = {move.name: move for move in every}
        return [by_name[name] for name in dict.fromkeys(arguments.node)]

    def is_meant(move: Move) -> bool:
        """Also one that its plugin's DaemonSet no longer selects, so that the findings name it."""
        slices = fleet.facts.snapshot.slices_on(arguments.driver_name, move.name)
        is_theirs = fleet.has_had_gpus(move.node) and (move.plugins or not any(map(is_labelled_ours, slices)))
        return bool(is_theirs or is_switched(move.node) or is_under_way(move.node))

    moves = list(filter(is_meant, every))
    if arguments.selector:
        with explaining_bad_selector(arguments.selector):
            names = set(map(name_of, api.items("/api/v1/nodes", selector_query(arguments.selector))))
        moves = [move for move in moves if move.name in names]
    if not moves:
        which = f" with the labels {arguments.selector}" if arguments.selector else ""
        raise Problem(f"no node{which} has GPUs from NVIDIA's device plugin or DRA driver, or has been switched")
    return moves


def _as_asked(check: Check, arguments: Namespace) -> Check:
    is_forced = arguments.force and check.name in FORCEABLE and check.result == Result.FAIL
    return replace(check, result=Result.WARN if is_forced else check.result, fix=for_this_cluster(check.fix, arguments))


def _say_report(report: JsonObject, checks: list[Check], arguments: Namespace) -> None:
    if report["already_done"]:
        say(f"{'Not switched' if arguments.back else 'Already switched'}: {some(report['already_done'])}.")
    if checks:
        say_checks(checks, wide=arguments.output == "wide")
    if not report["steps"]:
        return
    charts = {f"the chart of DaemonSet {name}": values for name, values in report["old_plugin_values"].items()}
    for chart, values in ({"draplugin's chart": report["values"]} | charts).items():
        if values:
            say()
            say(f"# Values for {chart}")
            say_body("yaml", values)
    for name, listed in report["steps"].items() if arguments.dry_run else ():
        say()
        for line in (f"{name}:", *(f"  {step}" for step in listed)):
            say(line)
    say()


@signals_as_ctrl_c()
def _move(api: Api, fleet: Fleet, moves: list[Move], arguments: Namespace) -> dict[str, str]:
    switch = Switch(api=api, fleet=fleet, may_evict=arguments.drain, seconds=arguments.timeout, say=say_aside)
    try:
        # What an earlier run left cordoned comes first.
        return switch.run(sorted(moves, key=lambda move: not is_under_way(move.node)), arguments.parallel)
    finally:
        if names := sorted(switch.unfinished):
            undo = f"draplugin switch{'' if arguments.back else ' --back'} --node {','.join(names)}"
            say_aside(f"Still cordoned: {', '.join(names)}. To go on, run the same command again.")
            say_aside(f"To turn round: {for_this_cluster(undo, arguments)}")
