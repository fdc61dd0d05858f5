"""Free pods that are stuck in Terminating because their DRA driver, ours or another vendor's, has vanished.

On each node with such pods, a Job answers the kubelet under that driver's name. It refuses while the driver
is alive, cannot undo what the driver did to the hardware, and removes itself after the node's last claim.

  draplugin rescue --driver-name gpu.example.com --image registry.example.com/draplugin:0.2.0
  draplugin rescue --driver-name gpu.example.com --image ... --node gpu-node-1 --print | kubectl apply -f -
  sudo draplugin rescue --driver-name gpu.example.com --on-node
"""

import socket
from argparse import ArgumentParser, Namespace

import yaml

from draplugin.cli.common.options import add_cluster_arguments, add_path_arguments, driver_name, object_name
from draplugin.cli.common.output import say
from draplugin.cluster.api import Api
from draplugin.errors import Problem
from draplugin.ops.rescue import Rescue, RescueJob, installed_image
from draplugin.ops.workloads import workloads_of
from draplugin.paths import NodePaths
from draplugin.plugin.settings import NodeSettings
from draplugin.shim.rescue import rescue_this_node

# Pod Security rarely forbids host paths here, and it is not the namespace that is stuck being deleted.
_NAMESPACE = "kube-system"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--driver-name", type=driver_name, required=True, help="the driver that has vanished")
    parser.add_argument(
        "--node",
        "--node-name",
        type=object_name,
        action="append",
        help="may be repeated (default: every node with a pod of that driver)",
    )
    parser.add_argument("--image", help="draplugin's image (default: that of a draplugin in the cluster)")
    parser.add_argument(
        "--image-pull-secret", type=object_name, action="append", default=[], help="in the Jobs' namespace"
    )
    add_path_arguments(parser)
    add_cluster_arguments(parser, f"where the Jobs run (default: {_NAMESPACE})")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--print", action="store_true", help="print the Jobs, and create nothing")
    mode.add_argument("--on-node", action="store_true", help="do the work here, as root on the node itself")


def run(arguments: Namespace) -> int:
    paths = NodePaths(arguments.kubelet_dir, arguments.cdi_dir, arguments.driver_name)
    nodes, image = arguments.node, arguments.image
    if arguments.on_node:
        paths.check()
        rescue_this_node(NodeSettings(nodes[0] if nodes else socket.gethostname(), paths))
        return 0
    # A manifest for named nodes needs no cluster.
    api = None if arguments.print and nodes and image else Api(arguments.kubeconfig, arguments.context)
    if api:
        nodes = nodes or sorted({workload.node for workload in workloads_of(api, paths.driver_name)})
        if not nodes:
            raise Problem(f"no pod has a device of {paths.driver_name}: check the name, or name a node with --node")
        if not (image := image or installed_image(api)):
            raise Problem("no draplugin is in this cluster to take the image from: give --image")
    jobs = [
        RescueJob(node, arguments.namespace or _NAMESPACE, image, paths, tuple(arguments.image_pull_secret))
        for node in dict.fromkeys(nodes)
    ]
    if api is None or arguments.print:
        print(yaml.safe_dump_all([job.manifest() for job in jobs], sort_keys=False), end="")
        return 0
    return 0 if Rescue(api, jobs, say).run(arguments.timeout) else 1
