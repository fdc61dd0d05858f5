"""`why` on a workload that causes XIDs."""

import pytest

from draplugin.names import FAULTY_WORKLOAD, PROGRAM_ERROR
from tests.fast import objects as o
from tests.fast.ops.test_why import codes, starting, why


def error(pod, workload, uuid):
    return o.event(pod, PROGRAM_ERROR, f"Workload {workload}: XID 31 on gpu-0 ({uuid}), which usually means")


@pytest.mark.parametrize("phase", ["Running", "Failed"])
@pytest.mark.parametrize(
    ("events", "is_told"),
    [
        ([o.event("pod", FAULTY_WORKLOAD, "Its workload")], True),
        ([error("pod", "w", "GPU-a"), error("sibling", "w", "GPU-b")], True),
        ([error("pod", "w", "GPU-a"), error("sibling", "w", "GPU-a"), error("other", "x", "GPU-b")], False),
    ],
)
def test_a_workload_is_told_once_it_has_failed_on_several_gpus_of_any_nodes(phase, events, is_told):
    pod = starting(phase=phase, containerStatuses=[{"name": "main", "state": {"running": {}}}])
    assert ("faulty-workload" in codes(why(pod, events=events))) == is_told
