"""GPU pods and their claims on a test cluster."""

import itertools
import re
import threading
import time
from dataclasses import dataclass

from tests.harness import images, tools
from tests.waiting import eventually

PODS = "/api/v1/namespaces/default/pods"
UNTIL_STOPPED = "trap exit TERM; sleep 9999 & wait"
# A race in Kubernetes' node authorizer, before any plugin is called.
KUBELETS_OWN_FAULT = "no relationship found between node"


def on(node):
    """For a pod that must run there."""
    return {"nodeSelector": {"kubernetes.io/hostname": node.name}}


class Workloads:
    def __init__(self, cluster):
        self.cluster = cluster
        self.claims_path = f"/apis/{cluster.resource_api}/namespaces/default/resourceclaims"
        self._numbers = itertools.count()
        self._one_at_a_time = threading.Lock()

    def request(self, name="gpu", count=1, device_class="gpu.nvidia.com", where=None, **more):
        wanted = {"deviceClassName": device_class, "count": count, "allocationMode": "ExactCount"} | more
        wanted |= {"selectors": [{"cel": {"expression": where}}]} if where else {}
        return {"name": name} | (wanted if self.cluster.minor == 32 else {"exactly": wanted})

    def claim(self, *requests, **more):
        name = f"claim-{next(self._numbers)}"
        body = {"metadata": {"name": name}, "spec": {"devices": {"requests": requests or [self.request()]} | more}}
        self.cluster.request("POST", self.claims_path, body)
        return {"resourceClaimName": name}

    def template(self, *requests, **more):
        name = f"template-{next(self._numbers)}"
        body = {
            "metadata": {"name": name},
            "spec": {"spec": {"devices": {"requests": requests or [self.request()]} | more}},
        }
        self.cluster.request("POST", self.claims_path.replace("resourceclaims", "resourceclaimtemplates"), body)
        return {"resourceClaimTemplateName": name}

    def only(self, device, **more):
        bus = 0x1A + 2 * int(device.removeprefix("gpu-"))
        where = f"device.attributes['resource.kubernetes.io'].pciBusID == '0000:{bus:02x}:00.0'"
        return self.template(self.request(where=where, **more))

    def spec(self, *claims, script=UNTIL_STOPPED, image=images.BUSYBOX, **more):
        claims = [{"name": f"c{n}"} | claim for n, claim in enumerate(claims or [self.template()])]
        container = {
            "name": "main",
            "image": image,
            "command": ["sh", "-c", script],
            "resources": {"claims": [{"name": claim["name"]} for claim in claims]},
        }
        basics = {"automountServiceAccountToken": False, "dnsPolicy": "Default", "terminationGracePeriodSeconds": 60}
        return {"resourceClaims": claims, "containers": [container]} | basics | more

    def create(self, *claims, labels=None, **options):
        return self.place(self.spec(*claims, **options), labels)

    def place(self, spec, labels=None):
        name = f"pod-{next(self._numbers)}"
        body = {"metadata": {"name": name, "labels": labels}, "spec": spec}
        pod = Pod(self, name)
        # The scheduler has a race that can give one GPU to two pods that it places at the same moment.
        with self._one_at_a_time:
            self.cluster.request("POST", PODS, body)
            eventually(lambda: pod.get()["status"].get("conditions"), "the scheduler's verdict", interval=0.01)
        return pod

    def limited_spec(self, count=1, resource="nvidia.com/gpu", init=0, **options):
        """Of a pod that was written for a device plugin. `init` is the count for an init container."""
        spec = self.spec({}, **options) | {"resourceClaims": None}
        (main,) = spec["containers"]
        main["resources"] = {"limits": {resource: str(count)}}
        first = main | {"name": "init", "command": ["true"], "resources": {"limits": {resource: str(init)}}}
        return spec | ({"initContainers": [first]} if init else {})

    def limited(self, *arguments, **options):
        return self.place(self.limited_spec(*arguments, **options))

    def running(self, *claims, **options):
        return self.create(*claims, **options).wait_until_running()

    def forced_onto(self, other):
        """A pod whose claim is allocated the same devices as another's, as a scheduler in error would."""
        claim, (theirs,) = self.claim(), other.claims()
        status = {"status": {"allocation": theirs["status"]["allocation"]}}
        self.cluster.request("PATCH", f"{self.claims_path}/{claim['resourceClaimName']}/status", status)
        return self.create(claim)

    def several_running(self, count):
        return [pod.wait_until_running() for pod in [self.create() for _ in range(count)]]

    def failed_calls(self):
        """What the kubelet has logged about prepares and unprepares that failed."""
        lines = "".join(tools.read_if_there(node.home / "kubelet.log") for node in self.cluster.nodes).splitlines()
        failure = re.compile("Failed to prepare dynamic resources|Error syncing pod.*(Unprepare|DRA driver)")
        return [line for line in lines if failure.search(line) and KUBELETS_OWN_FAULT not in line]

    def clear(self):
        for path in (
            "/apis/batch/v1/namespaces/default/jobs",
            "/apis/apps/v1/namespaces/default/deployments",
            "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
        ):
            self.cluster.request("DELETE", path)
        self.cluster.request("DELETE", f"{PODS}?gracePeriodSeconds=1")
        eventually(lambda: not self.cluster.items(PODS), "the test's pods to go")
        self.cluster.request("DELETE", self.claims_path)


