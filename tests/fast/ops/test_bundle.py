"""A bundle's archive, what it keeps out, and how it asks a fleet."""

import gzip
import json
import os
import re
import stat
import tarfile
import threading
from argparse import ArgumentParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from draplugin.cli import main, retire, serve
from draplugin.cluster.api import ApiError
from draplugin.errors import Problem
from draplugin.ops.bundle import allowed, collect
from draplugin.ops.bundle.archive import File, write_archive
from draplugin.ops.bundle.cluster import Scope
from draplugin.ops.bundle.collect import Collector
from draplugin.ops.bundle.scrub import Scrubber
from tests.fast import objects as o

SECRET = "hunter2-hunter2"


def names_in(archive):
    with tarfile.open(archive) as opened:
        return opened.getnames()


def test_names_from_the_cluster_stay_inside_the_directory(tmp_path):
    files = [File(("nodes", name, "log"), "") for name in ("..", "../../etc", "/etc", "", "a\\b\n", "node-1.x")]
    write_archive(tmp_path / "out", "top", files, overwrite=False)
    steps = [name.split("/") for name in names_in(tmp_path / "out")]
    assert [each[2] for each in steps] == ["_..", "..%2F..%2Fetc", "%2Fetc", "_", "a%5Cb%0A", "node-1.x"]
    assert {len(each) for each in steps} == {4}


