"""Collect what a bug report needs in one archive, with no secret or pod environment in it. It only reads.

It has the output of doctor, status and why, versions, slices, claims, classes, Events, and each node's journal and
logs. Whatever cannot be read is named, here and in the archive's README.txt, and the rest is still collected.

It exits with 0 if the archive was written, and with 1 if not.

  draplugin bundle
  draplugin bundle --node gpu-node-1,gpu-node-2 -o report.tar.gz
  draplugin bundle -l pool=h100 --tail 20000
"""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import UTC, datetime
from pathlib import Path

from draplugin.cli.common.diagnostics import add_selector_argument, cluster_flags, explaining_bad_selector, node_names
from draplugin.cli.common.options import between, object_name, path, seconds
from draplugin.cli.common.output import FORMATS, say, say_aside
from draplugin.cluster.api import Api
from draplugin.errors import Problem
from draplugin.ops.bundle.archive import check_target, write_archive
from draplugin.ops.bundle.cluster import Scope
from draplugin.ops.bundle.collect import Collector
from draplugin.ops.bundle.scrub import Scrubber, operators_secrets
from draplugin.ops.text import counted

_MOST_GAPS_SHOWN = 20
_NODES_FOR_A_LINE_OF_PROGRESS = 50


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--kubeconfig", type=path, help="as for kubectl")
    parser.add_argument("--context", help="as for kubectl")
    parser.add_argument("-n", "--namespace", type=object_name, help="the release's namespace (default: any)")
    text = "the .tar.gz to write, or its directory (default: draplugin-bundle-TIME.tar.gz, here)"
    parser.add_argument("-o", "--output", type=archive_path, default=".", metavar="PATH", help=text)
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")
    nodes = parser.add_mutually_exclusive_group()
    text = "only these nodes; repeat it, or use commas"
    nodes.add_argument("--node", type=node_names, action="extend", metavar="NAMES", help=text)
    add_selector_argument(nodes, "nodes")
    text = f"of each log and journal (default: {Scope.lines})"
    parser.add_argument("--tail", type=between(1, 100_000), default=Scope.lines, metavar="LINES", help=text)
    text = f"how long to wait for each node (default: {Scope.seconds})"
    parser.add_argument("--timeout", type=timeout, default=Scope.seconds, metavar="SECONDS", help=text)


def archive_path(text: str) -> Path:
    if text.strip().lower() in (*FORMATS, "-"):
        raise ArgumentTypeError(f"here this is the path of the archive, and not a format or {text!r}")
    if text.endswith("/") and not os.path.isdir(path(text)):
        raise ArgumentTypeError(f"there is no directory {text}")
    return path(text)


def timeout(text: str) -> int:
    if not (value := seconds(text.strip())):
        raise ArgumentTypeError("a node needs at least 1 second")
    return value


def run(arguments: Namespace) -> None:
    directory = f"draplugin-bundle-{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    target = arguments.output / f"{directory}.tar.gz" if os.path.isdir(arguments.output) else arguments.output
    check_target(target, overwrite=arguments.force)
    nodes = tuple(dict.fromkeys(arguments.node or ()))
    scope = Scope(arguments.namespace, nodes, arguments.selector, arguments.tail, arguments.timeout)
    api = Api(arguments.kubeconfig, arguments.context)
    collector = Collector(api, scope, cluster_flags(arguments), Scrubber(operators_secrets(api)), _show_progress)
    try:
        with explaining_bad_selector(scope.selector):
            write_archive(target, directory, collector.files(), overwrite=arguments.force)
    except Problem as problem:
        # With no archive, this is what gets pasted into the report.
        raise Problem(collector.scrub(str(problem))) from problem
    for gap in collector.gaps[:_MOST_GAPS_SHOWN]:
        say_aside(f"Not collected: {gap}")
    if (more := len(collector.gaps) - _MOST_GAPS_SHOWN) > 0:
        say_aside(f"Not collected: {more} more, which the archive's README.txt lists")
    say(f"Wrote {target} ({target.stat().st_size / 1024:,.0f} KiB). Its README.txt says what is in it.")


def _show_progress(done: int, total: int) -> None:
    if not done:
        say_aside(f"Asking {counted(total, 'node')} for logs and journals.")
    elif done % _NODES_FOR_A_LINE_OF_PROGRESS == 0:
        say_aside(f"{done} of {total} nodes are done.")
