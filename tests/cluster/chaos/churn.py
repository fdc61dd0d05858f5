"""Pods of every kind that come and go, and the checks on them. Nothing here asks the driver."""

import itertools
import json
import re
import time
from collections import Counter
from contextlib import suppress
from http.client import HTTPException

from tests.cluster.install import TASKS
from tests.cluster.workloads import PODS
from tests.fast.test_config import gpu_config
from tests.harness.cluster import ApiFailure

JOBS = "/apis/batch/v1/namespaces/default/jobs"
AT_ONCE = 10
# The kubelet's own worst case is about two minutes, after a restart in the middle of a failed call.
MOST_TERMINATING_SECONDS = 240
KINDS = ("whole", "mig", "shared", "admin", "job")


class Churn:
    def __init__(self, workloads, dice, by_capacity):
        self.cluster, self.workloads, self.dice = workloads.cluster, workloads, dice
        self.created, self.ran, self.longest_terminating = Counter(), set(), 0
        self._due, self._terminating_since, self._numbers = {}, {}, itertools.count()
        label = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
        self.cluster.request("PATCH", "/api/v1/namespaces/default", label)
        request, template = workloads.request, workloads.template
        profiles = (f"device.attributes['gpu.nvidia.com'].profile == '{p}'" for p in ("1g.10gb", "2g.20gb", "3g.40gb"))
        config = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": gpu_config("Short")}}]
        self._claims = {
            "whole": [template()],
            "job": [template()],
            "mig": [template(request(device_class="mig.nvidia.com", where=where)) for where in profiles],
            "admin": [template(request(device_class="monitor.gpu.nvidia.com", adminAccess=True))],
            "shared": [
                template(request(capacity={"requests": {"memory": "20Gi"}}), config=config)
                if by_capacity
                else workloads.claim(config=config)
            ],
        }

    def step(self, *, winding_down=False):
        """How many pods there are; None while the API server is away."""
        self._check_containers()
        with suppress(OSError, HTTPException, ApiFailure, ValueError, TypeError):
            pods = self.cluster.items(PODS)
            self._check_terminating(pods)
            for pod in pods:
                self._age(pod, winding_down)
            if not winding_down and sum("deletionTimestamp" not in pod["metadata"] for pod in pods) < AT_ONCE:
                self._create()
            return len(pods)
        return None

    def _create(self):
        kind = self.dice.choice(KINDS)
        name, claim = f"{kind}-{next(self._numbers)}", self.dice.choice(self._claims[kind])
        if kind == "job":
            spec = self.workloads.spec(claim, script="sleep 1", restartPolicy="Never")
            self.cluster.request(
                "POST", JOBS, {"metadata": {"name": name}, "spec": {"template": {"spec": spec}, "backoffLimit": 0}}
            )
        else:
            self.cluster.request("POST", PODS, {"metadata": {"name": name}, "spec": self.workloads.spec(claim)})
        self.created[kind] += 1

    def _age(self, pod, winding_down):
        """A pod is deleted soon after it starts, or else in whatever state it has got to."""
        name, now = pod["metadata"]["name"], time.monotonic()
        due = self._due.setdefault(name, now + self.dice.choice([self.dice.uniform(0, 2), 15, 20, 25, 30]))
        job = pod["metadata"].get("labels", {}).get("job-name")
        if pod["status"]["phase"] == ("Succeeded" if job else "Running") and name not in self.ran:
            self.ran.add(name)
            due = self._due[name] = now + self.dice.choice([0, 1, 2, 8])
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

    def _check_containers(self):
        for first, second in itertools.combinations(self._containers(), 2):
            if clash(first[1:], second[1:]) and self._is_running(first[0]) and self._is_running(second[0]):
                raise AssertionError(f"two running containers have one device: {first}, {second}")

    def _containers(self):
        """From the runtime's own files: each one's directory, pod and NVIDIA device nodes."""
        found = []
        with suppress(OSError):
            for task in list(self.cluster.path(TASKS).iterdir()):
                with suppress(OSError, ValueError, KeyError):
                    config = json.loads((task / "config.json").read_text())
                    if config["annotations"]["io.kubernetes.cri.sandbox-namespace"] == "default":
                        paths = {device["path"] for device in config["linux"]["devices"]}
                        nodes = {path for path in paths if re.search(r"nvidia(-cap)?\d+$", path)}
                        found.append((task, config["annotations"]["io.kubernetes.cri.sandbox-name"], nodes))
        return found

    def _is_running(self, task):
        with suppress(OSError):
            return bool(self.cluster.path(f"/proc/{(task / 'init.pid').read_text()}/cmdline").read_bytes())
        return False


def clash(first, second):
    kinds, common = {pod.partition("-")[0] for pod, _ in (first, second)}, first[1] & second[1]
    if "admin" in kinds or kinds == {"shared"}:
        return False
    return any("cap" in node for node in common) if kinds == {"mig"} else bool(common)
