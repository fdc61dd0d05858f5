"""Starts, reaches into and ends a test cluster."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tests.harness import cgroups, config, images, tools
from tests.waiting import eventually

PYTHON = Path(sys.executable)
# Joins the cluster's cgroups, and stays out of the way.
_ENTER_CGROUPS = 'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs"; shift; done; shift; exec "$@"'


class ApiFailure(Exception):
    pass


class Cluster:
    def __init__(self, version, kubelet_dir="/var/lib/kubelet", all_gates=False):
        self.version = version
        self.minor = int(version.split(".")[1])
        self.kubelet_dir = kubelet_dir
        self.resource_api = "resource.k8s.io/" + {32: "v1beta1", 33: "v1beta2"}.get(self.minor, "v1")
        self.all_gates = all_gates
        self._launcher = None
        self._cgroups = []

    def __enter__(self):
        archives = images.archives()
        programs = [tools.debian_programs(), tools.kubernetes(self.version) / "bin", tools.runtime() / "bin"]
        self.home = Path(tempfile.mkdtemp(prefix="draplugin-cluster-", dir="/tmp"))
        self._environment = {
            "PATH": ":".join(
                map(str, [*programs, tools.helm(4).parent, PYTHON.parent, "/usr/sbin:/usr/bin:/sbin:/bin"])
            ),
            "HOME": str(self.home),
            "KUBECONFIG": str(self.home / "admin.conf"),
            "PYTHONPATH": str(tools.REPO),
        }
        try:
            config.write(self.home, self.kubelet_dir, config.gates(self.minor, self.all_gates))
            self._power_on()
            eventually(lambda: self.path("/run/containerd/containerd.sock").exists(), "containerd")
            for archive in archives:
                self._import(archive)
            self._wait_for_node()
        except BaseException:
            print(self.logs(), file=sys.stderr)
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._power_off()
        shutil.rmtree(self.home)

    def _import(self, archive):
        self.run("ctr", "-n", "k8s.io", "images", "import", "--no-unpack", archive)

    def load(self, *names):
        """For the images that a cluster does not have from the start."""
        for name in set(names) - set(self.run("ctr", "-n", "k8s.io", "images", "list", "-q").split()):
            self._import(images.directory_of(name) / "image.tar")

    def _power_on(self):
        self._cgroups = cgroups.create(self.home.name)
        # The cluster dies with this process, even if this process is killed.
        unshare = "setpriv --pdeathsig KILL unshare --pid --kill-child sh -c"
        inner = "unshare --mount --net --uts --cgroup --mount-proc"
        command = [*unshare.split(), _ENTER_CGROUPS, "-", *self._cgroups, "--", *inner.split()]
        with open(self.home / "init.log", "a") as log:
            self._launcher = subprocess.Popen(
                [*command, PYTHON, "-m", "tests.harness.init", self.home],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        eventually(lambda: (self.home / "etcd.pid").exists(), "the cluster's first process", seconds=30)
        self._pid = int(tools.run("pgrep", "-P", self._launcher.pid))

    def _power_off(self):
        if self._launcher:
            # The launcher outlives its child, so once it has gone, every process of the cluster has.
            with suppress(RuntimeError, ProcessLookupError):
                os.kill(int(tools.run("pgrep", "-P", self._launcher.pid)), signal.SIGKILL)
            self._launcher.wait()
            self._launcher = None
        cgroups.remove(self._cgroups)
        for pid_file in self.home.glob("*.pid"):
            pid_file.unlink()

    def _wait_for_node(self):
        def ready():
            node = self.get(f"/api/v1/nodes/{config.NODE}")
            return (
                node
                and not node["spec"].get("taints")
                and self.get("/api/v1/namespaces/default/serviceaccounts/default")
            )

        self.wait_for_api()
        eventually(ready, "the node to be ready")

    def wait_for_api(self):
        def answers():
            with suppress(OSError, HTTPException, ApiFailure):
                return self.get("/api/v1/namespaces/default")

        eventually(answers, "the API server")

    def reboot(self, while_off=lambda: None):
        """Cut the power: every process and /run are lost, and the disk stays."""
        self._power_off()
        while_off()
        self._power_on()
        self._wait_for_node()

    def stop(self, daemon):
        (self.home / f"{daemon}.off").touch()
        self.run("kill", "-KILL", (self.home / f"{daemon}.pid").read_text())
        eventually(lambda: not (self.home / f"{daemon}.pid").exists(), f"{daemon} to stop")

    def start(self, daemon):
        (self.home / f"{daemon}.off").unlink()
        eventually((self.home / f"{daemon}.pid").exists, f"{daemon} to start")
        self.wait_for_api()

    def path(self, on_node):
        on_node = str(on_node).replace("/var/run/", "/run/")
        return self.home / on_node[1:] if on_node.startswith("/var/") else Path(f"/proc/{self._pid}/root{on_node}")

    def _on_node(self, command):
        return [
            "nsenter",
            f"--target={self._pid}",
            "-m",
            "-n",
            "-p",
            "-u",
            "-C",
            f"--wdns={tools.REPO}",
            "--",
            *command,
        ]

    def run(self, *command, input=None):
        return tools.run(*self._on_node(command), env=self._environment, input=input)

    def attempt(self, *command, input=None):
        """For a command that may fail: its status, and its two outputs together."""
        options = {"env": self._environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(self._on_node(command), input=input, **options)
        return done.returncode, done.stdout

    @contextmanager
    def background(self, *command):
        """Run a command on the node until the block ends, and yield the file that has its output."""
        log = self.home / "background.out"
        with open(log, "w") as output:
            entered = subprocess.Popen(self._on_node(command), env=self._environment, stdout=output, stderr=output)
        try:
            yield log
        finally:
            # nsenter passes no signal on to the child that it made.
            with suppress(RuntimeError, ProcessLookupError):
                os.kill(int(tools.run("pgrep", "-P", entered.pid)), signal.SIGTERM)
            entered.wait()

    def request(self, method, path, body=None):
        """The API server's answer, as text; None if it is 404."""
        connection = HTTPConnection("localhost", timeout=60)
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.connect(str(self.path("/run/api.sock")))
            kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
            connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if response.status >= 400 and (response.status != 404 or method == "POST"):
            raise ApiFailure(f"{method} {path}: {response.status} {text}")
        return None if response.status == 404 else text

    def get(self, path):
        return json.loads(self.request("GET", path) or "null")

    def items(self, path):
        return self.get(path)["items"]

    def logs(self, daemon="*", lines=15):
        return "\n".join(
            f"--- {log.name}\n"
            + "\n".join(line[:400] for line in log.read_text(errors="replace").splitlines()[-lines:])
            for log in sorted(self.home.glob(f"{daemon}.log"))
        )
