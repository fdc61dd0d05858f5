"""Pods of every kind that come and go, and the checks on them. Nothing here asks the driver."""

import itertools
import json
import re
import time
from collections import Counter
from contextlib import suppress
from http.client import HTTPException

from draplugin.cluster.claims import results_of
from draplugin.cluster.slices import devices_of
from draplugin.driver.devices import gpu_of
from tests.cluster.install import TASKS
from tests.cluster.workloads import PODS
from tests.fast.driver.configs import mps
from tests.fast.driver.test_config import gpu_config
from tests.harness.cluster import ApiFailure

JOBS = "/apis/batch/v1/namespaces/default/jobs"
# For each node.
AT_ONCE = 8
# The kubelet's own worst case is about two minutes, after a restart in the middle of a failed call.
MOST_TERMINATING_SECONDS = 240
# A shell that gets SIGTERM before it has set its trap waits out the grace period, and a kubelet that restarts begins
# that anew. A long one would count as time that the driver kept the pod.
GRACE = {"terminationGracePeriodSeconds": 10}
# A device plugin's pod outlasts its plugin, and some more faults.
_OLD_POD_SECONDS = 75
KINDS = ("whole", "mig", "shared", "admin", "job", "mps")


class Churn:
    def __init__(self, installs, workloads, dice, by_capacity):
        self.installs, self.compared = installs, set()
        # By driver, node and device name. A name stays with its GPU, but each driver name has names of its own.
        self._uuids = {}
        self._read_uuids()
        self.cluster, self.workloads, self.dice = workloads.cluster, workloads, dice
        self.created, self.ran, self.longest_terminating = Counter(), set(), 0
        self._dirty, self._terminating_since, self._numbers = {}, {}, itertools.count()
        label = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
        self.cluster.request("PATCH", "/api/v1/namespaces/default", label)
        request, template = workloads.request, workloads.template
        profiles = (f"device.attributes['gpu.nvidia.com'].profile == '{p}'" for p in ("1g.10gb", "2g.20gb", "3g.40gb"))
        config = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": gpu_config("Short")}}]
        self._claims = {
            "whole": [template()],
            "job": [template()],
            "mps": [template(config=[{"opaque": {"driver": "gpu.nvidia.com", "parameters": mps()}}])],
            "mig": [template(request(device_class="mig.nvidia.com", where=where)) for where in profiles],
            "admin": [template(request(device_class="monitor.gpu.nvidia.com", adminAccess=True))],
            "shared": [
                template(request(capacity={"requests": {"memory": "20Gi"}}), config=config)
                if by_capacity
                else workloads.claim(config=config)
            ],
        }

    def _read_uuids(self):
        for install in self.installs:
            for found in install.slices():
                for device in devices_of(found):
                    if device["attributes"]["type"]["string"] == "gpu":
                        key = (found["spec"]["driver"], install.node.name, device["name"])
                        self._uuids.setdefault(key, device["attributes"]["uuid"]["string"])

    def step(self, *, winding_down=False):
        """How many pods there are; None while the API server is away."""
        containers = {each: _containers(each) for each in self.installs}
        for install, found in containers.items():
            _check_none_clash(install.node, found)
        with suppress(OSError, HTTPException, ApiFailure, ValueError, TypeError):
            for install, found in containers.items():
                self._check_each_has_its_gpu(install, found)
            pods = self.cluster.items(PODS)
            self._check_terminating(pods)
            for pod in pods:
                self._age(pod, winding_down)
            if not winding_down and sum("deletionTimestamp" not in pod["metadata"] for pod in pods) < AT_ONCE * len(
                self.installs
            ):
                self._create()
            return len(pods)
        return None

    def _create(self):
        kind = self.dice.choice(KINDS)
        name, claim = f"{kind}-{next(self._numbers)}", self.dice.choice(self._claims[kind])
        if kind == "job":
            spec = self.workloads.spec(claim, script="sleep 1", restartPolicy="Never", **GRACE)
            self.cluster.request(
                "POST", JOBS, {"metadata": {"name": name}, "spec": {"template": {"spec": spec}, "backoffLimit": 0}}
            )
        else:
            spec = self.workloads.spec(claim, **GRACE)
            self.cluster.request("POST", PODS, {"metadata": {"name": name}, "spec": spec})
        self.created[kind] += 1

    def _age(self, pod, winding_down):
        """A pod is deleted soon after it starts, or else in whatever state it has got to."""
        name, now = pod["metadata"]["name"], time.monotonic()
        due = self._dirty.setdefault(name, now + self.dice.choice([self.dice.uniform(0, 2), 15, 20, 25, 30]))
        job, is_old = pod["metadata"].get("labels", {}).get("job-name"), name.startswith("old-")
        if pod["status"]["phase"] == ("Succeeded" if job else "Running") and name not in self.ran:
            self.ran.add(name)
            due = self._dirty[name] = now + (_OLD_POD_SECONDS if is_old else self.dice.choice([0, 1, 2, 8]))
        if "deletionTimestamp" not in pod["metadata"] and (winding_down or now > due):
            if job:
                self.cluster.request("DELETE", f"{JOBS}/{job}?propagationPolicy=Background")
            self.cluster.request("DELETE", f"{PODS}/{name}")

    def _check_terminating(self, pods):
        names = [pod["metadata"]["name"] for pod in pods if "deletionTimestamp" in pod["metadata"]]
        self._terminating_since = {name: self._terminating_since.get(name, time.monotonic()) for name in names}
        for name, since in self._terminating_since.items():
            self.longest_terminating = max(self.longest_terminating, time.monotonic() - since)
            assert time.monotonic() - since < MOST_TERMINATING_SECONDS, f"{name} stays Terminating"

    def _check_each_has_its_gpu(self, install, containers):
        """The GPU behind a container's device node is the one that the scheduler allocated to its pod."""
        if not (new := [each for each in containers if each[0] not in self.compared]):
            return
        allocated = {
            pod["name"]: {(result["driver"], result["pool"], gpu_of(result["device"])) for result in results_of(claim)}
            for claim in self.cluster.items(self.workloads.claims_path)
            for pod in claim["status"].get("reservedFor", [])
        }
        if not set().union(*allocated.values()) <= self._uuids.keys():
            self._read_uuids()
        by_node = {f"/dev/nvidia{gpu.minor}": gpu.uuid for gpu in install.hardware.read().gpus}
        for task, pod, nodes in new:
            # A second install may have withdrawn its slices before they were read.
            if pod in allocated and allocated[pod] <= self._uuids.keys() and is_running(install.node, task):
                has = {by_node[node] for node in nodes if node in by_node}
                wanted = {self._uuids[key] for key in allocated[pod]}
                assert has == wanted, f"{pod} was allocated {wanted}, and has {has}"
                self.compared.add(task)