@dataclass
class Pod:
    workloads: Workloads
    name: str
    namespace: str = "default"

    def __post_init__(self):
        self.cluster = self.workloads.cluster
        self._nudged = 0
        self._claim_uids = []
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self._claims_path = self.workloads.claims_path.replace("/default/", f"/{self.namespace}/")

    def get(self):
        return self.cluster.get(self.path)

    def events(self):
        events = self.cluster.items(
            f"/api/v1/namespaces/{self.namespace}/events?fieldSelector=involvedObject.name%3D{self.name}"
        )
        return [event["message"] for event in events for _ in range(event.get("count") or 1)]

    def nudge(self):
        """Any change makes the kubelet try again now, rather than in a minute."""
        self.cluster.request("PATCH", self.path, {"metadata": {"annotations": {"nudge": str(time.time())}}})

    def wait_for(self, condition, what):
        def met():
            if not (value := condition()) and (n := str(self.events()).count(KUBELETS_OWN_FAULT)) > self._nudged:
                self._nudged = n
                self.nudge()
            return value

        return eventually(met, f"{self.name} {what}")

    def wait_until_running(self):
        self.wait_for(lambda: self.get()["status"]["phase"] == "Running", "to run")
        return self

    def claims(self):
        claims = self.cluster.items(self._claims_path)
        return [c for c in claims if any(pod["name"] == self.name for pod in c["status"].get("reservedFor", []))]

    def devices(self):
        return [r["device"] for claim in self.claims() for r in claim["status"]["allocation"]["devices"]["results"]]

    def run(self, script, container="main"):
        return self.cluster.run(
            "kubectl", "-n", self.namespace, "exec", self.name, "-c", container, "--", "sh", "-c", script
        ).strip()

    def gpu_nodes(self, container="main"):
        return self.run("ls /dev | grep 'nvidia[0-9]' || true", container).split()

    def log(self):
        logs = f"{self.namespace}_{self.name}_*/main/*.log"
        files = (file for node in self.cluster.nodes for file in node.path("/var/log/pods").glob(logs))
        return "".join(map(tools.read_if_there, sorted(files)))

    def delete(self, query=""):
        self._claim_uids += [claim["metadata"]["uid"] for claim in self.claims()]
        self.cluster.request("DELETE", f"{self.path}{query}")
        return self

    def files(self):
        places = (f"{self.cluster.kubelet_dir}/plugins/gpu.nvidia.com/draplugin/claims", "/run/cdi")
        directories = [node.path(place) for node in self.cluster.nodes for place in places]
        return [file for uid in self._claim_uids for directory in directories for file in directory.glob(f"*{uid}*")]

    def goes(self):
        """With no force, the pod is gone, and its claims' allocations, records and CDI files with it."""
        eventually(lambda: self.get() is None, f"{self.name} to go")

        def allocated():
            claims = self.cluster.items(self._claims_path)
            return [c for c in claims if c["metadata"]["uid"] in self._claim_uids and c["status"].get("allocation")]

        eventually(lambda: not allocated() and not self.files(), f"the claims and files of {self.name} to go")
