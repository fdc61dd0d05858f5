"""One node of a test cluster: a kubelet and containerd in namespaces of their own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.harness import cgroups, config, images, tools
from tests.waiting import eventually

PYTHON = Path(sys.executable)
# Joins the cluster's cgroups, and stays out of the way.
_ENTER_CGROUPS = 'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs"; shift; done; shift; exec "$@"'


class Node:
    def __init__(self, cluster, number, kubelet, kubelet_gates):
        self.cluster = cluster
        self.kubelet, self.kubelet_gates = kubelet, kubelet_gates
        self.number = number
        self.name = config.node_name(number)
        self.kubelet_dir = cluster.kubelet_dir
        self._launcher = None
        self._cgroups = []

    def __enter__(self):
        cluster = self.cluster
        programs = [
            tools.containerd(cluster.containerd),
            tools.debian_programs(),
            cluster.control_plane.directory,
            tools.runtime() / "bin",
            tools.helm(4).parent,
            PYTHON.parent,
        ]
        self.home = Path(tempfile.mkdtemp(prefix="draplugin-cluster-", dir="/tmp"))
        self._environment = {
            "PATH": ":".join(map(str, [*programs, "/usr/sbin:/usr/bin:/sbin:/bin"])),
            "HOME": str(self.home),
            "KUBECONFIG": str(cluster.home / "admin.conf"),
            "PYTHONPATH": str(tools.REPO),
            # Several clusters share a machine that is short of processors, and not of memory.
            "GOGC": "400",
        }
        try:
            config.write(self)
            images.give_to_containerd(self.home / "var/lib/containerd")
            # Until its first reboot it has the machine's, as its containers do.
            shutil.copyfile("/proc/sys/kernel/random/boot_id", self.home / "boot_id")
            self._power_on()
            self._wait_until_ready()
        except BaseException:
            print(self.logs(), file=sys.stderr)
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._power_off()
        shutil.rmtree(self.home)

    def load(self, *names):
        """For the images that a cluster does not have from the start."""
        for name in set(names) - set(self.run("ctr", "-n", "k8s.io", "images", "list", "-q").split()):
            self.run("ctr", "-n", "k8s.io", "images", "import", "--no-unpack", images.directory_of(name) / "image.tar")

    def _power_on(self):
        self._cgroups = cgroups.create(self.home.name)
        # The cluster dies with this process, even if this process is killed.
        unshare = "setpriv --pdeathsig KILL unshare --pid --kill-child sh -c"
        inner = "unshare --mount --net --uts --cgroup --mount-proc"
        command = [*unshare.split(), _ENTER_CGROUPS, "-", *self._cgroups, "--", *inner.split()]
        with open(self.home / "init.log", "a") as log:
            self._launcher = subprocess.Popen(
                [*command, PYTHON, "-m", "tests.harness.init", self.home, self.name],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        eventually(lambda: (self.home / "containerd.pid").exists(), "the node's first process", seconds=30)
        self.pid = int(tools.run("pgrep", "-P", self._launcher.pid))
        self._connect()

    def _connect(self):
        """Plugs it into the bridge of the first node, which routes between the pods of all."""
        first, port = self.cluster, f"to-{self.name}"
        # After a reboot of either node, the kernel may not have removed the old link yet.
        first.attempt("ip", "link", "delete", port)
        self.attempt("ip", "link", "delete", "to-node1")
        tools.run("ip", "link", "add", port, "netns", first.pid, "type", "veth", "peer", "to-node1", "netns", self.pid)
        first.run("ip", "link", "set", port, "master", "node0", "up")
        first.run("ip", "route", "replace", config.pod_subnet(self.number), "via", config.address(self.number))
        self.run("ip", "address", "add", f"{config.address(self.number)}/24", "dev", "to-node1")
        self.run("ip", "link", "set", "to-node1", "up")
        self.run("ip", "route", "add", "default", "via", config.address(first.number))

    def _power_off(self):
        if self._launcher:
            # The launcher outlives its child, so once it has gone, every process of the node has.
            with suppress(RuntimeError, ProcessLookupError):
                os.kill(int(tools.run("pgrep", "-P", self._launcher.pid)), signal.SIGKILL)
            self._launcher.wait()
            self._launcher = None
        cgroups.remove(self._cgroups)
        for pid_file in self.home.glob("*.pid"):
            pid_file.unlink()

    def is_ready(self):
        """In this boot, and with none of the taints that a node has while it is down."""
        found = self.cluster.get(f"/api/v1/nodes/{self.name}")
        return bool(
            found
            and found["status"]["nodeInfo"]["bootID"] == (self.home / "boot_id").read_text().strip()
            and {"type": "Ready", "status": "True"}.items() <= _ready_condition(found).items()
            and all(taint["key"] == "node.kubernetes.io/unschedulable" for taint in found["spec"].get("taints", []))
        )

    def _wait_until_ready(self):
        self.cluster.wait_for_api()
        eventually(self.is_ready, f"{self.name} to be ready")

    def wait_until_missed(self):
        """For a node that is off: the control plane turns it NotReady."""
        path = f"/api/v1/nodes/{self.name}"
        eventually(lambda: _ready_condition(self.cluster.get(path))["status"] != "True", f"{self.name} to be missed")

    def reboot(self, while_off=lambda: None):
        """Cut the power: every process and /run are lost, the disk stays, and the boot ID changes."""
        self._power_off()
        while_off()
        (self.home / "boot_id").write_text(f"{uuid.uuid4()}\n")
        self._power_on()
        self._wait_until_ready()

    def stop(self, daemon):
        (self.home / f"{daemon}.off").touch()
        self.run("kill", "-KILL", (self.home / f"{daemon}.pid").read_text())
        eventually(lambda: not (self.home / f"{daemon}.pid").exists(), f"{daemon} to stop")

    def start(self, daemon):
        (self.home / f"{daemon}.off").unlink()
        eventually((self.home / f"{daemon}.pid").exists, f"{daemon} to start")
        self.cluster.wait_for_api()

    def restart_kubelet(self, kubelet, gates):
        """As an upgrade of the node would."""
        self.kubelet, self.kubelet_gates = kubelet, gates
        config.write_daemons(self)
        self.stop("kubelet")
        self.start("kubelet")

    def path(self, on_node):
        on_node = str(on_node).replace("/var/run/", "/run/")
        return self.home / on_node[1:] if on_node.startswith("/var/") else Path(f"/proc/{self.pid}/root{on_node}")

    def _on_node(self, command):
        return [
            "nsenter",
            f"--target={self.pid}",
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

    def logs(self, daemon="*", lines=15):
        return "\n".join(
            f"--- {log.name}\n"
            + "\n".join(line[:400] for line in log.read_text(errors="replace").splitlines()[-lines:])
            for log in sorted(self.home.glob(f"{daemon}.log"))
        )


def _ready_condition(node):
    return next((each for each in node["status"].get("conditions", []) if each["type"] == "Ready"), {})
