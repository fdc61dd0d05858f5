"""The chart's retirer: wait for an uninstall, then remove what it kept once no node needs it."""

from argparse import ArgumentParser, Namespace

from draplugin.cli.options import object_name, path, stop_signal
from draplugin.cluster.api import Api
from draplugin.ops.kept import Release
from draplugin.ops.retire import Retirer
from draplugin.timing import Loop


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-n", "--namespace", type=object_name, required=True, help="the release's namespace")
    parser.add_argument("--prefix", type=object_name, required=True, help="what its objects' names start with")
    parser.add_argument("--kubeconfig", type=path, help="needed outside a pod")


def run(arguments: Namespace) -> None:
    stop = stop_signal()
    retirer = Retirer(Api(arguments.kubeconfig), Release(arguments.namespace, arguments.prefix))
    loop = Loop("retiring", retirer.step)
    loop.start()
    stop.wait()
    # Its last step deletes its own Deployment and then one thing more, so a step is always finished.
    loop.stop()
