"""A test cluster. It is its own first node, which also runs the control plane; others can join it."""

import json
import socket
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from tests.harness import config, tools
from tests.harness.node import Node
from tests.waiting import eventually


class ApiFailure(Exception):
    pass


class Cluster(Node):
    def __init__(self, k8s, *, kubelets=None, gates=None, containerd="1", kubelet_dir="/var/lib/kubelet"):
        """`k8s` and `kubelets` are each a version or a directory of programs. `gates` is as for `config.gate_flags`."""
        self.control_plane = tools.control_plane(k8s)
        self.version, self.minor = self.control_plane.version, self.control_plane.minor
        self.kubelet_dir = kubelet_dir
        self.resource_api = "resource.k8s.io/" + {32: "v1beta1", 33: "v1beta2"}.get(self.minor, "v1")
        self.gates = gates
        self.containerd = containerd
        self.nodes = [self]
        kubelet = tools.kubelet(kubelets or k8s)
        # Nobody has to set a gate for this control plane, so nobody has set one on an older kubelet.
        super().__init__(self, 1, kubelet, None if gates and self.minor >= config.ALL_GATES_BY_DEFAULT else gates)

    @property
    def all_gates(self):
        """Whether the control plane has them on."""
        return self.minor >= config.ALL_GATES_BY_DEFAULT if self.gates is None else self.gates

    def restart_control_plane(self, gates):
        self.gates = gates
        config.write_daemons(self)
        for daemon in (daemons := ("apiserver", "scheduler", "controllers")):
            self.stop(daemon)
        for daemon in daemons:
            self.start(daemon)

    @contextmanager
    def another_node(self, **changes):
        """It is a part of the cluster until the block ends. Its kubelet is like the first node's, but for `changes`."""
        settings = {"kubelet": self.kubelet, "kubelet_gates": self.kubelet_gates} | changes
        with Node(self, len(self.nodes) + 1, **settings) as node:
            self.nodes.append(node)
            try:
                yield node
            except BaseException:
                print(node.logs("kubelet", 40))
                raise
            finally:
                self.nodes.remove(node)
        # The control plane would take a minute to do the rest.
        self.request("DELETE", f"/api/v1/nodes/{node.name}")
        on_it = f"--field-selector=spec.nodeName={node.name}"
        self.run("kubectl", "delete", "pods", "--all-namespaces", "--force", on_it)
        self.run("kubectl", "delete", "resourceslices", on_it)

    def _connect(self):
        self.run("ip", "link", "add", "node0", "type", "bridge")
        self.run("ip", "address", "add", f"{config.address(1)}/24", "dev", "node0")
        # Or the bridge would take that of each node that joins.
        self.run("ip", "link", "set", "node0", "address", "02:00:00:00:00:01", "up")
        self.run("ip", "route", "add", "default", "dev", "node0")
        # The API server listens on its Service's own address, so no kube-proxy is needed.
        self.run("ip", "address", "add", f"{config.API_ADDRESS}/32", "dev", "lo")
        for other in self.nodes[1:]:
            other._connect()

    def _wait_until_ready(self):
        super()._wait_until_ready()
        eventually(lambda: self.get("/api/v1/namespaces/default/serviceaccounts/default"), "the service account")

    def wait_for_api(self):
        def answers():
            with suppress(OSError, HTTPException, ApiFailure):
                return self.get("/api/v1/namespaces/default")

        eventually(answers, "the API server")

    def request(self, method, path, body=None, token=None):
        """The API server's answer, as text; None if it is 404. Without a token, it is the admin who asks."""
        connection = HTTPConnection("localhost", timeout=60)
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.connect(str(self.path("/run/api.sock")))
            kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
            headers = {"Content-Type": kind} | ({"Authorization": f"Bearer {token}"} if token else {})
            connection.request(method, path, None if body is None else json.dumps(body), headers)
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
