"""Show the fleet's brake, which stops evictions and resets when too many GPUs fail, or release it.

It exits with 1 while the brake is engaged, or a GPU waits for it. A release lets all that wait go on.

  draplugin brake
  draplugin brake release
"""

import secrets
from argparse import ArgumentParser, Namespace

from draplugin.cli.common.options import add_cluster_arguments
from draplugin.cli.common.output import say
from draplugin.cluster.api import Api
from draplugin.cluster.brake import LABEL, RELEASE, BrakeName, BrakeState, NodeLease
from draplugin.errors import Problem
from draplugin.ops.text import naturally, some
from draplugin.ops.view.snapshot import collection
from draplugin.timing import wait_until


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", type=str.lower, choices=["status", "release"], default="status")
    parser.add_argument("--name", help="the brake's, if there are several releases")
    add_cluster_arguments(parser, "the release's namespace (default: any)")


def run(arguments: Namespace) -> int:
    api = Api(arguments.kubeconfig, arguments.context)
    found = api.items(collection("api/v1", "configmaps", arguments.namespace), {"labelSelector": LABEL})
    brakes = [BrakeName(each["metadata"]["namespace"], each["metadata"]["name"]) for each in found]
    if not (brakes := [brake for brake in brakes if arguments.name in (None, brake.name)]):
        raise Problem("there is no such brake: a release has one with health.evict, autoReset or dryRun")
    if arguments.action == "release":
        if len(brakes) > 1:
            names = some(f"-n {brake.namespace} --name {brake.name}" for brake in brakes)
            raise Problem(f"there are several brakes, so choose one: {names}")
        _show(api, brakes[0])
        _release(api, brakes[0], arguments.timeout)
        return 0
    return int(sum(_show(api, brake) for brake in brakes) > 0)


def _state(api: Api, brake: BrakeName) -> BrakeState:
    return BrakeState.of(api.request("GET", f"{brake.config_maps}/{brake.name}"))


def _show(api: Api, brake: BrakeName) -> bool:
    """Whether it keeps anything back."""
    engaged = _state(api, brake).engaged
    say(f"{brake.namespace}/{brake.name} is " + (f"engaged: {engaged}." if engaged else "not engaged."))
    leases = (NodeLease.of(brake, lease) for lease in api.items(brake.leases, brake.of_its_leases))
    if waiting := {lease.node: len(lease.waiting) for lease in leases if lease.waiting}:
        nodes = some(f"{node} ({waiting[node]})" for node in sorted(waiting, key=naturally))
        hint = "'draplugin status --trouble' has their faults" if engaged else "if that lasts, see the retirer's pod"
        say(f"Failed GPUs that wait for it: {sum(waiting.values())}, on {nodes}; {hint}.")
    return bool(engaged or waiting)


def _release(api: Api, brake: BrakeName, seconds: float) -> None:
    token = secrets.token_hex(8)
    api.request("PATCH", f"{brake.config_maps}/{brake.name}", {"data": {RELEASE: token}})
    if not wait_until(lambda: _state(api, brake).released == token, seconds, interval=0.5):
        raise Problem(f"the retirer has not answered: see its pod in {brake.namespace}; it will release once it runs")
    say("Released. Evictions and resets go on within half a minute.")
