"""`draplugin top`, over real HTTP, against a stand-in for the API server and its pod proxy."""

import json
import re
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import msgspec
import pytest
import yaml

from draplugin.cli import main
from draplugin.cli.common import options, watch
from draplugin.cli.top import time_span
from draplugin.cluster.claims import Allocation
from draplugin.cluster.connection import MOST_CONNECTIONS
from draplugin.demo.node import StandInNode
from draplugin.driver.reports import DeviceUsage, HolderUsage, NodeUsage
from draplugin.driver.taints import seconds_by_annotation
from draplugin.names import DEFAULT_DRIVER_NAME, TOLERATION_ANNOTATION
from draplugin.ops.view.components import APP_LABEL

HOUR = 3600


class Fleet:
    def __init__(self, node, capsys):
        self.api, self._kubeconfig, self._capsys = node.api, node.kubeconfig, capsys
        self.requests, self.most_at_once, self.forbidden = [], 0, None
        self.ended = threading.Event()
        self._answers, self._under_way, self._other_paths = {}, set(), node.api.answer
        node.api.answer = self._answer

    def _answer(self, method, path, query, body):
        self.requests.append((method, path))
        if self.forbidden and re.search(self.forbidden, path):
            return 403, {"message": "it is forbidden"}
        if listed := re.search("/namespaces/(.+)/(resourceclaims|pods)$", path):
            query["fieldSelector"] = f"metadata.namespace={listed[1]}"
        if not (proxied := re.fullmatch(r"/api/v1/namespaces/draplugin/pods/(.+):8081/proxy/usage", path)):
            return self._other_paths(method, path, query, body)
        answer, seconds = self._answers[proxied[1]]
        self._under_way.add(path)
        self.most_at_once = max(self.most_at_once, len(self._under_way))
        self.ended.wait(seconds)
        self._under_way.discard(path)
        return (200, msgspec.to_builtins(answer)) if isinstance(answer, NodeUsage) else answer

    def pod(self, node, answer=None, *, seconds=0, part="driver", state=None, name=None):
        name = name or f"{part}-{node}"
        self._answers[name] = answer, seconds
        labels = APP_LABEL | {"app.kubernetes.io/component": part}
        container = {"name": part, "env": [{"name": "DRAPLUGIN_DRIVER_NAME", "value": DEFAULT_DRIVER_NAME}]}
        pod = {
            "metadata": {"namespace": "draplugin", "name": name, "labels": labels},
            "spec": {"nodeName": node, "containers": [container]},
            "status": {"containerStatuses": [{"name": part, "state": state or {"running": {}}}]},
        }
        self.api.put("pods", pod)

    def holder(self, node, pods, held, idle, *, access="exclusive", at_least=False):
        namespace, _, names = pods.partition("/")
        status = {
            "allocation": {"devices": {"results": [{"driver": DEFAULT_DRIVER_NAME, "pool": node}]}},
            "reservedFor": [{"resource": "pods", "name": name} for name in names.split()],
        }
        metadata = {"namespace": namespace, "name": f"{names.split()[0]}-gpu"}
        uid = self.api.put("resourceclaims", {"metadata": metadata, "status": status})["metadata"]["uid"]
        return HolderUsage(uid, "gpu", access, held, idle, at_least)

    def top(self, *flags):
        """The exit code, the output, and the errors."""
        return main(["top", f"--kubeconfig={self._kubeconfig}", *flags]), *self._capsys.readouterr()

    def pods_shown(self, *flags, key="devices"):
        devices = json.loads(self.top("-o=json", *flags)[1])[key]
        return [pod for device in devices for holder in device["holders"] for pod in holder["pods"]]


