"""The stand-in for NVIDIA's device plugin, as a DaemonSet that hands out each node's fake GPUs."""

import json
from contextlib import contextmanager

from draplugin.gpu.fake.hardware import new_machine
from tests.cluster.install import GPUS
from tests.harness import images, tools
from tests.waiting import eventually

NAME = "nvidia-device-plugin"
NAMESPACE = "kube-system"
DAEMONSETS = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets"
FOLDER = "/var/lib/kubelet/device-plugins"


def uuids(node, count=GPUS, model="h100"):
    """Of the fake GPUs that the node has, or will have once the chart is installed."""
    return [gpu.uuid for gpu in new_machine(node.name, count, model).gpus]


def allocatable(node, resource="nvidia.com/gpu"):
    """None if the Node does not have the resource at all."""
    return node.cluster.get(f"/api/v1/nodes/{node.name}")["status"]["allocatable"].get(resource)


def gpus_of(pod):
    """The UUIDs that a running pod has from the device plugin."""
    return pod.run("echo $NVIDIA_VISIBLE_DEVICES").split(",")


class DevicePlugin:
    def __init__(self, cluster, ids, resource="nvidia.com/gpu", name=NAME, labels=None, **pod_spec):
        """`ids` are by node. `pod_spec` may have a nodeSelector or an affinity, and `labels` are the DaemonSet's."""
        self.cluster, self.ids, self.resource, self.name = cluster, ids, resource, name
        self._labels, self._pod_spec = labels or {}, pod_spec
        self.path = f"{DAEMONSETS}/{name}"

    def install(self):
        table = json.dumps({node.name: ids for node, ids in self.ids.items()})
        program = (tools.REPO / "tests/device_plugin.py").read_text()
        container = {
            "name": "plugin",
            "image": images.DRIVER,
            "imagePullPolicy": "Never",
            "command": ["python", "-c", program, f"--resource={self.resource}", "--by-node", "$(NODE)", table],
            "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            "volumeMounts": [{"name": "device-plugins", "mountPath": FOLDER}],
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "device-plugins", "hostPath": {"path": FOLDER}}],
            "automountServiceAccountToken": False,
            "dnsPolicy": "Default",
            "tolerations": [{"operator": "Exists"}],
        }
        template = {"metadata": {"labels": {"app": self.name}}, "spec": spec | self._pod_spec}
        body = {"selector": {"matchLabels": {"app": self.name}}, "template": template}
        self.cluster.request(
            "POST", DAEMONSETS, {"metadata": {"name": self.name, "labels": self._labels}, "spec": body}
        )
        self.wait_until_ready()

    def wait_until_ready(self):
        for node, ids in self.ids.items():
            eventually(lambda: allocatable(node, self.resource) == str(len(ids)), f"{self.resource} on {node.name}")  # noqa: B023

    def pods(self):
        return self.cluster.items(f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=app%3D{self.name}")

    def uninstall(self):
        self.cluster.request("DELETE", self.path)
        eventually(lambda: not self.pods(), "the device plugin to go")

    @contextmanager
    def installed(self):
        self.install()
        try:
            yield self
        finally:
            self.uninstall()
