"""What people type: it works, or it is refused by name."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from draplugin import logs
from draplugin.cli import main, serve
from draplugin.driver.rivals import is_named_for_gpus
from tests.fast.helpers import read_only


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "draplugin", *map(str, arguments)], capture_output=True, text=True)


def parse(*arguments):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return parser.parse_args(arguments)


@pytest.fixture
def kubelet():
    # pytest's own directories are too long for a socket's path.
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory, "plugins_registry").mkdir()
        yield Path(directory)


def test_the_demo_tells_its_story_without_the_packages_that_make_leaves_out(tmp_path, monkeypatch):
    makefile = (Path(__file__).parents[2] / "Makefile").read_text().replace("\\\n", "")
    for package in re.search("^NOT_IN_DEMO = (.*)", makefile, re.MULTILINE)[1].split():
        (tmp_path / f"{package.replace('-', '_')}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    demo = run("demo")
    assert demo.returncode == 0, demo.stderr
    for line in ("gpu-1  NVIDIA H100", "/dev/nvidia1", "Released training", "ResetDone", "sockets and specs left: 0."):
        assert line in demo.stdout


def test_flags_come_from_the_environment_as_people_type_them(monkeypatch):
    monkeypatch.setenv("DRAPLUGIN_NODE_NAME", " GPU-Node-1\n")
    monkeypatch.setenv("DRAPLUGIN_KUBELET_DIR", "/var/lib/k0s//kubelet/ ")
    monkeypatch.setenv("DRAPLUGIN_FAKE_GPUS", "2")
    monkeypatch.setenv("DRAPLUGIN_FAKE_MODEL", "")
    flags = parse("--fake-gpus", " 8", "--cdi-hook", "None")
    assert (flags.node_name, str(flags.kubelet_dir)) == ("gpu-node-1", "/var/lib/k0s/kubelet")
    assert (flags.fake_gpus, flags.fake_model, flags.cdi_hook) == (8, "h100", "none")


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--fake-gpus", "-1", "'-1' is not a whole number from 0 to 64"),
        ("--fake-model", "a100", "'a100' is not a model that can be faked: use t4, l4, a100-40"),
        ("--driver-name", "../gpu", "'../gpu' is not a Kubernetes name"),
        ("--driver-name", "a" * 64, "longer than the 63 characters"),
        ("--kubelet-dir", " ", "the path is empty"),
        ("--cdi-hook", "yes", "'yes' is not auto, none or an absolute path"),
    ],
)
def test_a_bad_flag_is_refused_by_name(capsys, flag, value, message):
    with pytest.raises(SystemExit):
        parse(f"{flag}={value}")
    error = capsys.readouterr().err
    assert f"argument {flag}: " in error
    assert message in error


def refusal(kubelet, *flags):
    done = run(
        "serve", "--node-name=n", "--fake-gpus=1", f"--kubelet-dir={kubelet}", f"--cdi-dir={kubelet}/cdi", *flags
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def test_a_wrong_kubelet_directory_is_refused_and_left_untouched(tmp_path):
    assert f"{tmp_path} is not the kubelet's: set --kubelet-dir" in refusal(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_socket_path_over_107_bytes_is_refused(kubelet):
    assert "and the limit is 107: use a shorter --driver-name" in refusal(kubelet, f"--driver-name={'a' * 63}")
    assert [path.name for path in kubelet.iterdir()] == ["plugins_registry"]


def test_an_unwritable_directory_is_refused(kubelet):
    with read_only(kubelet / "plugins_registry"):
        assert f"cannot write to {kubelet}/plugins_registry" in refusal(kubelet)


def test_a_missing_kubeconfig_is_refused(kubelet):
    assert "/no/such is not a file: correct --kubeconfig" in refusal(kubelet, "--kubeconfig=/no/such")


def test_a_rescue_manifest_needs_no_cluster(capsys):
    flags = ["--driver-name=gpu.example.com", "--image=i", "--node=a", "--node=b", "--kubelet-dir=/k/$(HOME)"]
    assert main(["rescue", "--print", "--image-pull-secret=key", *flags]) == 0
    pods = [job["spec"]["template"]["spec"] for job in yaml.safe_load_all(capsys.readouterr().out)]
    assert [pod["nodeName"] for pod in pods] == ["a", "b"]
    assert pods[0]["imagePullSecrets"] == [{"name": "key"}]
    assert "--kubelet-dir=/k/$$(HOME)" in pods[0]["containers"][0]["args"]


def test_text_from_outside_stays_text():
    assert logs.printable("gpü\n\x1b[2J\u202e") == r"gpü\n\x1b[2J\u202e"


@pytest.mark.parametrize(
    ("resource", "is_conflict"),
    [
        ("nvidia.com/gpu", True),
        ("nvidia.com/gpu.shared", True),
        ("nvidia.com/mig-1g.5gb", True),
        ("nvidia.com/a100", True),
        ("nvidia.com/GH200-96gb", True),
        ("nvshare.com/gpu", True),
        ("k8s.amazonaws.com/vgpu", True),
        ("elasticgpu.io/gpu-core", True),
        ("nvidia.com/hostdev", False),
        ("nvidia.com/mlnxnics", False),
        ("rdma/gpudirect", False),
        ("amd.com/gpu", False),
        ("gpu.intel.com/i915", False),
    ],
)
def test_only_a_device_plugin_for_gpus_is_a_conflict(resource, is_conflict):
    assert is_named_for_gpus(resource) == is_conflict


def test_a_sigterm_that_lands_on_another_thread_is_heard():
    script = """
import signal, threading
from draplugin.cli.common.options import stop_signal
wait_for_stop = stop_signal()
threading.Timer(0.2, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
wait_for_stop()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


@pytest.mark.parametrize(("second", "status"), [("SIGTERM", 0), ("SIGINT", 130)])
@pytest.mark.parametrize("first", ["SIGTERM", "SIGINT"])
def test_only_a_sigint_cuts_a_drain_short(first, second, status):
    script = f"""
import signal
from draplugin.cli.common.options import stop_signal
wait_for_stop = stop_signal()
signal.raise_signal(signal.{first})
wait_for_stop()
signal.raise_signal(signal.{second})
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == status


@pytest.mark.parametrize("resource", ["volcano.sh/vgpu-number", "aliyun.com/gpu-mem", "tencent.com/vcuda-core"])
def test_device_plugins_that_share_gpus_are_conflicts(resource):
    assert is_named_for_gpus(resource)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_log_record_that_cannot_be_formatted_costs_only_itself(as_json):
    script = f"""
import logging
from draplugin import logs
logs.configure("test", as_json={as_json})
logging.warning("%d", "no number")
logging.warning("the next line")
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()
    assert ("cannot format the log line of <string>:5" in lines[0], "the next line" in lines[1]) == (True, True)
