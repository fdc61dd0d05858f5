"""A make-believe node in a scratch directory, on which the real driver and shim run as processes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from draplugin.claims.model import Claim
from draplugin.cluster.slices import devices_of
from draplugin.cluster.types import SliceDevice
from draplugin.demo.apiserver import StandInApiServer
from draplugin.demo.kubelet import StandInKubelet
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.paths import NodePaths

NODE_NAME = "demo-node"


@dataclass(frozen=True)
class Process:
    popen: subprocess.Popen[bytes]
    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text()

    @property
    def has_exited(self) -> bool:
        return self.popen.poll() is not None

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


class StandInNode:
    def __init__(self, api_versions: Sequence[str] = ("v1",), kubelet_dir: str = "kubelet") -> None:
        # Not $TMPDIR, which may be too long for a socket's path.
        self.home = Path(tempfile.mkdtemp(prefix="draplugin-", dir="/tmp")).resolve()
        self.paths = NodePaths(self.home / kubelet_dir, self.home / "cdi", DEFAULT_DRIVER_NAME)
        self.api = StandInApiServer(api_versions)
        self.api.put("nodes", {"metadata": {"name": NODE_NAME}})
        self.kubelet = StandInKubelet(self.paths)
        self.processes: list[Process] = []
        self.kubeconfig = self.home / "kubeconfig"
        config = {
            "current-context": "demo",
            "contexts": [{"name": "demo", "context": {"cluster": "demo", "user": "demo"}}],
            "clusters": [{"name": "demo", "cluster": {"server": self.api.url}}],
            "users": [{"name": "demo", "user": {"token": "demo"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
        self.kubelet.close()
        self.api.close()
        shutil.rmtree(self.home, ignore_errors=True)

    def start(self, command: str, *flags: str) -> Process:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DRAPLUGIN_")} | {
            "DRAPLUGIN_NODE_NAME": NODE_NAME,
            "DRAPLUGIN_KUBELET_DIR": str(self.paths.kubelet_dir),
            "DRAPLUGIN_CDI_DIR": str(self.paths.cdi_dir),
            "DRAPLUGIN_KUBECONFIG": str(self.kubeconfig),
            "no_proxy": "127.0.0.1",
            "NO_PROXY": "127.0.0.1",
        }
        log_file = self.home / f"{len(self.processes)}-{command}.log"
        with log_file.open("wb") as log:
            arguments = [sys.executable, "-P", "-m", "draplugin", command, *flags]
            popen = subprocess.Popen(arguments, env=environment, stdout=log, stderr=log)
        self.processes.append(Process(popen, log_file))
        return self.processes[-1]

    def offered(self) -> dict[str, SliceDevice]:
        slices = self.api.items("resourceslices", {"fieldSelector": f"spec.driver={self.paths.driver_name}"})
        return {device["name"]: device for found in slices for device in devices_of(found)}

    def allocate(self, name: str, *devices: str) -> Claim:
        """Create a claim, and give it these devices as the scheduler would."""
        results = [
            {"request": "gpu", "driver": self.paths.driver_name, "pool": NODE_NAME, "device": device}
            for device in devices
        ]
        status = {"allocation": {"devices": {"results": results}}}
        claim = self.api.put("resourceclaims", {"metadata": {"namespace": "default", "name": name}, "status": status})
        return Claim(claim["metadata"]["uid"], "default", name)

    def add_pod(self, claim: Claim) -> None:
        """Create a pod with the claim's name, and make the claim that pod's own, as if it came from a template."""
        pod = self.api.put(
            "pods", {"metadata": {"namespace": claim.namespace, "name": claim.name}, "spec": {"nodeName": NODE_NAME}}
        )["metadata"]
        (found,) = self.api.items("resourceclaims", {"fieldSelector": f"metadata.name={claim.name}"})
        found["metadata"]["ownerReferences"] = [{"kind": "Pod", "name": pod["name"], "uid": pod["uid"]}]
        found["status"]["reservedFor"] = [{"resource": "pods", "name": pod["name"], "uid": pod["uid"]}]
        self.api.put("resourceclaims", found)

    def files_of(self, claim: Claim) -> list[Path]:
        return [*sorted(self.paths.claims.glob(f"{claim.uid}.*")), *self.paths.cdi_dir.glob(f"*{claim.uid}*")]
