"""The dashboard and the alerts, against a real Prometheus that scrapes a real driver and shim."""

import json
import math
import re

import pytest

from draplugin.demo.node import NODE_NAME, StandInNode
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.load import set_load
from tests.chart.prometheus import free_ports, running, scrape_config
from tests.harness.tools import REPO
from tests.waiting import eventually


@pytest.fixture(scope="module")
def dashboard(monitoring):
    return json.loads(monitoring["ConfigMap/draplugin-dashboard"]["data"]["draplugin.json"])


@pytest.fixture(scope="module")
def prometheus(prometheus_programs, monitoring, rules, tmp_path_factory):
    """It has seen a node on which the pod `train` holds gpu-1, which has failed, and `notebook` the idle gpu-2."""
    own_port, driver_port, shim_port = free_ports(3)
    pods = {
        port: monitoring[f"DaemonSet/draplugin-{part}"]["spec"]["template"]["metadata"]["labels"]
        for part, port in {"driver": driver_port, "shim": shim_port}.items()
    }
    scraping = scrape_config(monitoring["PodMonitor/draplugin-pod-monitor"], NODE_NAME, pods)
    home = tmp_path_factory.mktemp("prometheus")
    with running(prometheus_programs / "prometheus", home, own_port, scraping, rules) as server, StandInNode() as node:
        node.start("serve", "--fake-gpus=3", "--poll-seconds=1", f"--metrics-port={driver_port}")
        node.start("shim", f"--metrics-port={shim_port}")
        # A rate needs a sample from before the calls.
        eventually(lambda: node.offered() and server.query('draplugin_in_front{component="shim"} == 1'), "a scrape")
        work(node)
        eventually(lambda: server.query('draplugin_gpu_health{reason="xid-48"}'), "the fault to be scraped")
        eventually(lambda: server.query('draplugin_calls_total{call="unprepare"} == 2'), "the calls to be scraped")
        eventually(lambda: server.query("draplugin_gpu_idle_seconds > 0"), "the idle holder to be scraped")
        eventually(lambda: server.query("draplugin_gpu_utilization_ratio == 0.5"), "the load to be scraped")
        yield server


def work(node):
    brief, impossible, held = (
        node.allocate("brief", "gpu-0"),
        node.allocate("bad", "gpu-7"),
        node.allocate("held", "gpu-1"),
    )
    (claim,) = node.api.items("resourceclaims", {"fieldSelector": "metadata.name=held"})
    claim["status"]["reservedFor"] = [{"resource": "pods", "name": "train", "uid": "train"}]
    node.api.put("resourceclaims", claim)
    refused = [bool(node.kubelet.prepare(each)[each.uid].error) for each in (brief, impossible, held)]
    assert refused == [False, True, False]
    node.kubelet.unprepare(brief, impossible)
    uuid = node.offered()["gpu-1"]["attributes"]["uuid"]["string"]
    set_load(hardware := FakeHardware(node.paths.fake_hardware), uuid, 50, 2**30)
    faults.raise_xid(hardware, uuid, 48)
    node.add_pod(notebook := node.allocate("notebook", "gpu-2"))
    assert node.kubelet.prepare(notebook)[notebook.uid].error == ""


def draw(prometheus, panel, node):
    """What Grafana would be given: for each legend or row, its value."""

    def name(target, labels):
        legend = re.sub(r"{{(\w+)}}", lambda match: labels[match[1]], target.get("legendFormat", ""))
        return legend or " ".join(value for key, value in sorted(labels.items()) if key != "uuid")

    return {
        name(target, labels): value
        for target in panel["targets"]
        for labels, value in prometheus.query(target["expr"].replace("$node", node).replace("$__rate_interval", "5m"))
    }


class Between:
    def __init__(self, least, most=math.inf):
        self._least, self._most = least, most

    def __eq__(self, value):
        return self._least <= value <= self._most