def _check_none_clash(node, containers):
    for first, second in itertools.combinations(containers, 2):
        if clash(first[1:], second[1:]) and is_running(node, first[0]) and is_running(node, second[0]):
            raise AssertionError(f"two running containers have one device: {first}, {second}")


def _containers(install):
    """From the runtime's own files: each one's directory, pod and NVIDIA device nodes."""
    found, node = [], install.node
    with suppress(OSError):
        # A device plugin's pod has no node here, since the stand-in only names its GPU.
        by_variable = {
            f"NVIDIA_VISIBLE_DEVICES={g.uuid}": f"/dev/nvidia{g.minor}" for g in install.hardware.read().gpus
        }
        for task in list(node.path(TASKS).iterdir()):
            with suppress(OSError, ValueError, KeyError):
                config = json.loads((task / "config.json").read_text())
                names = {key.rpartition(".")[2]: value for key, value in config["annotations"].items()}
                if (names["sandbox-namespace"], names["container-type"]) == ("default", "container"):
                    # A MIG instance is what its node's numbers say, whatever the node is called.
                    nodes = {
                        f"cap {each['major']}:{each['minor']}" if "-cap" in each["path"] else each["path"]
                        for each in config["linux"].get("devices", [])
                        if re.search(r"nvidia(-cap)?\d+$", each["path"])
                    }
                    nodes |= {by_variable[each] for each in config["process"]["env"] if each in by_variable}
                    found.append((task, names["sandbox-name"], nodes))
    return found


def is_running(node, task):
    """Until it is started, its process is `runc init`. containerd leaves that behind if the kubelet dies meanwhile."""
    with suppress(OSError):
        command = node.path(f"/proc/{(task / 'init.pid').read_text()}/cmdline").read_bytes()
        return bool(command) and not command.endswith(b"runc\0init\0")
    return False


def clash(first, second):
    kinds, common = {pod.partition("-")[0] for pod, _ in (first, second)}, first[1] & second[1]
    if "admin" in kinds or kinds == {"shared"}:
        return False
    return any("cap" in node for node in common) if kinds == {"mig"} else bool(common)
