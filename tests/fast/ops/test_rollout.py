"""Which pods the retirer lets a rollout delete. tests/cluster/test_rollouts.py has the real controller."""

from datetime import UTC, datetime

import pytest

from draplugin.ops.uninstall.helm import Release
from draplugin.retirer.rollout import MARK, PodState, RolloutWatcher, replaceable, to_protect
from tests.fast import objects as o
from tests.fast.ops.memory_api import MemoryApi

NOW = 1_800_000_000


def pod(name, node, unready_for=None, **more):
    since = None if unready_for is None else datetime.fromtimestamp(NOW - unready_for, UTC).isoformat()
    return PodState(name, node, name.partition("-")[0], since, **more)


OLD_ELSEWHERE, NEW_ELSEWHERE = pod("old-b", "b"), pod("new-b", "b")
NEW_FAILS, NEW_IS_SILENT = pod("new-a", "a", 5, is_failing=True), pod("new-a", "a", 5)
NEW_RUNS = pod("new-a", "a", 5, runs_unready_since=NOW - 3)
PAUSED = {"unready_for": 90, "runs_unready_since": NOW - 900}


@pytest.mark.parametrize(
    ("old", "others", "may_go"),
    [
        pytest.param({"unready_for": 9000}, [NEW_FAILS, NEW_ELSEWHERE], False, id="its replacement cannot start"),
        pytest.param({"unready_for": 600}, [NEW_IS_SILENT, OLD_ELSEWHERE], False, id="node down, revision untried"),
        pytest.param({"unready_for": 600}, [NEW_IS_SILENT, NEW_ELSEWHERE], True, id="node down, revision works"),
        pytest.param({"unready_for": 4000}, [NEW_IS_SILENT], False, id="node down for long, revision untried"),
        pytest.param({"unready_for": 600, "runs_unready_since": NOW - 5}, [NEW_RUNS], False, id="just rebooted"),
        pytest.param(PAUSED, [NEW_RUNS], True, id="paused"),
        pytest.param(PAUSED, [NEW_IS_SILENT], False, id="paused, and its replacement has not been tried yet"),
        pytest.param({"unready_for": 90, "is_failing": True}, [pod("new-a", "a")], True, id="the upgrade is the fix"),
        pytest.param({"unready_for": 9000}, [NEW_ELSEWHERE], False, id="no replacement"),
        pytest.param({}, [NEW_IS_SILENT, NEW_ELSEWHERE], False, id="Ready, so up to the controller"),
    ],
)
def test_an_old_pod(old, others, may_go):
    found = replaceable([pod("old-a", "a", **old), *others], NOW, some_are_misscheduled=False)
    assert ("old-a" in [each.name for each, _ in found]) == may_go


def test_a_paused_pod_may_leave_a_node_that_no_longer_matches():
    paused = pod("old-a", "a", 90, runs_unready_since=NOW - 900)
    assert [each for each, _ in replaceable([paused, OLD_ELSEWHERE], NOW, some_are_misscheduled=True)] == [paused]


@pytest.mark.parametrize(
    ("others", "state", "may_go"),
    [
        pytest.param([pod("new-a", "a")], {}, True, id="its replacement is Ready"),
        pytest.param([NEW_RUNS, NEW_ELSEWHERE], {}, False, id="its replacement is not Ready yet"),
        pytest.param([pod("older-a", "a", is_outdated=True, created_at="1")], {}, True, id="the younger of two"),
        pytest.param([pod("mid-a", "a", is_outdated=True, created_at="3")], {}, False, id="the older of two"),
        pytest.param([], {"some_are_misscheduled": True}, False, id="its turn may be still to come"),
        pytest.param([], {"some_are_misscheduled": True, "all_are_updated": True}, True, id="its node does not match"),
    ],
)
def test_a_ready_pod_of_an_older_template(others, state, may_go):
    old = pod("old-a", "a", is_outdated=True, created_at="2")
    assert (old in dict(replaceable([old, *others], NOW, **{"some_are_misscheduled": False} | state))) == may_go