def test_each_panel_shows_what_happened(prometheus, dashboard):
    some, brief = Between(1e-9), Between(0, 45)
    assert {panel["title"]: draw(prometheus, panel, NODE_NAME) for panel in dashboard["panels"]} == {
        "GPUs": {"": 3},
        "Held": {"": 2},
        "Unhealthy": {"": 1},
        "Cordoned": {"": 0},
        "Nodes with no driver": {"": 0},
        "Nodes where nobody answers": {"": 0},
        "GPUs that are not healthy": {f"gpu-1 Unhealthy {NODE_NAME} xid-48": 1},
        "Nodes that are not in mode Normal": {f"Partial {NODE_NAME}": 1},
        "Who holds which GPU": {
            f"held gpu-1 gpu-1 {NODE_NAME} default train": 1,
            f"notebook gpu-2 gpu-2 {NODE_NAME} default notebook": 1,
        },
        "Calls": {"prepare ok": some, "prepare error": some, "unprepare ok": some, "unprepare error": 0},
        "Call duration": dict.fromkeys(("prepare median", "prepare p99", "unprepare median", "unprepare p99"), brief),
        "Oldest unfinished work": {"call": brief, "undo": brief},
        "GPUs by health": {"Healthy": 2, "Unhealthy": 1},
        "Claims and drains": {"claims": 2, "draining pods": 0},
        "Time since the last publish": {"oldest": Between(0, 120)},
        "Use by pod": {f"gpu-1 {NODE_NAME} default train": 0.5, f"gpu-2 {NODE_NAME} default notebook": 0},
        "Idle holders": {f"gpu-2 {NODE_NAME} default notebook": some},
        "Use by namespace": {"default": 0.25},
        "Memory": {"used": 2**30, "total": 3 * 81559 << 20},
        "Power": {"draw": 70 + 385 + 70},
        "Temperature": {"hottest": 55, "mean": Between(38, 39)},
        "Evictions": {"pods": 0},
        "Resets": {"ok": 0, "error": 0},
        "GPUs beyond a reset": {"reboot": 0, "replace": 0},
        "MPS claims": {"up": 0, "down": 0},
        "GPUs behind the brake": {"GPUs": 0},
        "Dry run": {"evict": 0, "reset": 0},
    }


def test_the_manuals_query_gives_each_pod_its_use(prometheus):
    (query,) = re.findall(r"```promql\n(.*?)```", (REPO / "docs/usage.md").read_text(), re.DOTALL)
    assert {labels["workload_pod"]: use for labels, use in prometheus.query(query)} == {"train": 0.5, "notebook": 0}


def test_the_node_variable_lists_the_nodes_and_narrows_every_panel(prometheus, dashboard):
    (variable,) = (each for each in dashboard["templating"]["list"] if each["name"] == "node")
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    assert prometheus.api(f"label/{label}/values", **{"match[]": selector}) == [NODE_NAME]
    for panel in dashboard["panels"]:
        assert draw(prometheus, panel, variable["allValue"]), panel["title"]
        assert not draw(prometheus, panel, "another-node"), panel["title"]


def test_the_alerts_select_only_series_that_exist(prometheus, rules):
    expressions = " ".join(rule["expr"] for group in rules["groups"] for rule in group["rules"])
    # A GPU has a series only for the health that it is in.
    expressions = re.sub(r'health="(Degraded|Unknown)"', 'health="Unhealthy"', expressions)
    selectors = set(re.findall(r"\b(?:up|draplugin_\w+)\b(?:{.*?})?", expressions))
    assert selectors
    assert [selector for selector in selectors if not prometheus.query(selector)] == []


def test_the_fault_and_nothing_else_starts_alerts(prometheus):
    def summaries():
        return {alert["annotations"]["summary"] for alert in prometheus.api("alerts")["alerts"]}

    expected = {
        f"GPU gpu-1 on {NODE_NAME} is unhealthy",
        f"Pod default/train holds gpu-1 on {NODE_NAME}, which is unhealthy",
        f"The kubelet's prepare calls keep failing on {NODE_NAME}",
    }
    eventually(lambda: expected <= summaries(), "the alerts to be pending")
    assert summaries() == expected
