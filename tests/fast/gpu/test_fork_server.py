"""Workers that are forked: each is a process of its own, and none outlives its use, whichever process dies."""

import dataclasses
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from draplugin.errors import Problem
from draplugin.gpu import fork_server
from draplugin.gpu.client import NvmlClient, WorkerUnresponsive
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware, new_machine
from draplugin.gpu.fork_server import ForkedWorker, ForkServer
from draplugin.gpu.model import Event
from tests.waiting import eventually

LIBRARY = Path()


@pytest.fixture
def hardware(tmp_path):
    (hardware := FakeHardware(tmp_path)).write(new_machine("node", 2, "h100"))
    return hardware


@pytest.fixture
def server():
    (server := ForkServer()).keep_running()
    yield server
    process, requests = server._running
    requests.close()
    process.wait()


def lives(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def mend(hardware):
    hardware.change(lambda state: dataclasses.replace(state, hangs=False))


def test_each_task_has_a_process_of_its_own_and_the_server_opens_no_gpu(hardware, server):
    client, pids = NvmlClient(hardware.directory, fork_server=server), set()
    gpu = client.inventory(LIBRARY).gpus[0]
    for enabled in (True, False):
        assert client.mig(LIBRARY, gpu, "mode", enabled)[0].enabled == enabled
        assert (type(client._worker), client._worker.returncode) == (ForkedWorker, 0)
        pids.add(client._worker.pid)
    assert (len(pids), any(map(lives, pids))) == (2, False)
    opened = [os.readlink(each) for each in Path(f"/proc/{server._running[0].pid}/fd").iterdir()]
    assert [name for name in opened if name.startswith(str(hardware.directory))] == []


def test_a_worker_that_hangs_or_dies_is_reported_and_the_next_one_works(hardware, server):
    patient, impatient = (NvmlClient(hardware.directory, seconds, server) for seconds in (60, 0.2))
    faults.hang(hardware)
    with pytest.raises(WorkerUnresponsive, match="did not answer"):
        impatient.inventory(LIBRARY)
    eventually(lambda: not impatient.is_running(), "the worker to be killed")
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(patient.inventory, LIBRARY)
        eventually(patient.is_running, "a worker")
        os.kill(patient._worker.pid, signal.SIGTERM)
        with pytest.raises(Problem, match="died with status -15"):
            asking.result()
    mend(hardware)
    assert len(patient.inventory(LIBRARY).gpus) == 2


def test_a_worker_whose_server_has_died_still_counts_as_running_and_can_be_ended(hardware, server):
    client, is_wanted = NvmlClient(hardware.directory, fork_server=server), [True]
    faults.hang(hardware)
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(client.inventory, LIBRARY, lambda: is_wanted[0])
        eventually(client.is_running, "a worker")
        server._running[0].kill()
        server._running[0].wait()
        assert client.is_running()
        is_wanted[0] = False
        client.reconsider()
        assert "called off" in str(asking.exception())
    eventually(lambda: not lives(client._worker.pid), "the worker to go")
    mend(hardware)
    for kind in (subprocess.Popen, ForkedWorker):
        assert (len(client.inventory(LIBRARY).gpus), type(client._worker)) == (2, kind)
        server.keep_running()


def test_a_frozen_server_is_killed_and_done_without(hardware, server, monkeypatch):
    monkeypatch.setattr(fork_server, "_FORK_SECONDS", 0.1)
    server._running[0].send_signal(signal.SIGSTOP)
    assert len(NvmlClient(hardware.directory, fork_server=server).inventory(LIBRARY).gpus) == 2
    assert server._running[0].wait() == -signal.SIGKILL


def test_the_server_and_its_workers_die_with_the_driver(hardware):
    faults.hang(hardware)
    script = (
        "import json, sys; from draplugin.gpu.fork_server import ForkServer\n"
        "(server := ForkServer()).keep_running()\n"
        "worker = server.fork(json.dumps({'job': 'list', 'fake': sys.argv[1]}))\n"
        "print(server._running[0].pid, worker.pid, flush=True); input()"
    )
    command = [sys.executable, "-c", script, hardware.directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        pids = driver.stdout.readline().split()
        assert list(map(lives, pids)) == [True, True]
        driver.kill()
    eventually(lambda: not any(map(lives, pids)), "both to exit")


def test_a_worker_that_exits_as_the_server_does_leaves_no_error_in_the_log():
    script = (
        "import signal; from draplugin.gpu.worker.forking import serve\n"
        "serve(print); signal.raise_signal(signal.SIGCHLD)"
    )
    drivers_end, requests = socket.socketpair(type=socket.SOCK_SEQPACKET)
    drivers_end.close()
    with requests:
        server = subprocess.run([sys.executable, "-c", script], stdin=requests, capture_output=True, text=True)
    assert (server.returncode, server.stderr) == (0, "")


@pytest.mark.parametrize("is_forked", [True, False])
def test_a_flush_hands_on_the_events_that_a_listener_has_not_taken_yet(hardware, server, is_forked):
    client, heard, is_wanted = NvmlClient(hardware.directory, fork_server=server if is_forked else None), [], [True]
    gpu = client.inventory(LIBRARY).gpus[0]

    def listen():
        for evidence in client.watch(LIBRARY, [gpu], 3600, lambda: is_wanted[0]):
            heard.append(evidence[gpu.uuid])

    with ThreadPoolExecutor() as threads:
        threads.submit(listen)
        try:
            eventually(lambda: heard, "the first reading")
            for xid in (13, 31, 43):
                faults.raise_xid(hardware, gpu.uuid, xid)
                client.flush(60)
                assert Event("xid", xid) in heard
        finally:
            is_wanted[0] = False
            client.reconsider()
