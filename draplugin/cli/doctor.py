"""Check whether a cluster can run draplugin, before or after installing it.

It changes nothing: its only writes are dry runs. Where it cannot tell, it says so, and how to check.

It exits with 0 if no check fails, with 3 if one does, and with 1 if it could not look.

  draplugin doctor
  draplugin doctor -n gpu-system --kubelet-dir /var/lib/k0s/kubelet --driver-root /run/nvidia/driver
  draplugin doctor -o json
"""

import posixpath
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from dataclasses import asdict, replace

from draplugin.cli.common.diagnostics import ALL_IS_WELL, FOUND_TROUBLE, add_diagnostic_arguments, for_this_cluster
from draplugin.cli.common.options import driver_name, option
from draplugin.cli.common.output import is_for_program, say, say_body, say_table
from draplugin.cluster.api import Api
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.doctor.checks import run_checks
from draplugin.ops.doctor.collect import collect_facts
from draplugin.ops.doctor.model import Check, Plan, Result


def add_arguments(parser: ArgumentParser) -> None:
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    for flag, value in (("--kubelet-dir", "kubeletDir"), ("--driver-root", "nvidiaDriverRoot")):
        text = f"the chart's {value} (default: as installed, or else the chart's)"
        parser.add_argument(flag, type=node_path, metavar="PATH", help=text)
    add_diagnostic_arguments(parser, "the release's namespace (default: as installed, or else draplugin)")


def node_path(text: str) -> str:
    if not posixpath.isabs(text.strip()):
        raise ArgumentTypeError(f"{text!r} is not an absolute path on the node")
    return posixpath.normpath(text.strip())


def run(arguments: Namespace) -> int:
    plan = Plan(arguments.driver_name, arguments.namespace, arguments.kubelet_dir, arguments.driver_root)
    facts = collect_facts(Api(arguments.kubeconfig, arguments.context), plan)
    checks = [replace(check, fix=for_this_cluster(check.fix, arguments)) for check in run_checks(facts)]
    if is_for_program(arguments.output):
        say_body(arguments.output, {"installed": facts.is_installed, "checks": list(map(asdict, checks))})
    else:
        say_checks(checks)
    return FOUND_TROUBLE if any(check.result == Result.FAIL for check in checks) else ALL_IS_WELL


def say_checks(checks: list[Check]) -> None:
    rows: list[tuple[str, ...]] = []
    for check in checks:
        rows.append((check.name, check.result, check.detail))
        if check.fix:
            rows.append((" ", " ", f"-> {check.fix}"))
    say_table(("CHECK", "RESULT", "DETAIL"), rows)
    counts = Counter(check.result for check in checks)
    say()
    say(", ".join(f"{counts[result]} {result}" for result in Result))
