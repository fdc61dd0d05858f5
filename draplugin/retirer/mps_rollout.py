"""Takes draining MPS pods out of their DaemonSet, by changing a label.

Such a pod stays for as long as its claims run. The controller would count its node as not updated for all that time,
and `helm upgrade --wait` would fail.
"""

import logging

from draplugin.cluster.api import Api, unless_gone
from draplugin.names import selector
from draplugin.ops.uninstall.helm import Release
from draplugin.ops.view.objects import name_of

log = logging.getLogger(__name__)

_COMPONENT = "app.kubernetes.io/component"


def detach_draining_mps_pods(api: Api, release: Release) -> float:
    daemonset = api.find(release.daemonset("mps"))
    if (
        not daemonset
        or daemonset["status"].get("updatedNumberScheduled", 0) == daemonset["status"]["desiredNumberScheduled"]
    ):
        return 10
    path = f"/api/v1/namespaces/{release.namespace}/pods"
    labels = selector(daemonset["spec"]["selector"]["matchLabels"])
    for pod in api.items(path, {"labelSelector": labels}):
        if "deletionTimestamp" in pod["metadata"]:
            with unless_gone():
                # By way of the status, which is all of a pod that the retirer may write.
                api.request(
                    "PATCH", f"{path}/{name_of(pod)}/status", {"metadata": {"labels": {_COMPONENT: "mps-draining"}}}
                )
                log.info("pod %s is draining, and no longer counts for its DaemonSet", name_of(pod))
    return 5
