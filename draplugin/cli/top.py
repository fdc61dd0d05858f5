"""Show each GPU's use, memory, power and temperature, with the pods that hold it, for how long, and how long idle.

It exits with 3 if --idle finds a holder, or if no node has a driver. Otherwise it exits with 4 if a node did not answer
or --idle cannot tell for some holder, with 1 if it could not look, and with 0 if all is well.

  draplugin top
  draplugin top --idle 1h
  draplugin top -n team-a --sort-by memory
  draplugin top -l nvidia.com/gpu.product=NVIDIA-H200 -o json
  draplugin top --node gpu-node-1 -w
"""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from draplugin.cli.common.diagnostics import ALL_IS_WELL, DOES_NOT_KNOW, FOUND_TROUBLE, add_selector_argument
from draplugin.cli.common.options import driver_name, object_name, option
from draplugin.cli.common.output import Text, is_for_program, say, say_body, say_fitted
from draplugin.cli.common.watch import add_look_arguments, chosen_namespace, show_or_watch
from draplugin.cluster.api import Api
from draplugin.driver.reports import DeviceUsage
from draplugin.durations import parse_duration
from draplugin.logs import printable
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.text import cut_middle, duration, group_by, some
from draplugin.ops.top import SORT_KEYS, Device, Holder, Progress, Scope, Top, held_by, highest_first, read_top

_ERASE_LINE = "\r\x1b[K"
_NOT_AVAILABLE = "not available"
_HEADINGS = ("NODE", "GPU", "USE", "MEMORY", "POWER", "TEMP", "HELD BY", "FOR", "IDLE")
_WIDE_HEADINGS = ("CLAIM", "HEALTH", "PRODUCT", "UUID", "NOTE")

Row = tuple[Text | str | None, ...]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--idle", type=time_span, metavar="DURATION", help="only holders whose GPU has done no work for so long, as 1h"
    )
    parser.add_argument("--node", type=object_name, help="only this node")
    add_selector_argument(parser, "nodes")
    add_look_arguments(parser, "only what this namespace holds (default: every GPU)", "every GPU, whatever -n says")
    parser.add_argument("--sort-by", type=str.lower, choices=SORT_KEYS, help="highest first (default: by node)")
    parser.add_argument(
        "--timeout", type=timeout, default=5, metavar="SECONDS", help="how long each node may take (default: 5)"
    )
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    parser.add_argument(
        "--driver-namespace", type=object_name, metavar="NAMESPACE", help="where its pods are (default: any)"
    )


def time_span(text: str) -> float:
    try:
        # 30 could as well mean minutes as seconds.
        return parse_duration(text, least=1, most=365 * 86400, needs_unit=True)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from error


def timeout(text: str) -> float:
    return time_span(f"{text}s" if text.strip().isdecimal() else text)


def run(arguments: Namespace) -> int:
    api = Api(arguments.kubeconfig, arguments.context)
    scope = Scope(
        driver_name=arguments.driver_name,
        driver_namespace=arguments.driver_namespace,
        node=arguments.node,
        node_selector=arguments.selector,
        holders_namespace=chosen_namespace(arguments),
    )

    def look() -> Top:
        with _progress() as progress:
            return read_top(api, scope, arguments.timeout, progress)

    return show_or_watch(arguments, look, partial(_show, arguments, scope), partial(_without_ages, arguments.idle))


@contextmanager
def _progress() -> Iterator[Progress]:
    """One line that is written over, and only for a person to see."""

    def write(text: str) -> None:
        if sys.stderr.isatty():
            print(_ERASE_LINE + text, end="", file=sys.stderr, flush=True)

    write("Looking for nodes")
    try:
        yield lambda done, total: write(f"Asking nodes: {done}/{total}")
    finally:
        write("")


def _chosen(top: Top, idle: float | None) -> tuple[list[Device], list[Device]]:
    """The devices to show, and those of which it cannot be told whether they are idle."""
    if idle is None:
        return top.devices, []
    return (
        held_by(top.devices, lambda holder: holder.is_idle_for(idle) is True),
        held_by(top.devices, lambda holder: holder.is_idle_for(idle) is None),
    )


def _without_ages(idle: float | None, top: Top) -> object:
    devices, undecided = _chosen(top, idle)
    shown = [
        (each.node, replace(each.usage, holders=()), [(one.usage.claim_uid, one.pods) for one in each.holders])
        for each in devices
    ]
    return shown, len(undecided), top.unanswered


