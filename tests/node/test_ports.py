"""What another pod can do to our ports. tests/cluster/test_top.py has what it can learn from them."""

import resource
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.fast.helpers import free_port, probe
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