def gpu(number, *holders, use=0):
    figures = {"memory_used_bytes": use << 29, "memory_total_bytes": 80 << 30, "temperature_celsius": 30 + use // 2}
    return DeviceUsage(f"gpu-{number}", "GPU-x", utilization=use, power_watts=70.4 + use, holders=holders, **figures)


@pytest.fixture
def fleet(capsys):
    with StandInNode() as node:
        yield (fleet := Fleet(node, capsys))
        fleet.ended.set()


@pytest.fixture
def office(fleet):
    def holder(*arguments, **options):
        return fleet.holder("a", *arguments, **options)

    instance = DeviceUsage(
        "gpu-0-mig-1g10gb-19-0",
        "GPU-y",
        parent="gpu-0",
        note="NVML has only the memory of a MIG instance",
        holders=(fleet.holder("b", "lab/small", 5 * HOUR, None),),
    )
    devices = (
        gpu(0, holder("ml/train-0 train-1", 50 * HOUR, 0), use=90),
        gpu(1, holder("lab/notebook", 9 * HOUR, 2 * HOUR), holder("ops/monitor", 9 * HOUR, None, access="admin")),
        gpu(
            2,
            holder("ml/old", 4 * HOUR, 3 * HOUR, access="share", at_least=True),
            holder("ml/new", 60, 55, access="share"),
        ),
        gpu(3, holder("ml/unwatched", 4 * HOUR, 600, at_least=True)),
        gpu(4),
    )
    fleet.pod("a", NodeUsage(devices))
    monitor = fleet.holder("b", "ops/monitor-b", 30, None, access="admin")
    fleet.pod("b", NodeUsage((DeviceUsage("gpu-0", "GPU-y", power_watts=80, holders=(monitor,)), instance)))
    fleet.api.put("nodes", {"metadata": {"name": "b", "labels": {"mig": "yes"}}})
    return fleet


def cells(output):
    return [re.split(r"  +", line) for line in output.splitlines()]


def test_the_table(office):
    code, output, errors = office.top()
    rest, lacking = ["0%", "0.0/80.0Gi", "70W", "30C"], ["not available"]
    assert (code, errors) == (0, "")
    assert cells(output) == [
        ["NODE", "GPU", "USE", "MEMORY", "POWER", "TEMP", "HELD BY", "FOR", "IDLE"],
        ["a", "gpu-0", "90%", "45.0/80.0Gi", "160W", "75C", "ml/train-0 and 1 more", "2d2h", "-"],
        ["a", "gpu-1", *rest, "lab/notebook", "9h", "2h"],
        ["a", "gpu-2", *rest, "ml/old (share)", "4h", "at least 3h"],
        ["a", "gpu-2", *rest, "ml/new (share)", "1m", "55s"],
        ["a", "gpu-3", *rest, "ml/unwatched", "4h", "at least 10m"],
        ["a", "gpu-4", *rest, "-", "-", "-"],
        ["b", "gpu-0", *lacking * 2, "80W", *lacking, "(its MIG instances)", "-", "-"],
        ["b", "gpu-0-mig-1g10gb-19-0", *lacking * 4, "lab/small", "5h", *lacking],
    ]
    assert "ml/train-0,ml/train-1" in office.top("-o", "wide")[1]
    assert "monitor" not in office.top("-o", "wide")[1] + office.top("-o", "json")[1]
    assert "Namespace ops holds no GPU" in office.top("-n", "ops")[1]
    assert "Namespace ml has no driver" in office.top("--driver-namespace", "ml")[1]
    assert yaml.safe_load(office.top("-o", "yaml")[1]) == json.loads(office.top("-o", "json")[1])
    assert {method for method, _ in office.requests} == {"GET"}


def test_a_narrow_table_gives_up_the_kind_of_access_before_a_pods_name(fleet, monkeypatch):
    holder = fleet.holder("a", "research-team/a-training-run-with-a-long-name-0-7f9c6", 60, 0, access="share")
    fleet.pod("a", NodeUsage((gpu(0, holder),)))
    monkeypatch.setenv("COLUMNS", "80")
    _, row = fleet.top()[1].splitlines()
    assert len(row) <= 80
    assert re.search(r" research-team/\S*\.\.\.\S*7f9c6 ", row)


def test_idle_names_only_those_who_were_seen_idle_and_says_of_whom_it_cannot_tell(office):
    assert office.pods_shown("--idle=1h") == ["old", "notebook"]
    assert office.pods_shown("--idle=1h", key="undecided") == ["unwatched", "small"]
    code, output, _ = office.top("--idle=1h")
    assert code == 3
    assert "Cannot tell (not watched for that long): gpu-3 on a" in output
    assert [office.top("--idle", span)[0] for span in ("3h30m", "1d")] == [4, 0]


def test_nodes_and_namespaces_can_be_chosen_and_no_other_node_is_asked(office):
    assert office.pods_shown("-n", "ml") == ["train-0", "train-1", "old", "new", "unwatched"]
    assert office.pods_shown("--node=A", "-n", "lab") == ["notebook"]
    assert not any("driver-b" in path for _, path in office.requests)
    assert office.pods_shown("-l", "mig=yes") == ["small"]
    assert office.pods_shown("-n", "ml", "-A", "--sort-by=held")[:4] == ["train-0", "train-1", "notebook", "small"]
    assert office.top("-n", "nobody")[:2] == (0, "Namespace nobody holds no GPU.\n")
    assert office.top("-l", "mig=no")[0] == 3
    assert office.top("--node=c")[::2] == (
        1,
        "draplugin: node c has no driver or shim of gpu.nvidia.com: check --node\n",
    )


@pytest.mark.parametrize(
    ("forbidden", "flags", "code", "said"),
    [
        ("proxy", [], 1, "get pods/proxy in namespace draplugin"),
        ("v1/pods", [], 1, "--driver-namespace"),
        ("draplugin/pods$", ["--driver-namespace=draplugin"], 1, "ask for that permission"),
        ("v1/pods", ["--driver-namespace=draplugin"], 0, "lab/notebook"),
        ("v1/resourceclaims", [], 0, "holders are shown by UID"),
        ("v1/resourceclaims", ["-n", "lab"], 0, "lab/notebook"),
        ("resourceclaims", ["-n", "lab"], 1, "may not list the ResourceClaims of namespace lab"),
    ],
)
def test_a_missing_right_is_named(office, forbidden, flags, code, said):
    office.forbidden = forbidden
    actual, *printed = office.top(*flags)
    assert (actual, said in "".join(printed)) == (code, True), printed


def test_watching_prints_again_when_a_figure_changes_and_not_as_a_holder_ages(fleet, monkeypatch):
    holder = fleet.holder("a", "ml/train", 60, 0)
    states = iter([(60, 7), (62, 7), (64, 8)])

    def go_on(_seconds=None):
        if not (state := next(states, None)):
            raise KeyboardInterrupt
        fleet.pod("a", NodeUsage((gpu(0, replace(holder, held_seconds=state[0]), use=state[1]),)))

    go_on()
    monkeypatch.setattr(watch, "watch", partial(watch.watch, sleep=go_on))
    code, output, _ = fleet.top("-w")
    assert (code, re.findall(r"\d+%", output)) == (130, ["7%", "8%"])


def test_of_a_rollouts_two_drivers_the_active_one_is_heard(fleet):
    fleet.pod("a", NodeUsage(why_none="its driver is not active"), name="new")
    fleet.pod("a", NodeUsage((gpu(0, use=7),)), name="old")
    code, output, _ = fleet.top()
    assert (code, cells(output)[1][:3]) == (0, ["a", "gpu-0", "7%"])


def test_a_thousand_nodes_are_asked_at_once_and_those_that_do_not_answer_are_named(fleet, monkeypatch):
    healthy = NodeUsage(tuple(map(gpu, range(8))))
    kinds = {
        "no answer in 3 s": {"answer": healthy, "seconds": 600},
        "the API server cannot reach its driver's pod": {"answer": (503, {"message": "no route to host"})},
        "its driver does not listen": {"answer": (503, {"message": "connect: connection refused"})},
        "its driver is too old to report usage": {"answer": (404, "try GET /healthz or /readyz")},
        "its driver's pod has just gone": {"answer": (404, {"message": 'pods "driver-node-4" not found'})},
        "its answer cannot be read": {"answer": (200, {"devices": "many"})},
        "its driver is Down (CrashLoopBackOff)": {"state": {"waiting": {"reason": "CrashLoopBackOff"}}},
        "it has no driver pod": {"part": "shim"},
    }
    reasons = dict(enumerate(kinds)) | dict.fromkeys(range(50, 1000, 50), "no answer in 3 s")
    for number in range(1000):
        usual = {"answer": healthy, "seconds": 1 if number % 10 == 9 else 0.1}
        fleet.pod(f"node-{number}", **kinds.get(reasons.get(number), usual))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    began = time.monotonic()
    code, output, progress = fleet.top("--timeout=3")
    took = time.monotonic() - began

    table, _, remarks = output.partition("\n\nNo figures from 27 of 1000 nodes:\n")
    assert (code, len(table.splitlines())) == (4, 1 + 8 * 973)
    named = (line.strip().split(": ") for line in remarks.splitlines())
    assert {name: why for why, names in named for name in names.split(", ")} == {
        f"node-{number}": why for number, why in reasons.items()
    }
    assert progress.endswith("Asking nodes: 1000/1000\r\x1b[K")
    # One after another they would take four minutes. The stand-in still counts the 20 that were given up on.
    assert took < 60
    assert 20 < fleet.most_at_once <= MOST_CONNECTIONS + 20
    assert len(fleet.requests) == 998 + 3


def test_when_no_node_can_be_reached_the_likely_cause_is_named(fleet):
    fleet.pod("a", (503, {"message": "i/o timeout"}))
    code, output, _ = fleet.top("--idle=1h")
    assert (code, "networkPolicy.topFrom" in output, "No held GPU" in output) == (4, True, False)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"90s": 90, "30m": 1800, " 1H ": HOUR, "1h30m": 5400, "1h 30min": 5400, "1.5h": 5400, "2 days": 48 * HOUR}.items(),
)
def test_durations(text, seconds):
    assert time_span(text) == seconds
    assert seconds_by_annotation(Allocation((), annotations={TOLERATION_ANNOTATION: text})) == seconds


@pytest.mark.parametrize(("text", "seconds"), {"0": 0, "90": 90, "5M": 300, "1h30m": 5400}.items())
def test_a_timeout_is_read_in_the_same_way_and_needs_no_unit(text, seconds):
    assert options.seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "1h30", "-1h", "0s", "1y", "h", "500ms", "1,5h", "1e9s", "9999999d"])
def test_what_is_not_a_duration_is_refused_by_name(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["top", f"--idle={text}"])
    assert f"--idle: {text!r} is not" in capsys.readouterr().err
