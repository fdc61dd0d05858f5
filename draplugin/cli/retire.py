"""The chart's retirer: wait for an uninstall, then remove what it kept once no node needs it.

Until then, it tells the chart's rollout policy which pods may be replaced, and keeps the fleet's brake.
"""

from argparse import ArgumentParser, Namespace
from functools import partial

from draplugin.cli.common.options import add_log_arguments, between, object_name, option, path, stop_signal, switch
from draplugin.cluster.api import Api
from draplugin.loops import Loop
from draplugin.ops.uninstall.helm import Release
from draplugin.retirer.brake import Brake, Limit
from draplugin.retirer.retire import Retirer
from draplugin.retirer.rollout import RolloutWatcher, detach_draining_mps_pods


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-n", "--namespace", type=object_name, required=True, help="the release's namespace")
    parser.add_argument("--prefix", type=object_name, required=True, help="what its objects' names start with")
    parser.add_argument("--kubeconfig", type=path, help="needed outside a pod")
    option(parser, "--watch-rollouts", switch, "false", "mark pods for the rollout policy")
    option(parser, "--watch-mps", switch, "false", "the same for MPS pods; and detach those that drain")
    option(
        parser, "--brake-percent", between(0, 100), None, "keep the brake, which engages above this part of the GPUs"
    )
    option(parser, "--brake-seconds", between(1, 86400), "600", "if they fail within this time")
    add_log_arguments(parser)


def run(arguments: Namespace) -> None:
    wait_for_stop = stop_signal()
    api, release = Api(arguments.kubeconfig), Release(arguments.namespace, arguments.prefix)
    retiring = Loop("retiring", Retirer(api, release).step)
    parts = (["driver", "shim"] if arguments.watch_rollouts else []) + (["mps"] if arguments.watch_mps else [])
    loops = [retiring, *(Loop(f"watching the {p}'s rollout", RolloutWatcher(api, release, p).step) for p in parts)]
    if arguments.watch_mps:
        loops.append(Loop("detaching draining MPS pods", partial(detach_draining_mps_pods, api, release)))
    if arguments.brake_percent is not None:
        loops += Brake(api, release, Limit(arguments.brake_percent, arguments.brake_seconds)).loops
    for loop in loops:
        loop.start()
    wait_for_stop()
    # Its last step deletes its own Deployment and then one thing more, so a step is always finished.
    retiring.stop()
