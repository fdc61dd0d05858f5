"""A minute of `make chaos`, and a check that its check can fail."""

import pytest

from tests.cluster.chaos.churn import clash
from tests.cluster.chaos.run import run


@pytest.mark.gates(since=34)
def test_a_minute_of_chaos(chart, workloads):
    churn, struck = run(chart, workloads, seed=2, seconds=60)
    assert churn.compared
    assert struck


def test_what_counts_as_one_device_in_two_containers():
    gpu, instance = {"/dev/nvidia0"}, {"/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap12"}
    assert clash(("whole-1", gpu), ("job-2", gpu))
    assert clash(("shared-1", gpu), ("mig-2", instance))
    assert clash(("mig-1", instance), ("mig-2", instance))
    assert not clash(("mig-1", instance), ("mig-2", gpu | {"/dev/nvidia-caps/nvidia-cap21"}))
    assert not clash(("whole-1", gpu), ("admin-2", gpu))
