"""Runs `draplugin rescue --on-node` on each node that needs it, as a Job that removes itself."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.types import JsonObject
from draplugin.names import selector
from draplugin.ops.view.components import APP_LABEL, COMPONENT_LABEL, OURS
from draplugin.ops.workloads import workloads_of
from draplugin.paths import NodePaths
from draplugin.reasons import Reason, parse

# Long enough for the command to read the log.
_LINGER_SECONDS = 15


@dataclass(frozen=True)
class RescueJob:
    node: str
    namespace: str
    image: str
    paths: NodePaths
    pull_secrets: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        digest = hashlib.sha256(f"{self.node}/{self.paths.driver_name}".encode()).hexdigest()
        return f"draplugin-rescue-{digest[:10]}"

    @property
    def collection(self) -> str:
        return f"/apis/batch/v1/namespaces/{self.namespace}/jobs"

    def manifest(self) -> JsonObject:
        paths = self.paths
        directories = {
            "kubelet": (paths.kubelet_dir, "Directory"),
            "registry": (paths.registry, "Directory"),
            "state": (paths.state, "DirectoryOrCreate"),
            "cdi": (paths.cdi_dir, "DirectoryOrCreate"),
        }
        mounts: list[JsonObject] = [{"name": name, "mountPath": str(path)} for name, (path, _) in directories.items()]
        mounts[0] |= {"readOnly": True, "mountPropagation": "HostToContainer"}
        flags = {
            "node-name": self.node,
            "driver-name": paths.driver_name,
            "kubelet-dir": paths.kubelet_dir,
            "cdi-dir": paths.cdi_dir,
        }
        container = {
            "name": "rescue",
            "image": self.image,
            "command": ["draplugin", "rescue", "--on-node"],
            # The kubelet would expand $(NAME).
            "args": [f"--{flag}={value}".replace("$", "$$") for flag, value in flags.items()],
            "volumeMounts": mounts,
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": True,
                "runAsUser": 0,
                "seLinuxOptions": {"type": "spc_t"},
            },
        }
        pod = {
            "nodeName": self.node,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "imagePullSecrets": [{"name": name} for name in self.pull_secrets],
            "tolerations": [{"operator": "Exists"}],
            "containers": [container],
            "volumes": [
                {"name": name, "hostPath": {"path": str(path), "type": kind}}
                for name, (path, kind) in directories.items()
            ],
        }
        labels = APP_LABEL | {COMPONENT_LABEL: "rescue"}
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self.name, "namespace": self.namespace, "labels": labels},
            "spec": {
                "backoffLimit": 0,
                "ttlSecondsAfterFinished": _LINGER_SECONDS,
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        }


def installed_image(api: Api) -> str | None:
    """The image of any draplugin in the cluster."""
    for found in api.items("/apis/apps/v1/daemonsets", OURS):
        return str(found["spec"]["template"]["spec"]["containers"][0]["image"])
    return None


class Rescue:
    def __init__(self, api: Api, jobs: list[RescueJob], say: Callable[[str], None]) -> None:
        self._api = api
        self._jobs = jobs
        self._say = say
        self._said: set[str] = set()

    def run(self, seconds: float) -> bool:
        """True if no Job failed, and no pod is stuck any more."""
        for job in self._jobs:
            self._start(job)
        end = time.monotonic() + seconds
        while True:
            phases = {job.node: self._report(job) for job in self._jobs}
            workloads = workloads_of(self._api, self._jobs[0].paths.driver_name)
            stuck = [w for w in workloads if w.terminating and phases.get(w.node, "Failed") != "Failed"]
            # A Job goes on after this command only on a node with pods that are not being deleted.
            staying = {w.node for w in workloads if not w.terminating and phases.get(w.node) == "Running"}
            busy = {node for node, phase in phases.items() if phase in ("Pending", "Running")} - staying
            if not (stuck or busy) or time.monotonic() > end:
                break
            time.sleep(1)
        for job in self._jobs:
            self._report(job)
            if job.node in staying | busy:
                self._say(f"{job.node}: Job {job.namespace}/{job.name} stays until the node's last claim is released.")
        for workload in stuck:
            self._say(f"{workload.node}: pod {workload} is still terminating.")
        return not (stuck or busy) and "Failed" not in phases.values()

    def _start(self, job: RescueJob) -> None:
        path = f"{job.collection}/{job.name}"
        status = (self._api.find(path) or {}).get("status", {})
        if status.get("succeeded") or status.get("failed"):
            self._api.delete(path)
        try:
            self._api.request("POST", job.collection, job.manifest())
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
        self._say(f"{job.node}: running Job {job.namespace}/{job.name}")

    def _report(self, job: RescueJob) -> str:
        """Pass on what is new in the Job's log, and return its pod's phase."""
        found = self._api.find(f"{job.collection}/{job.name}")
        if found is None:
            return "Gone"
        pods = f"/api/v1/namespaces/{job.namespace}/pods"
        labels = selector({"batch.kubernetes.io/controller-uid": found["metadata"]["uid"]})
        for pod in self._api.items(pods, {"labelSelector": labels}):
            lines = [
                waiting["message"]
                for status in pod["status"].get("containerStatuses", [])
                if "message" in (waiting := status["state"].get("waiting", {}))
            ]
            with suppress(ApiError):  # There is no log before the container starts.
                lines += self._api.text(f"{pods}/{pod['metadata']['name']}/log").splitlines()
            messages = list(map(parse, lines))
            for line in (f"{job.node}: {message.text}" for message in messages):
                if line not in self._said:
                    self._said.add(line)
                    self._say(line)
            # A running Job may still find the driver alive and refuse, until it has logged that it has started.
            has_started = any(message.reason == Reason.RESCUE_STARTED for message in messages)
            phase = str(pod["status"]["phase"])
            return "Pending" if phase == "Running" and not has_started else phase
        return "Pending"
