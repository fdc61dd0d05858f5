"""What a node tells of itself: metrics, logs, the journal and `status`."""

import json
import signal
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from draplugin.cli.common.diagnostics import FOUND_TROUBLE
from draplugin.storage.journal import Journal
from draplugin.storage.safe_dir import SafeDir
from tests.fast.helpers import QUICK, exits, free_port, frozen, mode_becomes, probe, says
from tests.fast.test_reference import rows
from tests.waiting import eventually


def samples(port):
    families = text_string_to_metric_families(probe(port, "/metrics")[1])
    return [sample for family in families for sample in family.samples]


def value(port, name, **labels):
    return sum(s.value for s in samples(port) if s.name == f"draplugin_{name}" and labels.items() <= s.labels.items())


def test_the_metrics_are_those_of_the_reference_and_a_pods_series_goes_with_it(node, command):
    of_driver, of_shim = free_port(), free_port()
    driver = node.driver(*QUICK, f"--metrics-port={of_driver}", "--test-idle=1d", gpus=3)
    eventually(lambda: value(of_driver, "gpu_copy_bytes_per_second", gpu="gpu-0"), "the first test")
    command("fake", "mig", "gpu-2", "7g.80gb")
    node.shim(f"--metrics-port={of_shim}")
    claim = node.allocate("job", "gpu-1")
    (found,) = node.api.items("resourceclaims")
    found["status"]["reservedFor"] = [{"resource": "pods", "name": 'trainer"\n', "uid": "u"}]
    node.api.put("resourceclaims", found)
    node.kubelet.prepare(claim, node.allocate("bad", "gpu-9"))
    command("fake", "xid", "gpu-0", "79")
    eventually(lambda: value(of_driver, "gpu_health", gpu="gpu-0", health="Unhealthy", reason="xid-79"), "the fault")
    assert value(of_driver, "mode", mode="Partial") == value(of_driver, "mode") == 1
    assert value(of_driver, "gpu_holder", gpu="gpu-1", claim="job", workload_pod='trainer"\n') == 1
    assert [value(of_shim, "calls_total", call="prepare", outcome=outcome) for outcome in ("ok", "error")] == [1, 1]
    assert [value(port, "in_front") for port in (of_driver, of_shim)] == [0, 1]
    eventually(lambda: value(of_driver, "gpu_idle_seconds", uuid=node.hardware.read().gpus[1].uuid), "the idle time")
    eventually(lambda: "draplugin_mig_memory_used_bytes{" in probe(of_driver, "/metrics")[1], "the instance")
    found = {
        s.name.removesuffix("_count"): ", ".join(sorted(s.labels))
        for s in samples(of_driver)
        if not s.name.endswith(("_bucket", "_sum"))
    }
    documented = (row.removesuffix("}").partition("{") for row in rows("Metrics"))
    assert found == {name: ", ".join(sorted(labels.split(","))) for name, _, labels in documented}

    with frozen(driver), node.preparing(claim):
        eventually(lambda: value(of_shim, "oldest_call_age_seconds"), "the held call to show")
        node.unprepare(claim)
        driver.popen.send_signal(signal.SIGCONT)
    eventually(lambda: not value(of_driver, "gpu_holder"), "the holder's series to go")
    assert value(of_shim, "call_duration_seconds_count", call="unprepare") == 1


def test_status_shows_the_past_and_a_drain_with_the_driver_and_the_api_server_down(node, command):
    driver = node.driver(*QUICK, "--log-format=JSON", gpus=2)
    shim = node.shim()
    node.unprepare(node.running("finished", "gpu-0"))
    running = node.running("running", "gpu-1")
    assert json.loads(command("status", "--local", "-o=json"))["mode"] == "Normal"
    command("fake", "xid", "gpu-0", "48")
    mode_becomes(node, "Partial")
    eventually(
        lambda: "XID 48" in command("status", "--local", exit_code=FOUND_TROUBLE).partition("Journal")[2], "the journal"
    )
    says(driver, "default/running")
    lines = [json.loads(line) for line in driver.log.splitlines()]
    assert [line["claim"] for line in lines if "claim" in line] == ["default/finished", "default/running"]

    node.api.interfere = lambda *_: 500
    driver.kill()
    shim.popen.terminate()
    says(shim, "staying until")
    shown = command("status", "--local", "--journal=50", exit_code=FOUND_TROUBLE)
    for text in (
        "No driver is running",
        "Draining",
        f"{running.uid}  gpu-1",
        "released claim default/finished",
        "took over the kubelet",
        "gpu-0 is Unhealthy",
    ):
        assert text in shown


def test_the_journal_is_bounded_keeps_the_newest_and_survives_a_cut_line(tmp_path):
    journal = Journal(SafeDir(tmp_path), limit=1000)
    for number in range(500):
        journal.append(b'{"cut' if number == 498 else b'{"time": "%03d"}\n' % number)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2100
    assert [entry["time"] for entry in journal.entries()][-3:] == ["496", "497", "499"]


@pytest.mark.parametrize("port_is_taken", [False, True])
def test_the_stand_in_for_a_crashed_process_has_metrics_and_drains_without_them(node, port_is_taken):
    driver = node.driver(gpus=1)
    claim = node.running("job", "gpu-0")
    driver.kill()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1] if port_is_taken else free_port()
        stand_in = node.start("drain", "--stand-in", f"--metrics-port={port}")
        says(stand_in, "staying until")
        says(stand_in, "registered with the kubelet")
        if not port_is_taken:
            eventually(lambda: "draplugin_in_front 1" in probe(port, "/metrics")[1], "its metrics")
        node.unprepare(claim)
        assert exits(stand_in) == 0