def _show(arguments: Namespace, scope: Scope, top: Top) -> int:
    devices, undecided = _chosen(top, arguments.idle)
    if key := arguments.sort_by or (arguments.idle and "idle"):
        devices = highest_first(devices, key)
    if is_for_program(arguments.output):
        body = {
            "driver_name": scope.driver_name,
            "devices": [each.as_json() for each in devices],
            "undecided": [each.as_json() for each in undecided],
            "unanswered": [{"node": node, "reason": silence.reason} for node, silence in top.unanswered.items()],
        }
        say_body(arguments.output, body)
    else:
        if devices:
            wide = arguments.output == "wide"
            headings = _HEADINGS + _WIDE_HEADINGS if wide else _HEADINGS
            say_fitted(headings, _rows(devices, wide=wide), wide=wide, optional=("TEMP", "POWER", "FOR"))
        elif why := _why_empty(top, scope, arguments.idle):
            say(why)
        for index, remark in enumerate(_remarks(top, devices, undecided)):
            if devices and not index:
                say()
            say(remark)
    if (arguments.idle and devices) or not (top.nodes_asked or scope.holders_namespace):
        return FOUND_TROUBLE
    return DOES_NOT_KNOW if top.unanswered or undecided else ALL_IS_WELL


def _why_empty(top: Top, scope: Scope, idle: float | None) -> str | None:
    if top.devices and idle:
        return f"No held GPU is known to have been idle for {duration(idle)}."
    if top.unanswered:
        return None
    if scope.holders_namespace:
        where = " on these nodes" if scope.node or scope.node_selector else ""
        return f"Namespace {scope.holders_namespace} holds no GPU{where}."
    if scope.node_selector:
        return f"No node with these labels has a driver of {scope.driver_name}: check -l."
    if scope.driver_namespace:
        return f"Namespace {scope.driver_namespace} has no driver of {scope.driver_name}: check --driver-namespace."
    return f"No node has a driver of {scope.driver_name}: see 'draplugin doctor'."


def _remarks(top: Top, shown: list[Device], undecided: list[Device]) -> Iterator[str]:
    gaps = defaultdict(list)
    for each in shown:
        if each.usage.note and not each.usage.parent:
            gaps[f"No figures ({each.usage.note})"].append(each)
    for each in undecided:
        was_watched = any(holder.usage.idle_seconds is not None for holder in each.holders)
        why = "not watched for that long" if was_watched else each.usage.note or "no figure for its use, or it failed"
        gaps[f"Cannot tell ({why})"].append(each)
    for what, devices in gaps.items():
        yield f"{what}: {some(f'{each.usage.name} on {each.node}' for each in devices)}"
    if not top.may_list_claims:
        yield "You may not list the ResourceClaims of all namespaces, so holders are shown by UID: try -n."
    if nodes := group_by(top.unanswered, lambda node: top.unanswered[node].reason):
        yield f"No figures from {len(top.unanswered)} of {top.nodes_asked} nodes:"
        yield from (f"  {reason}: {', '.join(names)}" for reason, names in nodes.items())
    if not top.devices and any(silence.may_be_firewall for silence in top.unanswered.values()):
        yield "A firewall or NetworkPolicy may keep the API server from the pods' port 8081: see networkPolicy.topFrom."


def _rows(devices: Sequence[Device], *, wide: bool) -> Iterator[Row]:
    """One for each holder of a device, and one for a device that has none."""
    partitioned = {(each.node, each.usage.parent) for each in devices if each.holders}
    for device in devices:
        usage = device.usage
        is_partitioned = (device.node, usage.name) in partitioned
        nobody = "(its MIG instances)" if is_partitioned else None
        for holder in device.holders or (None,):
            held = (_who(holder, wide), duration(holder.usage.held_seconds), _idle(holder)) if holder else None
            more = (holder and holder.claim, usage.health, usage.product, usage.uuid, usage.note) if wide else ()
            yield device.node, usage.name, *_figures(usage), *(held or (nobody, None, None)), *more


def _figures(usage: DeviceUsage) -> Row:
    used, total = usage.memory_used_bytes, usage.memory_total_bytes
    return (
        _NOT_AVAILABLE if usage.utilization is None else f"{usage.utilization}%",
        _NOT_AVAILABLE if used is None or total is None else f"{used / 2**30:.1f}/{total / 2**30:.1f}Gi",
        _NOT_AVAILABLE if usage.power_watts is None else f"{usage.power_watts:.0f}W",
        _NOT_AVAILABLE if usage.temperature_celsius is None else f"{usage.temperature_celsius}C",
    )


def _who(holder: Holder, wide: bool) -> Text:
    if holder.namespace is None:
        who = f"pod {holder.usage.pod_uid}" if holder.usage.pod_uid else f"claim {holder.usage.claim_uid}"
    elif not holder.pods:
        who = f"claim {holder.namespace}/{holder.claim}"
    elif wide or len(holder.pods) == 1:
        who = ",".join(f"{holder.namespace}/{pod}" for pod in holder.pods)
    else:
        who = f"{holder.namespace}/{holder.pods[0]} and {len(holder.pods) - 1} more"
    full = who if holder.usage.access == "exclusive" else f"{who} ({holder.usage.access})"
    return Text(printable(full), lambda width: [cut_middle(printable(who), width)])


def _idle(holder: Holder) -> str | None:
    usage = holder.usage
    if usage.idle_seconds is None:
        return _NOT_AVAILABLE
    if usage.idle_is_lower_bound:
        return f"at least {duration(usage.idle_seconds)}"
    return duration(usage.idle_seconds) if usage.idle_seconds else None