@pytest.mark.parametrize(
    ("others", "is_protected"),
    [([NEW_FAILS], True), ([NEW_RUNS], False), ([pod("new-a", "a")], False), ([NEW_ELSEWHERE], False)],
)
def test_a_ready_pod_in_a_rollout_that_the_chart_did_not_start(others, is_protected):
    old = pod("old-a", "a")
    assert (old in to_protect([old, *others])) == is_protected


RELEASE = Release("draplugin", "draplugin")
PODS = "/api/v1/namespaces/draplugin/pods"


class OneNode(MemoryApi):
    """The driver's DaemonSet, as its controller reports it once the node has a pod of the newest revision."""

    def __init__(self):
        super().__init__()
        self.watcher = RolloutWatcher(self, RELEASE, "driver")
        self.report()

    def report(self, **more):
        status = {"observedGeneration": 1, "desiredNumberScheduled": 1, "updatedNumberScheduled": 1} | more
        self.put(
            RELEASE.daemonset("driver"),
            {"metadata": {"uid": "uid", "generation": 1}, "spec": {"template": {"metadata": {}}}, "status": status},
        )

    def add_paused_pod(self, name):
        found, long_ago = o.our_pod("driver", ready="False"), "2020-01-01T00:00:00Z"
        found["metadata"]["name"] = name
        found["metadata"]["labels"]["controller-revision-hash"] = name.partition("-")[0]
        found["spec"]["serviceAccountName"] = "draplugin-driver"
        found["status"]["conditions"][0]["lastTransitionTime"] = long_ago
        found["status"]["containerStatuses"] = [{"started": True, "state": {"running": {"startedAt": long_ago}}}]
        self.put(f"{PODS}/{name}", found)

    def request(self, method, path, body=None, query=None, seconds=None):
        if method != "PATCH":
            return super().request(method, path, body, query, seconds)
        status, (mark,) = self.objects[path.removesuffix("/status")]["status"], body["status"]["conditions"]
        status["conditions"][1:] = [] if mark.get("$patch") == "delete" else [mark]
        return {}

    def marked_after_a_step(self):
        self.watcher.step()
        return [
            found["metadata"]["name"]
            for found in self.items(PODS)
            if any((each["type"], each["status"]) == (MARK, "True") for each in found["status"]["conditions"])
        ]


def test_the_pod_that_a_rollout_leaves_loses_its_mark_so_that_a_bad_upgrade_cannot_delete_it():
    api = OneNode()
    for name in ("old-a", "new-a"):
        api.add_paused_pod(name)
    assert api.marked_after_a_step() == ["old-a", "new-a"]
    del api.objects[f"{PODS}/old-a"]
    assert api.marked_after_a_step() == []


def test_a_pod_that_was_slow_to_start_loses_its_mark_once_it_is_ready():
    api = OneNode()
    for name in ("old-a", "new-a"):
        api.add_paused_pod(name)
    assert "new-a" in api.marked_after_a_step()
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:01:00Z"}
    api.objects[f"{PODS}/new-a"]["status"]["conditions"][0] = ready
    assert api.marked_after_a_step() == ["old-a"]


def test_a_pod_loses_its_mark_when_its_node_matches_again():
    api = OneNode()
    api.add_paused_pod("new-a")
    assert api.marked_after_a_step() == []
    api.report(numberMisscheduled=1)
    assert api.marked_after_a_step() == ["new-a"]
    api.report()
    assert api.marked_after_a_step() == []


def test_two_pods_of_one_revision_on_a_node_are_watched_until_one_has_gone():
    api = OneNode()
    for name in ("new-a", "new-b"):
        api.add_paused_pod(name)
    assert api.marked_after_a_step() == ["new-a", "new-b"]
    del api.objects[f"{PODS}/new-b"]
    assert api.marked_after_a_step() == []
