"""Finish an uninstall: show which pods still keep the shim alive, and remove what is safe to remove.

Run it after `helm uninstall`. It exits with 0 if nothing is left, and with 1 otherwise.

  draplugin uninstall
  draplugin uninstall -n draplugin --evict
"""

from argparse import ArgumentParser, Namespace

from draplugin.cli.common.options import add_cluster_arguments
from draplugin.cli.common.output import say
from draplugin.cluster.api import Api
from draplugin.errors import Problem
from draplugin.ops.uninstall.helm import find_releases
from draplugin.ops.uninstall.uninstall import Uninstall


def add_arguments(parser: ArgumentParser) -> None:
    add_cluster_arguments(parser, "the release's namespace (default: any)")
    parser.add_argument("--evict", action="store_true", help="evict those pods, respecting PodDisruptionBudgets")


def run(arguments: Namespace) -> int:
    api = Api(arguments.kubeconfig, arguments.context)
    releases = [release for release in find_releases(api) if arguments.namespace in (None, release.namespace)]
    if not releases:
        where = f"namespace {arguments.namespace}" if arguments.namespace else "this cluster"
        say(f"Nothing of draplugin is in {where}.")
        return 0
    removed = [release for release in releases if not release.is_installed(api)]
    if not removed:
        names = ", ".join(f"{release.namespace}/{release.prefix}" for release in releases)
        raise Problem(f"{names} is still installed: run 'helm uninstall' first")
    finished = [Uninstall(api, release, arguments.timeout, say).run(evict=arguments.evict) for release in removed]
    return 0 if all(finished) else 1
