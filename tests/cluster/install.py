"""The chart on a test cluster, and the harm that tests do to it."""

import dataclasses
import json
import os
from contextlib import contextmanager
from datetime import datetime

from draplugin.cluster.slices import devices_of
from draplugin.cluster.tolerations import blocking
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import install
from draplugin.storage.safe_dir import SafeDir
from tests.harness import images, tools
from tests.waiting import eventually

NAMESPACE = "draplugin"
GPUS = 8
TASKS = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
# Each part has a tag of its own, so that one's image can be taken away.
IMAGES = {"driver": "localhost/draplugin:driver", "shim": "localhost/draplugin:shim"}
COMMANDS = {"driver": "serve( --nvml-seconds=[0-9]+)?", "shim": "shim"}
_KINDS = (
    "daemonsets,deployments,pods,serviceaccounts,roles,rolebindings,resourcequotas,clusterroles,clusterrolebindings,"
    "validatingadmissionpolicies,validatingadmissionpolicybindings,deviceclasses,jobs,networkpolicies"
)


class Install:
    """Whatever concerns one node is about the first, unless another is given."""

    def __init__(self, cluster, node=None):
        self.cluster = cluster
        self.node = node = node or cluster
        self.state = node.path(f"{cluster.kubelet_dir}/plugins/gpu.nvidia.com/draplugin")
        for part in IMAGES:
            self._tag(part)

    def _tag(self, part):
        self.node.run("ctr", "-n", "k8s.io", "images", "tag", "--force", images.DRIVER, IMAGES[part])

    def values(self, *settings):
        image = "image.repository=localhost/draplugin,image.tag=driver,image.pullPolicy=Never,shim.image.tag=shim"
        # Test clusters share a machine, where the pods would otherwise get a small part of what each daemon does.
        processor = "driver.resources.requests.cpu=500m,shim.resources.requests.cpu=250m"
        basics = [image, processor, f"fakeGpus.count={GPUS}", f"kubeletDir={self.cluster.kubelet_dir}/"]
        return [f"--set={setting}".replace("=string:", "-string=") for setting in (*basics, *settings)]

    def helm(self, *arguments, major=4):
        return self.cluster.run(tools.helm(major), f"--namespace={NAMESPACE}", *arguments)

    def install(self, *settings, major=4, wait=True):
        arguments = ["draplugin", "charts/draplugin", "--create-namespace", *self.values(*settings)]
        notes = self.helm("install", *arguments, major=major)
        if wait:
            self.wait_until_ready()
        return notes

    def install_release(self, image, *settings):
        """An earlier version, with its own chart."""
        self.node.load(image)
        tag, chart = image.partition(":")[2], images.directory_of(image) / "source/charts/draplugin"
        values = self.values(f"image.tag={tag}", f"shim.image.tag={tag}", *settings)
        self.helm("install", "draplugin", chart, "--create-namespace", *values)
        self.wait_until_ready()

    def upgrade(self, *settings):
        self.helm("upgrade", "draplugin", "charts/draplugin", *self.values(*settings))

    def uninstall(self, major=4):
        self.helm("uninstall", "draplugin", major=major)
        eventually(lambda: not self.pods("driver"), "the driver's pod to go")

    def template(self, *settings):
        version = f"resourceApiVersion={self.cluster.resource_api}"
        return self.helm("template", "draplugin", "charts/draplugin", *self.values(version, *settings))

    def daemonsets(self):
        return self.cluster.items(f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets")

    def wait_until_ready(self):
        def rolled_out(daemonset):
            status, part = daemonset["status"], daemonset["metadata"]["labels"]["app.kubernetes.io/component"]
            return (
                status.get("observedGeneration") == daemonset["metadata"]["generation"]
                and status.get("updatedNumberScheduled") == status["desiredNumberScheduled"]
                and [is_ready(pod) and "deletionTimestamp" not in pod["metadata"] for pod in self.pods(part)] == [True]
                and self.pids(part)
            )

        eventually(lambda: all(map(rolled_out, self.daemonsets())) and self.devices(), "the install to be ready")
        if self.pods("shim"):
            eventually(lambda: self.in_front() == "shim", "the shim to be in front")

    def pods(self, part=None):
        label = f"app.kubernetes.io/component%3D{part}" if part else "app.kubernetes.io/name%3Ddraplugin"
        pods = self.cluster.items(f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector={label}")
        others = {node.name for node in self.cluster.nodes} - {self.node.name}
        return [pod for pod in pods if pod["spec"].get("nodeName") not in others]

    def log(self, part=None):
        """From the node's disk, where it is even when the API server is not."""
        files = self.node.path("/var/log/pods").glob(f"{NAMESPACE}_*/{part or '*'}/*.log")
        return "".join(tools.read_if_there(file) for file in sorted(files))

    def _current_pod(self, part):
        return eventually(lambda: [pod for pod in self.pods(part) if "deletionTimestamp" not in pod["metadata"]])[0]

    def current_log(self, part):
        pod = self._current_pod(part)
        files = self.node.path("/var/log/pods").glob(f"{NAMESPACE}_{pod['metadata']['name']}_*/{part}/*.log")
        return "".join(map(tools.read_if_there, sorted(files)[-1:]))

    def seconds_to(self, part, text):
        """From the start of the container to the first line of its log that has this text."""
        line = eventually(lambda: next((line for line in self.current_log(part).splitlines() if text in line), None))
        status = eventually(
            lambda: self._current_pod(part)["status"].get("containerStatuses", [{}])[0].get("containerID")
        )
        started = self.node.path(f"{TASKS}/{status.removeprefix('containerd://')}/init.pid").stat().st_mtime
        return datetime.fromisoformat(line.split()[0]).timestamp() - started

    def usage(self, part):
        """Of the process and its workers."""
        (pid,) = self.pids(part)
        children = self.node.attempt("pgrep", "-P", pid)[1].split()
        children += self.node.attempt("pgrep", "-P", ",".join(children))[1].split() if children else []
        places = [self.node.path(f"/proc/{each}") for each in (pid, *children)]
        tasks = [task for place in places for task in (place / "task").iterdir()]
        ticks = sum(int(n) for place in places for n in (place / "stat").read_text().rpartition(")")[2].split()[11:15])
        return {
            "MiB": sum(int((place / "smaps_rollup").read_text().split("Pss:")[1].split()[0]) for place in places)
            / 1024,
            "threads": len(tasks),
            "descriptors": sum(len(list((place / "fd").iterdir())) for place in places),
            "seconds": ticks / os.sysconf("SC_CLK_TCK"),
        }

    def requests(self):
        """What the node's pods have asked of the API server, from its audit log."""
        lines = tools.read_if_there(self.cluster.home / "audit.jsonl").splitlines()
        return [entry for entry in map(json.loads, lines) if entry["user"]["username"] != "admin"]

    def says(self, part, text, times=1):
        eventually(lambda: self.log(part).count(text) >= times, f"the {part or 'pods'} to say {text!r}")

    def slices(self):
        others = {node.name for node in self.cluster.nodes} - {self.node.name}
        slices = self.cluster.items(f"/apis/{self.cluster.resource_api}/resourceslices")
        return [each for each in slices if each["spec"].get("nodeName") not in others]

    def devices(self):
        return {d["name"]: d for s in self.slices() if s["spec"]["driver"] == "gpu.nvidia.com" for d in devices_of(s)}

    def offered(self):
        """Those that an ordinary claim can get: a failed GPU is tainted or leaves its slice, as the gates allow."""
        return [name for name, device in self.devices().items() if not blocking(device.get("taints", []), [])]

    def tainted(self):
        return [name for name, device in self.devices().items() if device.get("taints")]

    def on_node(self, *arguments):
        return self.node.run("draplugin", *arguments, f"--kubelet-dir={self.cluster.kubelet_dir}")

    def repair(self):
        eventually(lambda: not self.on_node("fake", "repair"), "the driver to let go of the GPUs")

    @property
    def hardware(self):
        return FakeHardware(self.state.with_name("draplugin-fake"))

    def change_hardware(self, **changes):
        install(self.hardware, dataclasses.replace(self.hardware.read(), **changes))

    def in_front(self):
        links = list(self.state.glob("run/endpoint-*.sock"))
        server = SafeDir(links[0].parent).target(links[0].name) if len(links) == 1 else None
        return server and server.partition("-")[0]

    def pids(self, part):
        """As the node numbers them; the search sees only the cluster's own PID namespace."""
        return self.node.attempt("pgrep", "-f", f"^/opt/draplugin/.* {COMMANDS.get(part, part)}$")[1].split()

    def signal(self, name, *parts):
        self.node.run("kill", f"-{name}", *(pid for part in parts for pid in self.pids(part)))

    @contextmanager
    def kept_down(self, *parts):
        """Killed, and unable to come back because the image cannot be had."""
        self.node.run("ctr", "-n", "k8s.io", "images", "rm", *(IMAGES[part] for part in parts))
        self.signal("KILL", *parts)
        try:
            yield
        finally:
            for part in parts:
                self._tag(part)
                self.restart(part)

    def restart(self, part):
        """Replace a pod whose container is down, sooner than the kubelet's back-off would."""
        for pod in self.pods(part):
            self.cluster.request("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods/{pod['metadata']['name']}")

    def objects(self):
        listed = self.cluster.run(
            "kubectl", "get", _KINDS, "-A", "-l", "app.kubernetes.io/name=draplugin", "-o", "json"
        )
        return sorted(f"{item['kind']}/{item['metadata']['name']}" for item in json.loads(listed)["items"])

    def files(self):
        """Sockets, links, locks, holds, records and specs."""
        registry = self.node.path(f"{self.cluster.kubelet_dir}/plugins_registry")
        specs = self.node.path("/run/cdi").glob("*")
        return [*registry.glob("draplugin-*"), *self.state.glob("run/*"), *self.state.glob("claims/*"), *specs]

    def wait_until_nothing_is_left(self):
        eventually(lambda: not self.pods(), "our pods to go")
        eventually(lambda: not self.objects() and not self.slices(), "our objects to go", interval=1)
        assert self.files() == []


def is_ready(pod):
    return any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", []))
