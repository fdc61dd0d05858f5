"""What `selftest` claims, how it reads its pods, and how it judges a kernel's results."""

import ctypes
import json

import pytest

from draplugin.errors import Problem
from draplugin.gpu import cuda
from draplugin.names import NODE_ANNOTATION
from draplugin.ops.selftest.plan import Row, plan
from draplugin.ops.selftest.run import progress
from tests.fast import objects as o


def planned(**changes):
    found = plan(o.snapshot(**changes), o.DRIVER, "n1")
    return [(e.gpu, e.result, e.detail) if isinstance(e, Row) else (e.name, e.device_class, e.attribute) for e in found]


def test_only_free_gpus_are_claimed_and_the_rest_say_why_not():
    taint = [{"key": "admin/repair", "effect": "NoSchedule"}]
    notes = o.note("gpu-0") | o.note("gpu-2", "Unhealthy", "XID 79") | o.note("gpu-3", cordon="fan") | o.note("gpu-4")
    found = o.resource_slice(o.gpu("gpu-0"), o.gpu("gpu-1"), o.gpu("gpu-4", taints=taint), o.gpu("gpu-10"), notes=notes)
    found["metadata"]["annotations"][NODE_ANNOTATION] = json.dumps({"troubles": ["one is missing"]})
    claims = [o.holding("gpu-0", "monitor", adminAccess=True), o.holding("gpu-1", by="trainer")]
    assert planned(slices=[found], claims=claims) == [
        ("gpu-0", o.DRIVER, "uuid"),
        ("gpu-1", "skipped", "held by team/trainer"),
        ("gpu-2", "failed", "Unhealthy: XID 79"),
        ("gpu-3", "skipped", "cordoned (fan)"),
        ("gpu-4", "skipped", "it has the taint admin/repair"),
        ("gpu-10", o.DRIVER, "uuid"),
        (None, "failed", "one is missing"),
    ]


def test_a_partitioned_gpu_is_tested_as_it_is_offered():
    def slices(*, whole, static):
        counters, found = o.partitioned()
        for device in found["spec"]["devices"][1:] if not static else ():
            del device["attributes"]["uuid"]
        found["spec"]["devices"] = found["spec"]["devices"][not whole :]
        return [counters, found]

    halves = [f"gpu-0-mig-3g40gb-9-{start}" for start in (0, 4)]
    assert planned(slices=slices(whole=True, static=False)) == [("gpu-0", o.DRIVER, "uuid")]
    assert planned(slices=slices(whole=False, static=False)) == [("gpu-0", "mig.nvidia.com", "parentUUID")]
    assert planned(slices=slices(whole=False, static=True)) == [(name, "mig.nvidia.com", "uuid") for name in halves]
    held = [o.holding(halves[0])]
    assert planned(slices=slices(whole=True, static=False), claims=held) == [("gpu-0", "skipped", "held by team/pod")]


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({"nodes": [o.node(ready="Unknown")]}, "the node is not Ready"),
        ({"our_pods": [o.our_pod("driver", state="CrashLoopBackOff")]}, "its driver is Down (CrashLoopBackOff)"),
        ({"slices": []}, "it offers no GPUs"),
        ({"classes": []}, "DeviceClass gpu.nvidia.com does not exist"),
    ],
)
def test_a_node_on_which_no_pod_could_get_a_gpu_fails(changes, detail):
    ((_, result, said),) = planned(**changes)
    assert (result, detail in said) == ("failed", True)


def test_a_node_with_no_driver_always_has_a_row():
    rows = [next(plan(o.snapshot(our_pods=[]), o.DRIVER, "n1", is_expected=each)) for each in (True, False)]
    assert [row.result for row in rows] == ["failed", "skipped"]


def pod(**state):
    return {"spec": {"nodeName": "n1"}, "status": {"containerStatuses": [{"name": "selftest", "state": state}]}}


CREATING = pod(waiting={"reason": "ContainerCreating"})


@pytest.mark.parametrize(
    ("found", "warning", "result", "detail"),
    [
        (None, ("FailedCreate", "exceeded quota"), "failed", "exceeded quota"),
        (CREATING, ("FailedScheduling", "an old one"), None, "starting"),
        (CREATING, ("FailedPrepareDynamicResources", "libcuda is missing"), "failed", "libcuda is missing"),
        (CREATING, ("FailedPrepareDynamicResources", "no relationship found between node"), None, "no relationship"),
        (pod(waiting={"reason": "ErrImagePull", "message": "denied"}), None, "failed", "ErrImagePull: denied"),
        (pod(terminated={"exitCode": 0, "message": "computed"}), None, "passed", "computed"),
        (pod(terminated={"exitCode": 2, "message": "usage"}), None, "failed", "a version with no selftest"),
        (pod(terminated={"exitCode": 137, "reason": "OOMKilled"}), None, "failed", "status 137 (OOMKilled)"),
    ],
)
def test_the_cause_is_read_from_the_pod_or_its_events(found, warning, result, detail):
    now = progress(found, [o.event("pod", *warning)] if warning else [])
    assert (now.result, detail in now.detail) == (result, True)


@pytest.mark.parametrize("flipped", [0, 1])
def test_one_wrong_value_fails_the_gpu(flipped):
    seeds = []

    def libcuda(function, *arguments):
        if function == "cuLaunchKernel":
            seeds.append(ctypes.c_uint32.from_address(arguments[9][1]).value)
        if function == "cuMemcpyDtoH_v2":
            results = arguments[0]
            results[:] = [(index * index + seeds[0]) % 2**32 for index in range(len(results))]
            results[-1] ^= flipped

    if flipped:
        with pytest.raises(Problem, match="1 of its 262144 results are wrong"):
            cuda._compute(libcuda, 0)
    else:
        assert cuda._compute(libcuda, 0).values == 262144
