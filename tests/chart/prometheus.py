"""A real Prometheus on loopback, which labels its targets as the chart's PodMonitor asks."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode

import yaml

from tests.waiting import eventually


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def scrape_config(monitor, node_name, pods):
    """Stands in for the Prometheus Operator and for service discovery. `pods` maps a port to its pod's labels."""

    def meta(label):
        return "__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", label)

    def snake_case(relabeling):
        return {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in relabeling.items()}

    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    wanted = monitor["spec"]["selector"]["matchLabels"]
    return {
        "job_name": "{namespace}/{name}".format(**monitor["metadata"]),
        "static_configs": [
            {
                "targets": [f"127.0.0.1:{port}"],
                "labels": {"__meta_kubernetes_pod_node_name": node_name} | {meta(key): labels[key] for key in labels},
            }
            for port, labels in pods.items()
        ],
        "relabel_configs": [
            *({"action": "keep", "source_labels": [meta(key)], "regex": value} for key, value in wanted.items()),
            {"source_labels": [meta(monitor["spec"]["jobLabel"])], "target_label": "job"},
            *map(snake_case, endpoint["relabelings"]),
        ],
    }


class Prometheus:
    def __init__(self, port):
        self._port = port

    def _get(self, path):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()

    def is_ready(self):
        try:
            return self._get("/-/ready")[0] == 200
        except ConnectionError:
            return False

    def api(self, path, **parameters):
        status, body = self._get(f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, f"{parameters}: {body}"
        return json.loads(body)["data"]

    def query(self, expression):
        """Each sample's labels and value."""
        return [(s["metric"], float(s["value"][1])) for s in self.api("query", query=expression)["result"]]


@contextmanager
def running(program, directory, port, scraping, rules):
    often = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    config = {"global": often, "rule_files": ["rules.yaml"], "scrape_configs": [scraping]}
    (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (directory / "rules.yaml").write_text(yaml.safe_dump(rules))
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen([program, *flags, "--log.level=warn"], cwd=directory) as process:
        try:
            server = Prometheus(port)
            eventually(lambda: process.poll() is not None or server.is_ready(), "Prometheus to start")
            assert process.poll() is None
            yield server
        finally:
            process.kill()
