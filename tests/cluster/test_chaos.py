"""A minute of `make chaos`, and a check that its check can fail."""

from types import SimpleNamespace

import pytest

from tests.cluster.chaos.churn import clash, is_running
from tests.cluster.chaos.run import run
from tests.cluster.install import Install
from tests.cluster.workloads import Workloads


@pytest.mark.repeat
def test_a_minute_of_chaos(new_cluster):
    cluster = new_cluster(gates=True)
    if cluster.minor < 34:
        pytest.skip("it needs shares, which came with Kubernetes 1.34")
    with cluster:
        churn, struck = run(Install(cluster), Workloads(cluster), seed=2, seconds=60)
    assert churn.compared
    assert struck


def test_what_counts_as_one_device_in_two_containers():
    gpu, instance = {"/dev/nvidia0"}, {"/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap12"}
    assert clash(("whole-1", gpu), ("job-2", gpu))
    assert clash(("shared-1", gpu), ("mig-2", instance))
    assert clash(("mig-1", instance), ("mig-2", instance))
    assert not clash(("mig-1", instance), ("mig-2", gpu | {"/dev/nvidia-caps/nvidia-cap21"}))
    assert not clash(("whole-1", gpu), ("admin-2", gpu))


@pytest.mark.parametrize(("command", "runs"), [(b"sh\0-c\0sleep 1\0", True), (b"runc\0init\0", False), (b"", False)])
def test_what_counts_as_a_running_container(tmp_path, command, runs):
    (tmp_path / "init.pid").write_text("7")
    (tmp_path / "proc/7").mkdir(parents=True)
    (tmp_path / "proc/7/cmdline").write_bytes(command)
    assert is_running(SimpleNamespace(path=lambda on_node: tmp_path / on_node[1:]), tmp_path) == runs
