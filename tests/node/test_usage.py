"""What a real driver tells `top`, through faults, pauses and restarts."""

import json

import pytest

from tests.fast.helpers import QUICK, free_port, mode_becomes, probe
from tests.waiting import eventually


class Page:
    def __init__(self):
        self.port = free_port()
        self.flags = (*QUICK, f"--probe-port={self.port}")

    def text(self):
        return probe(self.port, "/usage")[1]

    def __getitem__(self, name):
        return next((each for each in json.loads(self.text())["devices"] if each["name"] == name), {})

    def holder(self, name):
        (holder,) = self[name]["holders"]
        return holder

    def is_idle(self, name, seconds=1):
        return (self.holder(name)["idle_seconds"] or 0) >= seconds


@pytest.fixture
def page():
    return Page()


def test_idle_time_is_only_what_was_seen_under_this_claim(node, command, page):
    driver = node.driver(*page.flags, gpus=2)
    forgotten, _ = node.running("forgotten", "gpu-0"), node.running("training", "gpu-1")
    command("fake", "load", "gpu-1", "85%", "--memory=40GiB")
    eventually(lambda: page.is_idle("gpu-0", 3) and page["gpu-1"]["utilization"] == 85, "the idle time and the load")
    figures = [page["gpu-1"][key] for key in ("memory_used_bytes", "power_watts", "temperature_celsius")]
    assert (figures, page.holder("gpu-1")["idle_seconds"]) == ([40 << 30, 605.5, 72], 0)
    assert not any(name in page.text() for name in ("forgotten", "training", "default"))

    node.unprepare(forgotten)
    assert page["gpu-0"]["holders"] == []
    node.running("next", "gpu-0")
    assert page.holder("gpu-0")["idle_seconds"] <= page.holder("gpu-0")["held_seconds"] < 3
    eventually(lambda: page.is_idle("gpu-0", 3), "the next holder to be idle")

    command("gpu", "pause")
    eventually(lambda: page["gpu-1"]["note"] == "NVML is paused", "the pause")
    assert (page["gpu-1"]["utilization"], page.holder("gpu-0")["idle_seconds"]) == (None, None)

    def starts_again():
        eventually(lambda: page["gpu-0"] and page.is_idle("gpu-0"), "figures")
        holder = page.holder("gpu-0")
        return holder["idle_is_lower_bound"] and holder["idle_seconds"] + 3 <= holder["held_seconds"]

    command("gpu", "resume")
    assert starts_again()
    driver.kill()
    node.driver(*page.flags, gpus=2)
    assert starts_again()


def test_no_stale_figure_is_shown_and_trouble_with_usage_changes_no_verdict(node, command, page):
    node.driver(*page.flags, gpus=4)
    for name in ("gpu-0", "gpu-1", "gpu-2", "gpu-3"):
        command("fake", "load", name, "50", "--memory=0")
    eventually(lambda: page["gpu-3"]["utilization"] == 50, "the load")
    command("fake", "fault", "gpu-0", "usage-hangs")
    command("fake", "fault", "gpu-1", "usage-fails")
    eventually(lambda: page["gpu-0"]["note"] == "NVML gives no figures", "the figures to expire")
    assert [page[name]["utilization"] for name in ("gpu-0", "gpu-1", "gpu-2")] == [None, None, 50]
    assert (node.report().mode, {gpu.health for gpu in node.report().gpus}) == ("Normal", {"Healthy"})

    command("fake", "lose", "gpu-2")
    mode_becomes(node, "Partial")
    assert (page["gpu-2"]["health"], page["gpu-2"]["utilization"]) == ("Unhealthy", None)
    command("gpu", "cordon", "gpu-3")
    command("fake", "load", "gpu-3", "60", "--memory=0")
    eventually(lambda: page["gpu-3"]["utilization"] == 60, "a cordoned GPU's load")


def test_a_mig_instance_has_only_its_memory_and_is_never_called_idle(node, command, page):
    node.driver(*page.flags, "--dynamic-mig=true", gpus=1, devices=27)
    node.running("small", name := "gpu-0-mig-1g10gb-19-0")
    assert "give --instance" in command("fake", "load", "gpu-0", "50", exit_code=1)
    assert "room for only 9984Mi" in command("fake", "load", "gpu-0", "5", "--instance=1", "--memory=10Gi", exit_code=1)
    assert "has no MIG instance" in command("fake", "load", "gpu-0-mig-7g80gb-0-0", "5", exit_code=1)
    command("fake", "load", name, "0", "--memory=2Gi")
    eventually(lambda: page[name]["memory_used_bytes"] == 2 << 30, "the instance's memory")
    assert [page[name][key] for key in ("parent", "utilization", "power_watts")] == ["gpu-0", None, None]
    assert (page["gpu-0"]["utilization"], page["gpu-0"]["power_watts"]) == (None, 70)
    assert page.holder(name)["idle_seconds"] is None
