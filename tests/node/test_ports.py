"""What others can do to our ports and our condition. tests/cluster/test_top.py has what they can learn."""

import resource
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.fast.helpers import QUICK, free_port, probe, says
from tests.waiting import eventually


@pytest.mark.parametrize("sent", [b"", b"GET /healthz HTTP/1.0\r\n", b"GET /healthz HTTP/1.0\r\n\r\n"])
def test_connections_cost_few_threads_and_descriptors_and_starve_nothing(node, sent):
    node.driver()
    shim = node.shim(f"--probe-port={(port := free_port())}", f"--metrics-port={(metrics := free_port())}")
    claim, process = node.running("job", "gpu-0"), Path(f"/proc/{shim.popen.pid}")
    eventually(lambda: probe(port, "/healthz"))
    before = len(list(process.glob("task/*")))
    resource.prlimit(shim.popen.pid, resource.RLIMIT_NOFILE, (256, 256))
    with ExitStack() as stack:
        for target in (port, metrics) * 150:
            stack.enter_context(socket.create_connection(("127.0.0.1", target))).send(sent)
        assert (probe(port, "/healthz"), probe(metrics, "/metrics")[0]) == ((200, "ok"), 200)
        assert len(list(process.glob("task/*"))) - before <= 20
        node.unprepare(claim)


def conditions(node):
    found = (node.api.items("nodes")[0].get("status") or {}).get("conditions") or []
    return [each["reason"] for each in found if each["type"] == "GPUUnhealthy" and "reason" in each]


def test_only_the_retirer_can_have_the_nodes_condition_removed(node):
    def ask(query):
        with socket.create_connection(("127.0.0.1", port), source_address=("127.0.0.2", 0)) as connection:
            connection.send(f"GET /retirable{query} HTTP/1.0\r\n\r\n".encode())
            return connection.recv(1000).split()[1]

    driver = node.driver(*QUICK, "--node-condition=true")
    shim = node.shim(f"--probe-port={(port := free_port())}", "--patience=1", "--pod-uid=uid")
    eventually(lambda: conditions(node), "the condition")
    driver.kill()
    says(shim, "withdrew this node's ResourceSlices")
    assert [ask("") for _ in range(10)] == [b"200"] * 10
    assert conditions(node)
    assert ask("?key=uid") == b"200"
    eventually(lambda: not conditions(node), "the condition to go")


def test_another_programs_condition_stays(node, command):
    theirs = {"type": "GPUUnhealthy", "status": "True", "reason": "SomeoneElse"}
    node.api.put("nodes", node.api.items("nodes")[0] | {"status": {"conditions": [theirs]}})
    node.driver(*QUICK)
    command("fake", "xid", "gpu-0", "119")
    eventually(lambda: "XID 119" in str(node.api.items("events")), "a round of reports")
    assert conditions(node) == ["SomeoneElse"]
