"""Check whether a cluster can run draplugin, before or after installing it.

It changes nothing: its only writes are dry runs. Where it cannot tell, it says so, and how to check.

Each release is judged by its own values. -n, --release and --driver-name choose among them.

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
from draplugin.cli.common.options import driver_name, object_name, option
from draplugin.cli.common.output import is_for_program, say, say_body, say_fitted, wrapped
from draplugin.cluster.api import Api
from draplugin.errors import Problem
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.doctor.checks import check_releases
from draplugin.ops.doctor.collect import collect_releases
from draplugin.ops.doctor.model import Check, Plan, Result
from draplugin.ops.text import some


def add_arguments(parser: ArgumentParser) -> None:
    option(parser, "--driver-name", driver_name, None, f"by default any that is installed, or {DEFAULT_DRIVER_NAME}")
    parser.add_argument("--release", type=object_name, metavar="NAME", help="only the Helm release of this name")
    for flag, value in (("--kubelet-dir", "kubeletDir"), ("--driver-root", "nvidiaDriverRoot")):
        text = f"the chart's {value} (default: as installed, or else the chart's)"
        parser.add_argument(flag, type=node_path, metavar="PATH", help=text)
    add_diagnostic_arguments(parser, "the release's namespace (default: any that has one, or else draplugin)")


def node_path(text: str) -> str:
    if not posixpath.isabs(text.strip()):
        raise ArgumentTypeError(f"{text!r} is not an absolute path on the node")
    return posixpath.normpath(text.strip())


def run(arguments: Namespace) -> int:
    name = arguments.driver_name or DEFAULT_DRIVER_NAME
    plan = Plan(name, arguments.namespace, arguments.kubelet_dir, arguments.driver_root, arguments.release)
    api = Api(arguments.kubeconfig, arguments.context)
    each_release = collect_releases(api, plan, of_any_driver=not arguments.driver_name)
    if plan.release and not each_release[0].release and each_release[0].snapshot.knows("daemonsets"):
        known = some(f"{each} ({each.driver_name})" for each in each_release[0].releases) or "none"
        raise Problem(f"no release {plan.release} fits: check --release, -n and --driver-name; installed are {known}")
    checks = [replace(check, fix=for_this_cluster(check.fix, arguments)) for check in check_releases(each_release)]
    releases = [facts.release.identity for facts in each_release if facts.release]
    if is_for_program(arguments.output):
        is_installed = any(facts.is_installed for facts in each_release)
        body = {"installed": is_installed, "releases": releases, "checks": list(map(asdict, checks))}
        say_body(arguments.output, body)
    else:
        say_checks(checks, wide=arguments.output == "wide")
        for release in releases:
            say("Checked: release {namespace}/{name}, of the driver {driver_name}".format_map(release))
    return FOUND_TROUBLE if any(check.result == Result.FAIL for check in checks) else ALL_IS_WELL


def say_checks(checks: list[Check], *, wide: bool = False) -> None:
    rows: list[tuple[object, ...]] = []
    for check in checks:
        rows.append((check.name, check.result, wrapped(check.detail)))
        if check.fix:
            rows.append((" ", " ", wrapped(f"-> {check.fix}")))
    say_fitted(("CHECK", "RESULT", "DETAIL"), rows, wide=wide)
    counts = Counter(check.result for check in checks)
    say()
    say(", ".join(f"{counts[result]} {result}" for result in Result))
