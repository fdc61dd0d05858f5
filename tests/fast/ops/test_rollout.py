"""Which pods the retirer lets a rollout delete. tests/cluster/test_rollouts.py has the real controller."""

from datetime import UTC, datetime

import pytest

from draplugin.ops.rollout import PodState, replaceable, to_protect

NOW = 1_800_000_000


def pod(name, node, unready_for=None, **more):
    since = None if unready_for is None else datetime.fromtimestamp(NOW - unready_for, UTC).isoformat()
    return PodState(name, node, name.partition("-")[0], since, **more)


OLD_ELSEWHERE, NEW_ELSEWHERE = pod("old-b", "b"), pod("new-b", "b")
NEW_FAILS, NEW_IS_SILENT = pod("new-a", "a", 5, is_failing=True), pod("new-a", "a", 5)


@pytest.mark.parametrize(
    ("old", "others", "may_go"),
    [
        pytest.param({"unready_for": 9000}, [NEW_FAILS, NEW_ELSEWHERE], False, id="its replacement cannot start"),
        pytest.param({"unready_for": 600}, [NEW_IS_SILENT, OLD_ELSEWHERE], False, id="node down, revision untried"),
        pytest.param({"unready_for": 600}, [NEW_IS_SILENT, NEW_ELSEWHERE], True, id="node down, revision works"),
        pytest.param({"unready_for": 4000}, [NEW_IS_SILENT], True, id="node down for an hour"),
        pytest.param({"unready_for": 600, "runs_unready_since": NOW - 5}, [NEW_IS_SILENT], False, id="just rebooted"),
        pytest.param({"unready_for": 90, "runs_unready_since": NOW - 900}, [NEW_IS_SILENT], True, id="paused"),
        pytest.param({"unready_for": 90, "is_failing": True}, [pod("new-a", "a")], True, id="the upgrade is the fix"),
        pytest.param({"unready_for": 9000}, [NEW_ELSEWHERE], False, id="no replacement"),
        pytest.param({}, [NEW_IS_SILENT, NEW_ELSEWHERE], False, id="Ready, so up to the controller"),
    ],
)
def test_an_old_pod(old, others, may_go):
    found = replaceable([pod("old-a", "a", **old), *others], NOW, some_are_misscheduled=False)
    assert [each.name for each, _ in found] == ["old-a"] * may_go


def test_a_paused_pod_may_leave_a_node_that_no_longer_matches():
    paused = pod("old-a", "a", 90, runs_unready_since=NOW - 900)
    assert [each for each, _ in replaceable([paused, OLD_ELSEWHERE], NOW, some_are_misscheduled=True)] == [paused]


@pytest.mark.parametrize(
    ("others", "is_protected"),
    [
        pytest.param([NEW_IS_SILENT], False, id="its replacement is starting"),
        pytest.param([pod("new-a", "a", 20), OLD_ELSEWHERE], True, id="the revision works nowhere"),
        pytest.param([pod("new-a", "a", 20), NEW_ELSEWHERE], False, id="a good revision is being pulled"),
        pytest.param([pod("new-a", "a", 90), NEW_ELSEWHERE], True, id="a good revision fails on this node"),
        pytest.param([pod("new-a", "a")], False, id="its replacement is Ready"),
        pytest.param([pod("new-b", "b", 90)], False, id="no replacement"),
    ],
)
def test_a_ready_pod(others, is_protected):
    old = pod("old-a", "a")
    assert to_protect([old, *others], NOW) == ({old} if is_protected else set())