@pytest.mark.parametrize("error", [KeyboardInterrupt, Problem])
def test_a_run_that_ends_early_leaves_nothing_and_keeps_the_old_file(tmp_path, error):
    def files():
        yield File(("first",), "text")
        assert os.listdir(tmp_path) == ["out"]
        raise error

    (tmp_path / "out").write_text("old")
    with pytest.raises(error):
        write_archive(tmp_path / "out", "top", files(), overwrite=True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out": "old"}


def test_a_file_is_replaced_only_when_asked_for_and_is_private(tmp_path):
    target = tmp_path / "out"

    def files_while_another_takes_the_name():
        target.write_text("theirs")
        yield File(("first",), "text")

    with pytest.raises(Problem, match="--force"):
        write_archive(target, "top", files_while_another_takes_the_name(), overwrite=False)
    assert (os.listdir(tmp_path), target.read_text()) == (["out"], "theirs")
    write_archive(target, "top", [File(("first",), "text")], overwrite=True)
    assert (names_in(target), stat.S_IMODE(target.stat().st_mode)) == (["top/first"], 0o600)
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(Problem, match="not a plain file"):
        write_archive(tmp_path / "link", "top", [], overwrite=True)
    with pytest.raises(Problem, match="No such file or directory"):
        write_archive(tmp_path / "nowhere/out", "top", [], overwrite=False)


@pytest.mark.parametrize(
    "flags", [["-o", "json"], ["-o", "-"], ["--node=a b"], ["--node=a", "-l", "b"], ["--timeout=0"]]
)
def test_a_wrong_command_line_is_refused(flags):
    with pytest.raises(SystemExit, match="2"):
        main(["bundle", *flags])


@pytest.mark.parametrize(
    "text",
    [
        f"cannot reach the proxy http://me:{SECRET}@proxy:3128/",
        f"cannot reach the proxy http://me:p@{SECRET}@proxy:3128/",
        f"{{'Authorization': 'Bearer {SECRET}'}}",
        f"Proxy-Authorization: Basic {SECRET}",
        f"GET /x?access_token={SECRET}&a=b",
        f'{{"password": "{SECRET}"}}',
        f"eyJhbGciOiJSUzI1NiJ9.{SECRET}.c2ln",
        f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_what_looks_like_a_credential_is_taken_out_of_text(text):
    assert "hunter2" not in Scrubber()(text)


def test_other_text_stays():
    text = "the API server refuses this pod's token (401): see https://10.0.0.1:443/api, image a@sha256:00; true"
    assert Scrubber(["true", "", "1"])(text) == text


def test_the_settings_are_the_flags_of_driver_and_retirer():
    variables = set()
    for command in (serve, retire):
        command.add_arguments(parser := ArgumentParser())
        variables |= set(re.findall(r"DRAPLUGIN_(\w+)", " ".join(action.help or "" for action in parser._actions)))
    assert set(allowed.SETTINGS) == variables - {"KUBECONFIG", "NODE_NAME", "POD_UID"}


class Fleet:
    """Stands in for the API server, with each kind's objects under its plural."""

    def __init__(self, count, **objects):
        names = [f"n{number}" for number in range(count)]
        pods = [o.our_pod(component, name) for name in names for component in ("driver", "shim")]
        self.objects = {"nodes": list(map(o.node, names)), "pods": pods} | objects

    def request(self, *_):
        return {"gitVersion": "v1.34.3"}

    def resource_api(self):
        return "resource.k8s.io/v1"

    def items(self, path, query=None):
        if isinstance(found := self.objects.get(path.rpartition("/")[2], []), Exception):
            raise found
        return found

    def text(self, path, query):
        return f"the log at {path}"

    def execute(self, namespace, pod, *_):
        return 0, json.dumps({"mode": "Normal", "journal": [{"message": pod}]}), ""


@pytest.fixture
def collected(monkeypatch):
    monkeypatch.setattr(collect, "run_command", lambda *_: [])

    def run(fleet, **scope):
        collector = Collector(fleet, Scope(**scope), [], Scrubber(), lambda *_: None)
        return {"/".join(file.path): file.text for file in collector.files()}, list(map(str, collector.gaps))

    return run


def test_nodes_are_asked_at_once(collected):
    fleet, together = Fleet(32), threading.Barrier(16)
    execute = fleet.execute
    fleet.execute = lambda *call: (together.wait(30), execute(*call))[1]
    files, gaps = collected(fleet)
    assert (sum(name.endswith("journal.jsonl") for name in files), gaps) == (32, [])


def test_a_node_that_is_down_dead_or_hung_costs_only_its_own_part(collected):
    fleet, never = Fleet(4, events=ApiError(f"no route to http://me:{SECRET}@proxy")), threading.Event()
    fleet.objects["nodes"][0] = o.node("n0", ready="Unknown")
    fleet.objects["pods"][2:4] = [o.our_pod(each, "n1", "CrashLoopBackOff") for each in ("driver", "shim")]
    execute = fleet.execute
    hung = ("driver-n2", "driver-n3", "shim-n3")
    fleet.execute = lambda *call: (call[1] in hung and never.wait(), execute(*call))[1]
    files, gaps = collected(fleet, seconds=2)
    never.set()
    assert sorted(gap.partition(";")[0] for gap in gaps) == [
        "Events: no route to http://[redacted]@proxy",
        "the journal of node n1: neither its driver nor its shim runs",
        "the journal of node n3: through the driver, there was no answer in 1 s (see --timeout)",
        "the logs and journal of node n0: its kubelet has stopped reporting",
    ]
    assert all(gap in files["README.txt"] for gap in gaps)
    assert ("cluster/events.json" in files, files["cluster/resourceclaims.json"]) == (False, "[]\n")
    assert "shim-n2" in files["nodes/n2/gpu.nvidia.com/journal.jsonl"]
    assert {"nodes/n1/draplugin_driver-n1.log", "nodes/n3/draplugin_shim-n3.log"} <= files.keys()


def test_naming_a_node_leaves_out_the_others_objects(collected):
    slices = [o.resource_slice(o.gpu("gpu-0"), on=name) for name in ("n0", "n1")]
    claims = [o.holding("gpu-0", f"on-{name}", on=name) for name in ("n0", "n1")] + [o.wanting()]
    fleet = Fleet(2, resourceslices=slices, resourceclaims=claims)
    files, _ = collected(fleet, nodes=("n1",))
    assert "n0" not in str(files)
    assert [each["metadata"]["name"] for each in json.loads(files["cluster/resourceclaims.json"])] == ["on-n1", "claim"]
    with pytest.raises(Problem, match="there is no node n7"):
        collected(fleet, nodes=("n1", "n7"))


def test_another_drivers_parameters_stay_out_also_where_it_quotes_them(collected):
    claim = o.holding("nic-0", driver="nic.example.com", on="n0")
    claim["spec"] = {"devices": {"config": [{"opaque": {"driver": "nic.example.com", "parameters": {"psk": SECRET}}}]}}
    claim["status"]["devices"] = [
        {"driver": "nic.example.com", "conditions": [{"message": "hunter2"}], "networkData": {"ips": ["hunter2"]}}
    ]
    event = o.event("claim", "FailedPrepareDynamicResources", f"{SECRET} is too short") | {"metadata": {}}
    files, _ = collected(Fleet(1, resourceclaims=[claim], events=[event]))
    assert "hunter2" not in str(files)
    assert "[redacted] is too short" in files["cluster/events.json"]


@pytest.mark.parametrize("answers_version", [True, False])
def test_the_operators_credentials_stay_out_where_a_proxy_quotes_them(tmp_path, capsys, answers_version):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if answers_version and self.path.endswith("/version") else 502)
            self.end_headers()
            self.wfile.write(json.dumps({"message": f"{self.headers['Authorization'][7:]} via {proxy_url}"}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        proxy_url = f"http://me:hunter2@{address}"
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": f"http://{address}", "proxy-url": proxy_url}}],
            "users": [{"name": "a", "user": {"token": SECRET}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        status = main(["bundle", f"--kubeconfig={tmp_path}/config", "-o", str(tmp_path)])
        server.shutdown()
    archives = [gzip.decompress(file.read_bytes()).decode() for file in tmp_path.glob("*.tar.gz")]
    assert (status, len(archives)) == ((0, 1) if answers_version else (1, 0))
    for text in (capsys.readouterr().err, *archives):
        assert ("hunter2" in text, "502: [redacted] via " in text) == (False, True)


def test_a_short_value_is_taken_out_where_it_stands_alone():
    text = "refused 'hunter2' and PIN=1234 for gpu-0 at 12:34:01.1234, in hunter22"
    expected = "refused '[redacted]' and PIN=[redacted] for gpu-0 at 12:34:01.1234, in hunter22"
    assert Scrubber(["hunter2", "1234", "34"])(text) == expected
    assert Scrubber(["hunter2", "squid"])("user1:hunter2 squid:3128") == "user1:[redacted] [redacted]:3128"
