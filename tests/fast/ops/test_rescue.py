"""When `draplugin rescue` counts its Jobs as a success. tests/cluster/test_rescue.py runs one for real."""

from pathlib import Path

import pytest

from draplugin.ops.rescue import Rescue, RescueJob
from draplugin.paths import NodePaths
from draplugin.reasons import Reason, tagged
from tests.fast import objects as o
from tests.fast.ops.memory_api import MemoryApi, add_workload

JOB = RescueJob("n1", "gpus", "image", NodePaths(Path("/data/$(HOME)"), Path("/var/run/cdi"), o.DRIVER))
JOB_PATH, POD_PATH = f"{JOB.collection}/{JOB.name}", "/api/v1/namespaces/gpus/pods/rescue"
STARTED = tagged("in whatever words", Reason.RESCUE_STARTED)


def rescue(api, phase, log=None, **status):
    """Runs one round, in which the Job's pod is in this phase."""

    def start_pod(method, path):
        if method == "LIST" and JOB_PATH in api.objects:
            labels = {"batch.kubernetes.io/controller-uid": api.objects[JOB_PATH]["metadata"]["uid"]}
            api.put(POD_PATH, {"metadata": {"labels": labels}, "spec": {}, "status": {"phase": phase} | status})

    api.before, api.logs, said = start_pod, {f"{POD_PATH}/log": log} if log else {}, []
    return Rescue(api, [JOB], said.append).run(seconds=0), said


@pytest.mark.parametrize(
    ("phase", "log", "pod", "is_rescued", "last_line"),
    [
        ("Succeeded", "all done", None, True, "n1: all done"),
        ("Succeeded", "all done", "terminating", False, "n1: pod team/job is still terminating."),
        ("Failed", "its driver is alive", None, False, "n1: its driver is alive"),
        ("Running", STARTED, "running", True, "stays until"),
        ("Running", "starting", "running", False, "stays until"),
    ],
    ids=["done", "still stuck", "refused", "stays for a pod", "may yet refuse"],
)
def test_the_outcome(phase, log, pod, is_rescued, last_line):
    api = MemoryApi()
    if pod:
        add_workload(api, "job", **{"deletionTimestamp": o.ago(5)} if pod == "terminating" else {})
    outcome, said = rescue(api, phase, log)
    assert (outcome, last_line in said[-1]) == (is_rescued, True)
    assert (len(set(said)), "[reason=" in "".join(said)) == (len(said), False)
    assert api.writes == [("POST", JOB.collection)], "it never touches a workload"


def test_it_says_why_its_pod_cannot_start():
    waiting = [{"state": {"waiting": {"message": "no such image"}}}]
    outcome, said = rescue(MemoryApi(), "Pending", containerStatuses=waiting)
    assert (outcome, "n1: no such image" in said) == (False, True)


@pytest.mark.parametrize(("status", "is_replaced"), [("succeeded", True), ("failed", True), ("active", False)])
def test_an_earlier_job_is_replaced_only_if_it_has_finished(status, is_replaced):
    (api := MemoryApi()).put(JOB_PATH, {"status": {status: 1}})
    assert rescue(api, "Succeeded")[0]
    assert api.writes == [("DELETE", JOB_PATH), ("POST", JOB.collection)] * is_replaced


def test_the_job_has_no_token_and_no_privilege_and_its_paths_stay_text():
    pod = JOB.manifest()["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (pod["automountServiceAccountToken"], container["securityContext"]["capabilities"]) == (
        False,
        {"drop": ["ALL"]},
    )
    assert "--kubelet-dir=/data/$$(HOME)" in container["args"]
